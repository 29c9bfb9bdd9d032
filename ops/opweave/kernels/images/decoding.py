"""Decodes pictures as TensorFlow does: pixels as they are stored, whatever their EXIF orientation or colour profile."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError

from opweave.graph.types import Array, DType
from opweave.kernels.limits import allowed_shape
from opweave.kernels.strings.elements import single

MOST_PIXELS = 1 << 26
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP")
# libpng's weights of red, green and blue, in 15 bits.
_GREY = np.array([9797, 19234, 3737], np.uint32)
_PNG_DEPTH_BYTE = 24


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    """Pillow decodes late, so damage also shows while the caller uses the picture."""
    try:
        picture = Image.open(io.BytesIO(content), formats=_FORMATS)
        if picture.width * picture.height > MOST_PIXELS:
            raise ValueError(
                f"a picture of {picture.width} x {picture.height} passes the limit of {MOST_PIXELS} pixels"
            )
        yield picture
    except UnidentifiedImageError:
        raise ValueError(f"its input is not a picture in one of the formats {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"its picture cannot be decoded: {error}") from error


def decode(content: Array, *, channels: int, dtype: DType, ratio: int = 1, animated: bool = False) -> Array:
    """[height, width, channels], where 0 channels are the file's own. If `animated`, a GIF also has frames."""
    with _opened(stored := single(content)) as picture:
        if picture.format == "GIF" and animated:
            allowed_shape([getattr(picture, "n_frames", 1), picture.height, picture.width, 3])
            pixels = np.stack([_on_black(frame) for frame in ImageSequence.Iterator(picture)])
        elif picture.format == "GIF":
            pixels = _on_black(picture)
        elif picture.format in ("JPEG", "MPO"):
            pixels = _jpeg(picture, channels, ratio)
        else:
            deep = picture.format == "PNG" and stored[_PNG_DEPTH_BYTE] == 16 and dtype != np.uint8
            pixels = _with_channels(picture, channels, deep)
    if channels not in (0, pixels.shape[-1]):
        raise ValueError(f"a {picture.format} picture cannot be decoded to {channels} channels")
    if dtype.kind == "f":
        return np.asarray(pixels * dtype.type(1 / np.iinfo(pixels.dtype).max))
    return pixels if pixels.dtype == dtype else pixels * np.uint16(257)


def _on_black(frame: Image.Image) -> Array:
    pixels = np.asarray(frame.convert("RGBA"))
    return np.where(pixels[..., 3:], pixels[..., :3], 0)


def _jpeg(picture: Image.Image, channels: int, ratio: int) -> Array:
    """A JPEG's grey is its luma, which the decoder gives without going through RGB."""
    mode = "L" if channels == 1 or (not channels and picture.mode == "L") else "RGB"
    picture.draft(mode, (max(picture.width // ratio, 1), max(picture.height // ratio, 1)) if ratio > 1 else None)
    return np.atleast_3d(np.asarray(picture.convert(mode)))


def _with_channels(picture: Image.Image, channels: int, deep: bool) -> Array:
    grey = picture.mode in ("1", "L", "LA", "I;16")
    alpha = "A" in picture.mode or (picture.mode == "P" and "transparency" in picture.info)
    if picture.mode == "I;16":
        levels = np.asarray(picture) if deep else (np.asarray(picture) >> 8).astype(np.uint8)
        rgba = np.dstack([levels, levels, levels, np.full_like(levels, np.iinfo(levels.dtype).max)])
    elif deep:
        raise ValueError("a colour PNG of 16 bits can only be decoded to uint8")
    else:
        rgba = np.asarray(picture.convert("RGBA"))
    channels = channels or (1 if grey else 3) + alpha
    if channels > 2:
        return rgba[..., :channels]
    levels = rgba[..., 0] if grey else (rgba[..., :3] @ _GREY >> 15).astype(np.uint8)
    return np.dstack([levels, rgba[..., 3]][:channels])


def decode_window(content: Array, window: Array, *, channels: int, ratio: int) -> Array:
    top, left, height, width = window.tolist()
    pixels = decode(content, channels=channels, dtype=np.dtype(np.uint8), ratio=ratio)
    part = pixels[top : top + height, left : left + width]
    if min(top, left, height - 1, width - 1) < 0 or part.shape[:2] != (height, width):
        raise ValueError(f"the window {window.tolist()} is not inside a picture of {list(pixels.shape[:2])}")
    return part


def stored_shape(content: Array) -> Array:
    with _opened(single(content)) as picture:
        return np.array([picture.height, picture.width, len(picture.getbands())], np.int64)


def encode(pixels: Array, *, kind: str, **options: int) -> Array:
    """A file for each [height, width, channels] of uint8. `options` are Pillow's for that kind of file."""
    if (
        pixels.dtype != np.uint8
        or pixels.ndim < 3
        or pixels.shape[-1] not in ((1, 3) if kind == "JPEG" else (1, 2, 3, 4))
    ):
        raise ValueError(f"it cannot encode {pixels.dtype} {list(pixels.shape)} as {kind}")
    files = []
    for picture in pixels.reshape(-1, *pixels.shape[-3:]):
        Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture).save(
            file := io.BytesIO(), kind, **options
        )
        files.append(file.getvalue())
    return np.array(files, object).reshape(pixels.shape[:-3])
