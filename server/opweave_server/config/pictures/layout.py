"""Reads from an input's shape where an image's channels, height and width are."""

from typing import NamedTuple

from opweave import TensorSpec
from opweave_server.tasks.pictures.geometry import Size


class Layout(NamedTuple):
    """How an input tensor holds an image."""

    dims: tuple[int | None, ...]
    """The shape of one image, which may have a channel axis, have none, or be flattened."""
    channels_last: bool
    depth: int | None
    size: Size | None
    """None unless the shape fixes both sides."""


def can_hold_images(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind in "fiu" and (spec.shape is None or len(spec.shape) in (2, 3, 4))


def looks_like_pictures(spec: TensorSpec) -> bool:
    """Whether an input has four axes, one of which can be the channels of a picture."""
    return can_hold_images(spec) and len(spec.shape or ()) == 4 and layout_of(spec).depth in (1, 3, None)


def layout_of(spec: TensorSpec, channels_last: bool | None = None) -> Layout:
    whole = (None,) * 4 if spec.shape is None else spec.shape
    # Three axes are a batch of grey images, unless they can only be one image in colour.
    dims = whole if len(whole) == 3 and 3 in whole[::2] else whole[1:]
    if channels_last is None:
        channels_last = dims[-1] in (1, 3) and dims[0] not in (1, 3)
    if len(dims) == 3:
        depth, height, width = (dims[2], *dims[:2]) if channels_last else dims
    else:
        depth, height, width = (1, *dims, None)[:3]
    return Layout(dims, channels_last, depth, None if width is None or height is None else (width, height))
