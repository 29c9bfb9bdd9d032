"""Picture files as people save them."""

import base64
import io
import struct

import numpy as np
import pytest
from PIL import Image

from opweave_server.protocol.errors import BadRequest
from opweave_server.tasks.pictures.decoding import decode_picture

PIXELS = np.uint8(np.mgrid[:16, :24, :3].T.dot([7, 3, 30]).T)
GRAY = PIXELS[..., 0]


def saved(pixels, kind, mode=None, **options):
    file, picture = io.BytesIO(), Image.fromarray(np.ascontiguousarray(pixels))
    (picture.convert(mode) if mode else picture).save(file, kind, **options)
    return file.getvalue()


def decoded(content, gray=False, over_white=True):
    return np.asarray(decode_picture(content, gray, over_white, lambda *_: None)).astype(int)


@pytest.mark.parametrize(
    ("kind", "mode", "options", "error"),
    [
        ("JPEG", None, {"quality": 100, "subsampling": 0, "progressive": True}, 3),
        ("JPEG", "CMYK", {"quality": 100}, 3),
        ("MPO", None, {"quality": 100, "save_all": True, "append_images": [Image.new("RGB", (4, 4))]}, 5),
        ("PNG", "RGBA", {}, 0),
        ("WEBP", None, {"lossless": True}, 0),
        ("AVIF", None, {"quality": 100, "subsampling": "4:4:4"}, 3),
        ("BMP", None, {}, 0),
        ("TIFF", None, {"compression": "tiff_lzw"}, 0),
        ("TIFF", "CMYK", {}, 0),
        ("TIFF", "LAB", {}, 10),  # Saving as 8-bit Lab loses that much in dark colours.
        ("GIF", None, {"save_all": True, "append_images": [Image.new("RGB", (24, 16))]}, 0),
    ],
)
def test_each_format_gives_the_same_pixels(kind, mode, options, error):
    assert np.abs(decoded(saved(PIXELS, kind, mode, **options)) - PIXELS).max() <= error


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bits_are_scaled(kind, dtype):
    assert (decoded(saved((GRAY.astype(int) * 257).astype(dtype), kind), gray=True) == GRAY).all()


def test_levels_with_no_known_range_are_refused():
    with pytest.raises(BadRequest, match="floating-point"):
        decoded(saved(np.float32(GRAY), "TIFF"))


# How a camera stores an upright scene under each orientation of the EXIF standard.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(decoded(saved(STORED[orientation], kind, exif=exif, lossless=True)), PIXELS)


def exif_block(*tags):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "stored"),
    [
        (exif_block((0x112, 3, 1, b"\6"), (0x11A, 2, 3, b"72")), 6),
        (exif_block((0x112, 3, 1, b"\6"), (0x8769, 4, 1, b"\xff\xff")), 6),
        (exif_block((0x112, 3, 1, b"\0")), 1),
        (exif_block((0x112, 3, 1, b"\6"))[:15], 1),
        (b"Exif\0\0no TIFF header", 1),
    ],
    ids=["a resolution as text", "a pointer past the end", "orientation 0", "cut short", "no header"],
)
def test_an_odd_exif_block_does_not_spoil_the_picture(kind, exif, stored):
    content = saved(STORED[stored], kind, exif=exif, quality=100, subsampling=0, lossless=True)
    assert np.abs(decoded(content) - PIXELS).max() <= 3


@pytest.mark.parametrize(
    ("content", "blended"),
    [
        (saved(np.uint8([[[0, 0, 0, 0], [100, 100, 100, 51]]]), "PNG"), 224),
        (saved(np.uint8([[[0, 0], [100, 51]]]), "PNG"), 224),
        (saved(np.uint8([[0, 100]]), "PNG", transparency=0), 100),
        (saved(np.uint16([[0, 100 * 257]]), "PNG", transparency=0), 100),
        (saved(np.uint8([[0, 100]]), "GIF", transparency=0), 100),
    ],
    ids=["RGBA", "grey with alpha", "colour key", "16-bit colour key", "palette"],
)
def test_transparency(content, blended):
    assert decoded(content, gray=True).tolist() == [[255, blended]]
    assert decoded(content, gray=True, over_white=False).tolist() == [[0, 100]]


def test_base64_of_a_file():
    text = base64.encodebytes(saved(PIXELS, "PNG"))
    assert np.array_equal(decoded(text), PIXELS)
    assert np.array_equal(decoded(b"data:image/png;base64," + text), PIXELS)
    with pytest.raises(BadRequest, match="base64"):
        decoded(b"http://example.com/cat.png")
