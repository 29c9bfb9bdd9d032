"""Reads a picture file into upright 8-bit pixels. Pillow is imported on first use, to keep the server's start short."""

import io
from typing import TYPE_CHECKING

import numpy as np

from opweave.errors import one_line
from opweave_server.protocol.base64_text import decode_base64
from opweave_server.protocol.errors import BadRequest, RequestError
from opweave_server.protocol.memory import Reserve

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PICTURE_PIXELS = 1 << 26
FORMATS = ("JPEG", "PNG", "WebP", "AVIF", "BMP", "TIFF", "GIF")
# Pillow keeps a pixel in 4 bytes, and turning it or handing it to NumPy makes copies. Other formats than JPEG need
# more, for blending or inside their decoders.
_JPEG_PIXEL_BYTES, _OTHER_PIXEL_BYTES = 11, 20
# Each copy has a pointer to each row, and a decoder has buffers for a few rows.
_LINE_BYTES = 32
_EXIF_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def decode_picture(content: bytes, gray: bool, over_white: bool, reserve: Reserve) -> "Image":
    """The first frame of a file, or of a file's base64 text, turned as EXIF says and in Pillow's mode L or RGB.

    Transparent pixels are blended over white, or else keep the colour that the file stores for them.
    """
    from PIL import Image, UnidentifiedImageError

    try:
        picture = _opened(content)
        if picture.width * picture.height > MOST_PICTURE_PIXELS:
            raise Image.DecompressionBombError
        pixel_bytes = _JPEG_PIXEL_BYTES if picture.format in ("JPEG", "MPO") else _OTHER_PIXEL_BYTES
        needed = picture.width * picture.height * pixel_bytes + sum(picture.size) * _LINE_BYTES
        reserve(needed, f"decoding a picture of {picture.width}x{picture.height}")
        picture.load()
    except Image.DecompressionBombError:
        raise BadRequest(f"a picture has more than {MOST_PICTURE_PIXELS} pixels") from None
    except (UnidentifiedImageError, BadRequest):
        kinds = f"{', '.join(FORMATS[:-1])} or {FORMATS[-1]}"
        raise BadRequest(f"a picture is damaged, or is neither a {kinds} file nor the base64 of one") from None
    except (MemoryError, RequestError):
        raise
    except Exception as error:
        raise BadRequest(f"a picture is damaged: {one_line(error)}") from None
    picture = _in_eight_bits(_upright(picture))
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        if over_white:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    elif picture.mode == "LAB":
        # Pillow converts these only to RGB.
        picture = picture.convert("RGB")
    mode = "L" if gray else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)


def _opened(content: bytes) -> "Image":
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        # A JSON string cannot hold a file's bytes, so clients of the v2 API send their base64.
        return Image.open(io.BytesIO(decode_base64(content, "a picture")), formats=FORMATS)


def _upright(picture: "Image") -> "Image":
    """Pillow's `exif_transpose` also writes the EXIF block again, and fails on any tag that has an unusual type."""
    from PIL import Image

    try:
        turn = _TURNS.get(picture.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:
        # Viewers show the pixels as they are stored if the block cannot be read.
        return picture
    return picture.transpose(Image.Transpose[turn]) if turn else picture


def _in_eight_bits(picture: "Image") -> "Image":
    from PIL import Image

    if picture.mode in ("I", "F"):
        raise BadRequest("a picture has signed, 32-bit or floating-point levels; save it with 8 or 16 bits")
    if not picture.mode.startswith("I;16"):
        return picture
    # Pillow would clip 16-bit levels rather than scale them.
    levels = np.asarray(picture)
    gray = (levels >> 8).astype(np.uint8)
    if (transparent := picture.info.get("transparency")) is None:
        return Image.fromarray(gray)
    return Image.fromarray(np.dstack([gray, np.where(levels == transparent, 0, 255).astype(np.uint8)]))
