"""A picture as a model gets it: turned, cropped, resized and padded, but not yet normalised."""

import io
from dataclasses import replace

import numpy as np

from opweave import TensorSpec
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.memory import MemoryAccount
from opweave_server.tasks.pictures.inputs import ImageInput, Normalization


def preview_png(image: ImageInput, file: bytes, memory: MemoryAccount) -> bytes:
    from PIL import Image

    geometry = image.geometry
    if geometry.canvas:
        # Padding with 0 after normalisation is padding with the mean before it.
        fill = geometry.canvas.fill or image.normalization.mean
        geometry = replace(
            geometry, canvas=replace(geometry.canvas, fill=fill[::-1] if image.channels == "bgr" else fill)
        )
    as_levels = replace(
        image,
        geometry=geometry,
        spec=TensorSpec(image.spec.name, np.dtype(np.float32), None),
        source=None,
        normalization=Normalization((0,), (1,)),
        channels="gray" if image.depth == 1 else "rgb",
        channels_last=True,
        rank=3,
    )
    try:
        levels = as_levels.tensor(np.array([file], object), memory)[0][0].round().clip(0, 255).astype(np.uint8)
    except ValueError as error:
        raise BadRequest(f"the picture does not suit the model: {error}") from None
    png = io.BytesIO()
    Image.fromarray(levels[..., 0] if image.depth == 1 else levels).save(png, "PNG", compress_level=1)
    return png.getvalue()
