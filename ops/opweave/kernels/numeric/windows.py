"""ONNX's convolution and pooling in NumPy, for the types that onnxruntime lacks.

Each loops over the cells of the window only, where onnx's reference code loops over the result.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweave.graph.types import Array


@dataclass
class _Window:
    size: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: list[tuple[int, int]]

    @classmethod
    def of(cls, size: Sequence[int], attributes: dict[str, Any]) -> "_Window":
        ones, pads = [1] * len(size), attributes.get("pads", [0, 0] * len(size))
        pairs = list(zip(pads[: len(size)], pads[len(size) :], strict=True))
        return cls(size, attributes.get("strides", ones), attributes.get("dilations", ones), pairs)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True)]

    def cells(self, padded: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each cell of the window, with a view of what it sees from all of the window's positions."""
        rooms = [size - span + 1 for size, span in zip(padded.shape[-len(self.size) :], self.spans, strict=True)]
        if min(rooms) < 1:
            raise ValueError(f"the window {list(self.size)} is larger than the padded input")
        for cell in itertools.product(*map(range, self.size)):
            axes = zip(cell, self.dilations, rooms, self.strides, strict=True)
            yield cell, _tail(padded, (slice(at * gap, at * gap + room, stride) for at, gap, room, stride in axes))

    def pad(self, x: Array, value: Any = 0) -> Array:
        return np.pad(x, [(0, 0)] * (x.ndim - len(self.pads)) + self.pads, constant_values=value)


def conv(x: Array, weights: Array, bias: Array | None = None, *, group: int = 1, **attributes: Any) -> Array:
    _check_channels(x, weights.shape[1] * group)
    window = _Window.of(weights.shape[2:], attributes)
    padded, filters = _grouped(window.pad(x), 1, group), _grouped(weights, 0, group)
    y: Any = sum(
        np.einsum("ngi...,goi->ngo...", view, _tail(filters, cell), optimize=True)
        for cell, view in window.cells(padded)
    )
    return _biased(y.reshape(len(x), len(weights), *y.shape[3:]), bias)


def conv_transpose(x: Array, weights: Array, bias: Array | None = None, *, group: int = 1, **attributes: Any) -> Array:
    _check_channels(x, len(weights))
    window = _Window.of(weights.shape[2:], attributes)
    sizes = [(n - 1) * stride + span for n, stride, span in zip(x.shape[2:], window.strides, window.spans, strict=True)]
    y = np.zeros((len(x), group, weights.shape[1], *sizes), x.dtype)
    grouped, filters = _grouped(x, 1, group), _grouped(weights, 0, group)
    for cell, view in window.cells(y):
        view += np.einsum("ngi...,gio->ngo...", grouped, _tail(filters, cell), optimize=True)
    extra = attributes.get("output_padding", [0] * len(sizes))
    y = np.pad(y.reshape(len(x), group * weights.shape[1], *sizes), [(0, 0), (0, 0), *((0, n) for n in extra)])
    kept = (slice(before, size - after) for size, (before, after) in zip(y.shape[2:], window.pads, strict=True))
    return _biased(_tail(y, kept), bias)


def max_pool(x: Array, *, kernel_shape: Sequence[int], **attributes: Any) -> Array:
    window = _Window.of(kernel_shape, attributes)
    views = (
        view for _, view in window.cells(window.pad(x, np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf))
    )
    y = next(views).copy()
    for view in views:
        np.maximum(y, view, out=y)
    return y


def average_pool(x: Array, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any) -> Array:
    window = _Window.of(kernel_shape, attributes)

    def total(array: Array) -> Any:
        return sum(view for _, view in window.cells(window.pad(array)))

    count = math.prod(kernel_shape) if count_include_pad else total(np.ones(x.shape[2:]))
    mean: Array = total(x.astype(np.float64)) / count
    return mean.astype(x.dtype)


def window_kernel(op: str, attributes: dict[str, Any]) -> Any:
    """The function for an op, unless it has none or the attributes ask for sizes to be worked out."""
    explicit = attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if not explicit or attributes.get("ceil_mode") or "output_shape" in attributes:
        return None
    return {"Conv": conv, "ConvTranspose": conv_transpose, "MaxPool": max_pool, "AveragePool": average_pool}.get(op)


def _check_channels(x: Array, taken: int) -> None:
    """Refuse weights whose channels differ from the input's. einsum would silently broadcast a single channel."""
    if x.shape[1] != taken:
        raise ValueError(f"its input has {x.shape[1]} channels, and its kernel takes {taken}")


def _tail(array: Array, index: Iterable[Any]) -> Array:
    """Index the last axes."""
    full: Any = (..., *index)
    view: Array = array[full]
    return view


def _grouped(array: Array, axis: int, groups: int) -> Array:
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _biased(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))
