"""Inputs that fit a model, for the form at /ui and the examples at /docs."""

import base64
import io
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from opweave import Array, TensorSpec
from opweave.batching import generate_inputs
from opweave_server.backends.version import Version
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.protocol.signature import TensorInfo
from opweave_server.tasks.pictures.task import PictureTask

MOST_VALUES = 4096
TEXT = "A cat sleeps on the sofa."
ONE_STEP_SEQUENCE = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
_FREE_SIZE = 8
# A convolutional net halves each side of a picture up to six times.
_FREE_SIDE = 64


def example_tensors(version: Version, own: Mapping[str, Array] | None = None) -> list[dict[str, Any]]:
    """The inputs of a v2 request. A tensor that is too large to read has no `data`.

    `own` is the model's own sample data, which is used if it fits.
    """
    signature = version.pipeline.signature
    needed = [info for info in signature.inputs if not info.optional]
    arrays = {name: array[:1] if signature.batched and array.ndim else array for name, array in (own or {}).items()}
    if all(info.name in arrays and _suits(arrays[info.name], info) for info in needed):
        return [_tensor(info, arrays[info.name].shape, arrays[info.name].ravel().tolist()) for info in needed]
    batches = version.config.max_batch_size > 0
    return [_made_up(info, batches, info.name in file_inputs(version)) for info in needed]


def file_inputs(version: Version) -> list[str]:
    """The model's own inputs that take pictures' files in place of tensors."""
    task = version.task
    images = task.images if isinstance(task, PictureTask) and task.replaces_tensors else []
    return [image.spec.name for image in images if image.source is None]


def _suits(array: Array, info: TensorInfo) -> bool:
    is_plain = array.dtype.kind in "biuf" and array.dtype == dtype_of(info.datatype) and array.size <= MOST_VALUES
    fits = is_plain and TensorSpec(info.name, array.dtype, info.shape).fits(array.shape)
    return fits and bool(np.isfinite(array).all())


def _made_up(info: TensorInfo, batches: bool, takes_files: bool) -> dict[str, Any]:
    is_text, sizes = info.datatype == "BYTES", info.dims
    free = 1 if is_text else _FREE_SIDE if len(sizes) > 3 else _FREE_SIZE
    # Two free axes may be a height and a width, of which 1 is too little.
    rows = free if sizes == [-1, -1] and not batches else 1
    shape = tuple(size if size >= 0 else free if axis else rows for axis, size in enumerate(sizes))
    if math.prod(shape) > MOST_VALUES:
        return _tensor(info, shape, None)
    if is_text:
        return _tensor(info, shape, [example_picture() if takes_files else TEXT] * math.prod(shape))
    spec = TensorSpec(info.name, dtype_of(info.datatype), shape)
    values = generate_inputs([spec], rows, free, seed=3)[info.name].ravel()
    return _tensor(info, shape, (values.astype(float).round(2) if "F" in info.datatype else values).tolist())


def _tensor(info: TensorInfo, shape: tuple[int, ...], data: list[Any] | None) -> dict[str, Any]:
    described = {"name": info.name, "datatype": info.datatype, "shape": list(shape)}
    return described if data is None else described | {"data": data}


@cache
def example_picture() -> str:
    """A drawing of a house, as the base64 of a PNG file."""
    from PIL import Image, ImageDraw

    picture, file = Image.new("RGB", (320, 240), "#bfe0f7"), io.BytesIO()
    pen = ImageDraw.Draw(picture)
    pen.ellipse((240, 20, 290, 70), "#ffd25e")
    pen.rectangle((0, 180, 320, 240), "#6fae62")
    pen.rectangle((70, 115, 190, 200), "#f6efe2")
    pen.polygon([(55, 115), (130, 55), (205, 115)], "#b5483a")
    pen.rectangle((88, 148, 116, 200), "#6b4a32")
    pen.rectangle((138, 138, 172, 168), "#5a8fc0")
    picture.save(file, "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()
