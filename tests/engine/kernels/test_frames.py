"""The pre-processing kernel: its C against its NumPy twin, and both against the formulas, one pixel at a time."""

import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest

import opweave
from opweave.graph.types import Quantization
from opweave.kernels import _native
from opweave.kernels.images.frames import Crop, Preprocessor
from opweave.kernels.images.pixel_formats import PIXEL_FORMATS
from tests.support.models import assert_same
from tests.support.ovx import Tensor, run_op

FLOAT = np.dtype(np.float32)


def frame_of(name, width, height, rng):
    shape = PIXEL_FORMATS[name].shape
    rows = height * 3 // 2 if PIXEL_FORMATS[name].chroma_shifts[0] else height
    return rng.integers(0, 256, (2, 3, rows, width) if shape[0] == 3 else (2, rows, width, *shape[2:]), np.uint8)


@pytest.mark.parametrize("name", PIXEL_FORMATS)
def test_c_equals_its_twin(name):
    rng, source = np.random.default_rng(0), PIXEL_FORMATS[name]
    for trial in range(60):
        width, height = (2 * rng.integers(1, 40, 2)).tolist()
        left, top = int(rng.integers(width)), int(rng.integers(height))
        crop = Crop(left, top, int(rng.integers(width - left)) + 1, int(rng.integers(height - top)) + 1)
        size = crop[2:] if trial % 7 == 1 else tuple(rng.integers(1, 70, 2).tolist())
        dtype = np.dtype(["f4", "f2", "u1", "i1", "i2", "f8"][trial % 6])
        quantization = Quantization.of(0.03, 3, dtype) if dtype.kind in "iu" else None
        channels = source.channels([frame_of(name, width, height, rng)])
        mean, scale = rng.uniform(0, 200, len(channels)), rng.uniform(0.01, 0.1, len(channels))
        run = Preprocessor(size, mean, scale, dtype, quantization, crop if trial % 4 else None, trial % 5 == 0)
        np.testing.assert_array_equal(*(run(channels, source, trial > 30, in_c) for in_c in (True, False)))


def test_bilinear_is_the_fixed_point_formula():
    frame = frame_of("rgb", 14, 10, np.random.default_rng(1))[:1]

    def taps(cell, start, length, count, limit):
        ratio = (length << 15) // count
        fixed = cell * ratio + (ratio >> 1) - (1 << 14)
        low = fixed >> 15
        return *(min(max(start + low + step, 0), limit - 1) for step in (0, 1)), (fixed - (low << 15) + 16) >> 5

    want = np.zeros((1, 3, 13, 5), np.float32)
    for y, x in np.ndindex(13, 5):
        (y0, y1, ty), (x0, x1, tx) = taps(y, 2, 8, 13, 10), taps(x, 1, 12, 5, 14)
        top, bottom = (tx * (row[x1] - row[x0]) + (row[x0] << 10) for row in frame[0, [y0, y1]].astype(int))
        want[0, :, y, x] = (ty * (bottom - top) + (top << 10) + (1 << 19)) >> 20
    source = PIXEL_FORMATS["rgb"]
    run = Preprocessor((5, 13), [0] * 3, [1] * 3, FLOAT, crop=Crop(1, 2, 12, 8))
    assert_same(run(source.channels([frame]), source), want, atol=0)


@pytest.mark.parametrize("name", PIXEL_FORMATS)
def test_there_is_no_full_size_temporary(name):
    source, count = PIXEL_FORMATS[name], 1 if name == "gray" else 3
    frame, run = (
        frame_of(name, 1920, 1080, np.random.default_rng(0)),
        Preprocessor((32, 32), [0] * count, [1] * count, FLOAT),
    )
    tracemalloc.start()
    run(source.channels([frame]), source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize("name", PIXEL_FORMATS)
def test_nothing_is_read_outside_the_frame(name):
    """The frame lies against a page that cannot be read, first before it and then after it."""
    page, source = mmap.PAGESIZE, PIXEL_FORMATS[name]
    memory, frame = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8), frame_of(name, 14, 6, np.random.default_rng(0))
    for guard in 0, 2 * page:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), ctypes.c_size_t(page), 0) == 0
    for start in page, 2 * page - frame.size:
        placed = memory[start : start + frame.size].reshape(frame.shape)
        placed[...] = frame
        for size in (14, 6), (5, 4), (13, 6), (45, 19):
            channels = source.channels([placed])
            run = Preprocessor(size, [0] * len(channels), [1] * len(channels), FLOAT)
            np.testing.assert_array_equal(run(channels, source), run(channels, source, in_c=False))


def settings(left=0, width=8, **more):
    return {"rect.left": left, "rect.width": width, "rect.height": 4, "output_attr.size": [8, 4, 3, 1]} | more


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "cause"),
    [
        ("RGB", [(1, 4, 8, 3)], settings(left=1), "crop of 8x4 at 1,0 lies outside the frame of 8x4"),
        ("RGB", [(1, 1, 4, 25)], settings(), "whole pixels"),
        ("NV12", [(1, 1, 4, 8), (1, 1, 1, 8)], settings(), "are not those of a nv12 frame"),
        ("NV12", [(1, 1, 4, 9), (1, 1, 2, 9)], settings(), "even width and height"),
        ("NV12", [(1, 1, 5, 8), (1, 1, 2, 8)], settings(), "even width and height"),
        ("YUV420", [(1, 1, 4, 8), (1, 1, 2, 4), (1, 1, 2, 3)], settings(), "are not those of"),
        ("YUV444", [(1, 1, 4, 8), (1, 1, 2, 4), (1, 1, 2, 4)], settings(), "are not those of"),
    ],
)
def test_bad_frames_are_input_errors(tmp_path, op, shapes, attributes, cause):
    with pytest.raises(opweave.InputError, match=cause):
        run_op(tmp_path, f"PRE_PROCESS_{op}", [np.zeros(shape, np.uint8) for shape in shapes], **attributes)


def test_pre_process_can_put_channels_last_and_knows_old_graphs(tmp_path):
    frame = frame_of("rgb", 8, 4, np.random.default_rng(0))
    attributes = settings(type="VSI_NN_SOURCE_FORMAT_IMAGE_RGB", perm=[2, 0, 1, 3], reverse_channel=1)
    attributes |= {"output_attr.size": [3, 8, 4, 1], "norm.mean": [1.0, 2.0, 3.0], "norm.scale": 0.5}
    attributes |= {"norm2.scale": [1.0, 2.0, 4.0]}
    centred = frame[..., ::-1] - np.float32([1, 2, 3])
    assert_same(run_op(tmp_path, "PRE_PROCESS", [frame], **attributes), centred * np.float32([1, 2, 4]))
    got = run_op(tmp_path, "PRE_PROCESS", [frame], [Tensor(np.int8, scale=1.0)], graph_version=[1, 1, 82], **attributes)
    assert_same(got, np.int8(np.rint(centred / 2).clip(-128, 127)))


def test_pre_process_gives_its_first_mean_to_the_red_of_bgra(tmp_path):
    frame = frame_of("bgra", 8, 4, np.random.default_rng(0))
    attributes = settings(type="VSI_NN_SOURCE_FORMAT_IMAGE_BGRA") | {"norm.mean": [1, 2, 3], "norm2.scale": [1, 1, 1]}
    want = (frame[..., :3] - np.float32([3, 2, 1])).transpose(0, 3, 1, 2)
    assert_same(run_op(tmp_path, "PRE_PROCESS", [frame], **attributes), want)


@pytest.mark.parametrize(
    ("position", "wrong"),
    [
        (1, np.int32([[0], [4], [0]])),
        (2, np.int32([[-1], [0], [0]])),
        (2, np.int32([[0], [0], [1025]])),
        (4, (2, 0)),
        (5, np.zeros((3, 3), np.int32)),
        (6, np.zeros((1, 255, 1), np.uint8)),
        (7, np.zeros((1, 2), np.float32)),
        (8, (np.zeros((1, 2), np.uint8),)),
        (8, (np.zeros((1, 1), np.uint16),)),
        (0, ()),
    ],
)
def test_the_c_function_checks_its_arguments(position, wrong):
    taps, table, out = np.int32([[0], [3], [0]]), np.full((1, 256, 1), 7, np.uint8), np.zeros((1, 1), np.uint8)
    arguments = [(np.zeros((4, 4), np.uint8),), taps, taps, True, (0, 0), None, table, None, (out,)]
    _native.resample_frame(*arguments)
    assert out.item() == 7
    arguments[position] = wrong
    with pytest.raises(ValueError):
        _native.resample_frame(*arguments)
