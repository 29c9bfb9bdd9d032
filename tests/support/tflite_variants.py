"""One-op TFLite models on seeded inputs, whose answers `record_litert.py` takes from LiteRT."""

import itertools
import struct
from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers

from tests.support.tflite import Op, Tensor, const, type_code
from tests.support.variants import (
    F32,
    I8,
    I16,
    I32,
    I64,
    U8,
    VARIANTS,
    Variant,
    add,
    f,
    like,
    n,
    out,
    q,
    qb,
    qw,
    state,
    w,
)

__all__ = ["VARIANTS"]


def _windows():
    for padding, (high, wide) in itertools.product((0, 1), ((1, 1), (2, 3), (4, 2))):
        step = {"padding": padding, "strideH": high, "strideW": wide}
        add("CONV_2D", [f(2, 9, 8, 4), w(6, 3, 1, 2), w(6)], **step, dilationHFactor=2, fusedActivationFunction=2)
        add("DEPTHWISE_CONV_2D", [f(1, 7, 8, 2), w(1, 2, 3, 4), w(4)], **step, depthMultiplier=2, dilationWFactor=2)
        for pool in "MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D":
            add(pool, [f(1, 7, 8, 2)], **step, filterHeight=3, filterWidth=2)
        for pool in "MAX_POOL_2D", "AVERAGE_POOL_2D":
            add(
                pool,
                [x := q(I8, 1, 7, 8, 2)],
                like(x),
                **step,
                filterHeight=4,
                filterWidth=2,
                fusedActivationFunction=1,
            )
        for short in 0, 1:
            size = (
                [3 * high - short * (high - 1), 4 * wide]
                if padding == 0
                else [2 * high + 3 + short * (high - 1), 3 * wide + 2]
            )
            shape = const([1, *size, 3])
            add("TRANSPOSE_CONV", [shape, w(3, 3, 2, 2), f(1, 3, 4, 2), w(3)], **step, fusedActivationFunction=short)
            x, kernel = q(I8, 1, 3, 4, 2), qw(3, 3, 2, 2, axis=0)
            add("TRANSPOSE_CONV", [shape, kernel, x, qb(x, kernel, 3)], out(I8, 0.02), **step)
        add("CONV_3D", [f(1, 4, 5, 6, 2), w(2, 2, 3, 2, 3), w(3)], **step, strideD=2, dilationDFactor=2)
    add("MAX_POOL_2D", [f(1, 3, 3, 2)], strideH=1, strideW=1, filterHeight=8, filterWidth=8)
    add("AVERAGE_POOL_2D", [x := q(I16, 1, 5, 5, 2)], like(x), strideH=2, strideW=2, filterHeight=3, filterWidth=3)
    add("MAX_POOL_2D", [x := q(I16, 1, 5, 5, 2)], like(x), strideH=2, strideW=2, filterHeight=3, filterWidth=3)
    step = {"strideH": 2, "strideW": 2}
    add(
        "CONV_3D_TRANSPOSE",
        [const([1, 2, 6, 5, 2]), w(2, 3, 2, 2, 3), f(1, 2, 3, 3, 3), w(2)],
        **step,
        strideD=1,
        dilationWFactor=2,
    )
    for dtype, bias, axis in (I8, I32, 0), (U8, I32, None), (I16, I64, 0), (I16, I32, 0):
        stored = U8 if dtype is U8 else I8
        x, kernel = q(dtype, 1, 6, 5, 3), qw(4, 3, 3, 3, axis=axis, dtype=stored)
        add(
            "CONV_2D",
            [x, kernel, qb(x, kernel, 4, bias)],
            out(dtype),
            **step,
            fusedActivationFunction=3,
            atol=2 if dtype is I16 else 1,
            quantizedBiasType=type_code(bias),
        )
        x, kernel = q(dtype, 2, 3, 8), qw(5, 8, axis=axis, dtype=stored)
        add(
            "FULLY_CONNECTED",
            [x, kernel, qb(x, kernel, 5, bias)],
            out(dtype),
            keepNumDims=True,
            fusedActivationFunction=2,
            atol=2 if dtype is I16 else 1,
            quantizedBiasType=type_code(bias),
        )
    x, kernel = q(U8, 1, 3, 3, 2), qw(2, 4, 4, 2, dtype=U8)
    add("TRANSPOSE_CONV", [const([1, 6, 6, 2]), kernel, x], out(U8), **step)
    add("CONV_2D", [f(1, 5, 5, 3), qw(4, 3, 3, 3, axis=0), w(4)], **step, atol=0.04)
    add("FULLY_CONNECTED", [f(2, 8), qw(5, 8, axis=0), w(5)], atol=0.03, kernels="optimised")
    add("FULLY_CONNECTED", [f(2, 8), replace(qw(5, 8), dtype=U8), w(5)], atol=0.03, kernels="optimised")
    add("FULLY_CONNECTED", [f(2, 8), f(5, 8), f(5)])
    add("FULLY_CONNECTED", [f(8), w(5, 8)], keepNumDims=True)
    add("FULLY_CONNECTED", [q(I8, 2, 8), q(I8, 5, 8, scale=0.004, zero_point=0)], out(I8))
    add("FULLY_CONNECTED", [q(I8, 2, 8), replace(qw(4, 4), dtype="int4", shape=(4, 8), scale=0.05)], out(I8))
    for padding, size in (1, 2), (1, 3), (2, 3):
        high = 6 if padding == 1 else 7
        add(
            "Convolution2DTransposeBias",
            [f(1, 3, 3, 2), w(2, size, size, 2), w(2)],
            Tensor(shape=(1, high, high, 2)),
            raw=struct.pack("<3i", padding, 2, 2),
            kernels="xnnpack",
        )
    for x, y in itertools.product((False, True), repeat=2):
        add("BATCH_MATMUL", [f(2, 1, 3, 3), f(4, 3, 3)], adjointLhs=x, adjointRhs=y)
        add(
            "BATCH_MATMUL",
            [q(I8, 2, 4, 4), qw(4, 4) if x else q(I8, 2, 4, 4)],
            out(I8, 0.1),
            adjointLhs=x,
            adjointRhs=y,
        )
    for (corners, half), size in itertools.product(((0, 0), (1, 0), (0, 1)), ((1, 9), (6, 8), (2, 3))):
        grid = {"alignCorners": corners, "halfPixelCenters": half}
        add("RESIZE_BILINEAR", [f(1, 3, 4, 2), const(size)], **grid)
        add("RESIZE_BILINEAR", [x := q(U8, 1, 3, 4, 2), const(size)], like(x), **grid)
        add("RESIZE_NEAREST_NEIGHBOR", [x := q(I8, 1, 3, 4, 2), const(size)], like(x), **grid)
    add("RESIZE_NEAREST_NEIGHBOR", [f(1, 2, 5, 1), const([82, 3])], alignCorners=True, halfPixelCenters=True)
    add("LOCAL_RESPONSE_NORMALIZATION", [f(1, 2, 2, 7)], radius=2, bias=2, alpha=0.3, beta=0.6, kernels="optimised")
    add("L2_NORMALIZATION", [f(3, 4) * F32([[1], [0], [1e-7]])])


def _arithmetic():
    for dtype in I32, I64:
        for name in "ADD", "SUB", "MUL":
            add(name, [n(dtype, 2, 3), n(dtype, 3)], dtype, fusedActivationFunction=1 + (dtype is I32) * 2)
    divisors = [3, -3, 1, -1, 2, -7]
    for name, dtype in (
        ("DIV", I32),
        *itertools.product(("FLOOR_DIV", "FLOOR_MOD"), (I8, I16, I32, F32)),
        ("FLOOR_MOD", I64),
    ):
        add(name, [n(I8, 4, 6).astype(dtype), np.array(divisors, dtype)], dtype)
    for name, dtype in itertools.product(("MAXIMUM", "MINIMUM"), (I8, I16, I64)):
        add(name, [n(dtype, 2, 9) << (33 if dtype is I64 else 0), n(dtype, 9, high=99)], dtype)
    for name, dtype in itertools.product(("EQUAL", "NOT_EQUAL", "LESS", "GREATER_EQUAL"), (I64, I32)):
        add(name, [n(dtype, 2, 4, high=2), n(dtype, 4, high=2)], bool)
    add("LESS", [q(I8, 2, 9), q(I8, 9, scale=0.03)], bool)
    add("POW", [n(I32, 2, 3), n(I32, 3, low=0, high=9)], I32)
    add("POW", [f(2, 3), const(F32(3))])
    for dtype in I8, U8, I16, np.uint16, I32, np.uint32:
        add("RIGHT_SHIFT", [n(I32, 2, 8, low=-(2**30), high=2**30).astype(dtype), n(dtype, 8, low=-2, high=40)], dtype)
        add("BITWISE_XOR", [n(dtype, 2, 4), n(dtype, 4)], dtype)
    edges = F32([0, -0.0, 1, -2, np.inf, -np.inf])
    add("ATAN2", [edges.repeat(6), np.tile(edges, 6)])
    add("ATAN2", [f(5).astype(float), f(5).astype(float)], np.float64)
    for name, dtype in (
        ("ABS", I32),
        ("NEG", I64),
        ("SIGN", I32),
        ("SIGN", np.float64),
        ("ZEROS_LIKE", I64),
        ("SQUARE", F32),
    ):
        add(name, [n(I32, 2, 3).astype(dtype)], dtype)
    add("ADD_N", [n(I32, 3), n(I32, 3), n(I32, 3)], I32)
    add("SQUARED_DIFFERENCE", [n(I32, 2, 3), n(I32, 3)], I32)
    add("PRELU", [f(3, 4, 2), w(4, 1)])
    add("SOFTMAX", [f(2, 2, 5)], beta=0.3)
    for dtype in I8, U8:
        lowest = int(np.iinfo(dtype).min)
        for width, scale in (2, 0.02), (300, 0.1), (5, 0.5):
            add("SOFTMAX", [q(dtype, 2, width, scale=scale)], out(dtype, 1 / 256, lowest), beta=1)
        add("SOFTMAX", [q(dtype, 2, 6)], out(dtype, 1 / 256, lowest), beta=2.5)
        add("LOG_SOFTMAX", [q(dtype, 2, 6)], out(dtype, 1 / 16, lowest + 255))
        add("LOGISTIC", [q(dtype, 2, 9)], out(dtype, 1 / 256, lowest))
        for name in "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH":
            add(name, [q(dtype, 2, 9, scale=0.06)], out(dtype))
        for name in "ADD", "SUB", "MUL":
            add(name, [q(dtype, 2, 1, 4), q(dtype, 3, 1, name="", scale=0.01)], out(dtype), fusedActivationFunction=2)
        add("MEAN", [q(dtype, 2, 3, 4, 5), const([2, 1])], out(dtype, 0.01), keepDims=dtype is U8)
    for name in "ADD", "MUL":
        add(name, [q(I16, 2, 4), q(I16, 4)], out(I16))
    add("ABS", [q(I8, 9)], out(I8))
    add("GELU", [q(I8, 9)], out(I8))
    add("ELU", [q(I8, 9)], out(I8))
    add("QUANTIZE", [q(I16, 9)], out(I8))
    add("QUANTIZE", [q(I16, 9)], out(I32, 1e-5))
    add("QUANTIZE", [f(4, 3)], Tensor(I8, (4, 3), scale=[0.01, 0.02, 0.1], zero_point=[1, 2, 3], axis=1))
    add("DEQUANTIZE", [q(I8, 4, 3, scale=np.array([0.01, 0.02, 0.1]), zero_point=[1, 2, 3], axis=1)], forms=("fixed",))
    add("DEQUANTIZE", [f(3).astype(np.float16)])
    for source, target in (
        (F32, I8),
        (F32, bool),
        (bool, F32),
        (I64, U8),
        (F32, np.float16),
        (F32, np.complex64),
        (np.complex64, F32),
    ):
        add("CAST", [(f(2, 4) * 9).astype(source)], target)
    for source, target in (F32, U8), (U8, np.uint32), (I32, F32):
        add("BITCAST", [n(I32, 2, 4, low=0, high=99).astype(source)], target)
    add("BUCKETIZE", [n(I64, 3, 4)], I32, boundaries=[-3, 0, 0, 4.5])
    add("FAKE_QUANT", [f(9)], min=-0.7, max=1.1, numBits=4)
    spectrum = (f(2, 3) + 1j * f(2, 3)).astype(np.complex64)
    add("MUL", [spectrum, spectrum[0]], np.complex64)
    add("RESHAPE", [spectrum, const([-1])], np.complex64)
    add("COMPLEX_ABS", [spectrum.astype(complex)], np.float64)
    add("RFFT2D", [f(2, 3, 9), const([4, 8])], np.complex64)
    for name, axes, keep in itertools.product(("SUM", "MEAN", "REDUCE_MAX", "REDUCE_PROD"), ([0, -3, 2], []), (0, 1)):
        add(name, [n(I32, 2, 3, 2) if keep else f(2, 3, 2), const(axes)], I32 if keep else F32, keepDims=keep)
    add("SUM", [n(I64, 2, 3) + 2**60, const(0)], I64)
    add("REDUCE_PROD", [n(I64, 2, 3) + 2**20, const(1)], I64)
    add("REDUCE_MIN", [n(I64, 2, 9) << 31, const(1)], I64)
    add("REDUCE_MIN", [x := q(I8, 2, 3), const(0)], like(x))
    add("REDUCE_ALL", [f(4, 2) > -0.5, const(1)], bool)
    for x in n(I8, 3, 4, high=-7), f(3, 4) > 0, n(I32, 3, 4):
        add("ARG_MAX", [x, const(-2)], I32, outputType=type_code(I32))
    add("ARG_MIN", [q(U8, 2, 3, 4), const([1], I64)], I64, outputType=type_code(I64))
    add("CUMSUM", [n(I64, 2, 3), const(-1)], I64, exclusive=True, reverse=True)
    for function, x in (
        (1, f(5, 6)),
        (2, n(I32, 5, 6)),
        (3, f(5, 6)),
        (4, n(I8, 5, 6)),
        (5, f(5, 6) > -1),
        (6, f(5, 6) > 1),
    ):
        window = [const(numbers, I64) for numbers in ([2, 3], [2, 1], [1, 2])]
        initial = const(np.array(function != 6, x.dtype))
        add(
            "REDUCE_WINDOW",
            [x, initial, *window],
            x.dtype,
            reduceFunction=function,
            forms=("fixed", "free"),
            kernels="optimised",
        )
    for name in "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL":
        add(name, [const([3, 5])], seed=-42, seed2=2**40 + 1, kernels="optimised")
    add("MULTINOMIAL", [f(3, 5), const(7)], I64, seed=3, seed2=4, kernels="optimised")


def _movement():
    slices = [
        ([-9, 9, 1], [-9, -9, 0], [-1, -2, 1], {}),
        ([1, -1], [2, 0], [1, 1], {"shrinkAxisMask": 2, "endMask": 1}),
        ([0, 0, 3], [0, 0, 0], [-1, 1, -2], {"beginMask": 1, "endMask": 5, "ellipsisMask": 2}),
        ([1, 0, 0, -2], [2, 0, 0, 0], [1, 1, 1, 1], {"shrinkAxisMask": 9, "newAxisMask": 2, "ellipsisMask": 4}),
        ([1, 1, 1], [2, 3, 2], [1, 2, 1], {"offset": True}),
    ]
    for *operands, masks in slices:
        add("STRIDED_SLICE", [f(3, 4, 5), *map(const, operands)], **masks)
    for x in q(I8, 2, 4, 6, 4), q(I16, 2, 4, 6, 4), const(n(I64, 2, 4, 6, 4), name="fed"):
        x = replace(x, data=x.data[:, :2, :4].copy(), shape=(2, 2, 4, 4))
        y, pads = like(x), const([[0, 0], [1, 1], [2, 0], [0, 1]])
        add("PAD", [x, pads], y)
        add("PADV2", [x, pads, replace(x, data=np.array([7], x.dtype), shape=(1,), name="")], y)
        add("SLICE", [x, const([1, 0, 1, 0], I64), const([1, -1, 2, 3], I64)], y)
        add("TRANSPOSE", [x, const([2, 0, -1, 1])], y)
        add("GATHER", [x, const([[1, 0, 3], [2, 2, 0]])], y, axis=-1, batchDims=1)
        add("GATHER_ND", [x, const([[1, 0], [0, 1]], I64)], y)
        add("SPLIT_V", [x, const([1, -1, 0]), const(2)], [y, y, y], numSplits=3)
        add("SPACE_TO_BATCH_ND", [x, const([2, 3]), const([[1, 1], [0, 2]])], y)
        add("PACK", [x, x], y, valuesCount=2, axis=-2)
        add("REVERSE_V2", [x, const([1, 2])], y)
    for mode in 0, 1:
        add("MIRROR_PAD", [f(3, 4), const([[2 + mode, 0], [1, 3]])], mode=mode)
    add("SPLIT", [const(-2), q(U8, 2, 4, 3)], [out(U8, 0.02, 120)] * 2, numSplits=2)
    add("UNPACK", [f(2, 3, 2) > 0], [bool] * 3, num=3, axis=-2)
    add("CONCATENATION", [f(2, 3) > 0, f(2, 1) > 0], bool, axis=-1)
    add("CONCATENATION", [x := q(I8, 2, 3), q(I8, 2, 2, name="")], like(x), axis=1)
    add("TILE", [f(2, 3) > 0, const([2, 2], I64)], bool)
    add("SPACE_TO_DEPTH", [n(I32, 1, 4, 2, 3)], I32, blockSize=2)
    add("DEPTH_TO_SPACE", [x := q(I8, 1, 2, 1, 8)], like(x), blockSize=2)
    add("BATCH_TO_SPACE_ND", [f(6, 2, 3), const([3]), const([[1, 2]])])
    add("DILATE", [f(2, 3), const([3, 2]), const(F32(7))], kernels="optimised")
    add("RESHAPE", [f(1, 1)], newShape=[0])
    add("RESHAPE", [f(2, 3), const([3, -1])])
    add("SQUEEZE", [f(1, 3, 1)], squeezeDims=[-1, 2])
    add("EXPAND_DIMS", [f(2, 3), const(-2)])
    add("BROADCAST_TO", [n(I16, 2, 1), const([2, 2, 3])], I16)
    add("BROADCAST_ARGS", [I64([2, 1, 0]), I64([3, 1])], I64, forms=("fixed",))
    add("FILL", [const([2, 3]), np.array(True)], bool)
    add("RANGE", [np.array(0, F32), const(F32(0.3)), const(F32(0.1))])
    add("RANGE", [np.array(9, I32), const(-2), const(-4)], I32)
    add("SHAPE", [q(I8, 2, 3)], I64, outType=type_code(I64))
    add("RANK", [f(2, 3)], I32)
    add("REVERSE_SEQUENCE", [n(I16, 2, 4, 3), const([0, 4, 2], I64)], I16, seqDim=1, batchDim=2)
    add("SELECT_V2", [f(2, 1) > 0, n(I16, 3), n(I16, 2, 3)], I16)
    add("SELECT", [f(2, 3) > 0, f(2, 3) > 0, f(2, 3) > 0], bool)
    add("GATHER", [f(2, 3, 4, 2), const(n(I32, 2, 3, low=0, high=3))], axis=2, batchDims=-1)
    add("GATHER", [f(2, 3, 4), const(n(I16, 2, 3, low=0, high=3))], axis=2, batchDims=2)
    add("GATHER", [f(3, 2), const(1)], axis=1)
    add("SCATTER_ND", [const([[[1, 0], [1, 0]], [[0, 2], [1, 1]]]), n(I64, 2, 2, 2), const([2, 3, 2])], I64)
    add("SCATTER_ND", [const([[1], [1], [3]]), np.array([True, True, False]), const([4])], bool)
    add("SPARSE_TO_DENSE", [const(2), const([4]), np.array(5, I8), const(I8(1))], I8)
    add("SPARSE_TO_DENSE", [const([[0, 1], [2, 0]]), const([3, 2]), f(2), const(F32(-1))])
    add("DYNAMIC_UPDATE_SLICE", [n(I8, 3, 4), n(I8, 2, 2), const([5, -1])], I8)
    add("SEGMENT_SUM", [n(I32, 4, 2), const([0, 0, 1, 2])], I32)
    for name, x in itertools.product(("SUM", "PROD", "MAX", "MIN"), (f(2, 2, 3), n(I32, 2, 2, 3))):
        add(f"UNSORTED_SEGMENT_{name}", [x, const([[2, -1], [0, 2]]), const(4)], x.dtype)
    for axis in 0, 1, -1:
        add("ONE_HOT", [I64([[0, -1], [2, 3]]), const(3), const(5), const(-1)], I32, axis=axis)
    add("MATRIX_DIAG", [n(I64, 2, 3)], I64)
    for shape in (2, 4, 3), (2, 3, 5):
        add("MATRIX_SET_DIAG", [f(*shape), f(2, 3)])
    add("WHERE", [n(I32, 2, 3, 2, low=-1, high=1)], I64)
    add("UNIQUE", [n(I16, 12, low=0, high=4)], [I16, I64], idxOutType=type_code(I64))
    for dtype in U8, I64, I16:
        add("TOPK_V2", [n(dtype, 2, 9, low=0, high=3), const(5)], [dtype, I32])


def _lookups():
    add("EMBEDDING_LOOKUP", [I32([2, 0, 2]), qw(3, 4, axis=0)])
    add("EMBEDDING_LOOKUP", [I32([2, 0]), replace(qw(3, 2, 2), dtype=U8)])
    for combiner in range(3):
        indices = I32([[0, 0, 0], [0, 0, 1], [1, 1, 0]])
        add(
            "EMBEDDING_LOOKUP_SPARSE",
            [I32([1, 3, 0]), indices, I32([2, 2, 2]), F32([1, 2, 4]), w(4, 2, 2)],
            combiner=combiner,
        )
    add("HASHTABLE_LOOKUP", [I32([5, -3, 4]), const([-3, 0, 5]), w(3)], [F32, U8])
    for width in 1, 4, 9, 20, 29, 60, 61, 124, 150:
        add("LSH_PROJECTION", [w(3, 8), n(I8, 3, width), *[f(3)] * (width % 2)], I32, type=1 + width % 2)
    corners = f(30, 2) / 4
    boxes = np.hstack([corners, corners + 1 + f(30, 2) / 8])
    for overlap, sigma in (0.5, 0), (0, 0), (1, 0.3), (0.6, 0.5):
        settings = [const(8), *(const(F32(value)) for value in (overlap, -0.2 + 0.3 * (sigma > 0), sigma))]
        add("NON_MAX_SUPPRESSION_V5", [boxes, f(30), *settings], [I32, F32, I32], forms=("fixed", "free"))
    add(
        "NON_MAX_SUPPRESSION_V4",
        [F32([[0, 0, 1, 1], [0, 0, 1, 2]]), F32([2, 1]), const(2), const(F32(0.5)), const(F32(0))],
        [I32, I32],
    )
    for regular, per_box, background in (True, 1, 1), (False, 2, 0), (False, 1, 1):
        options = {
            "max_detections": 4,
            "max_classes_per_detection": per_box,
            "detections_per_class": 2,
            "num_classes": 3,
        }
        options |= {"use_regular_nms": regular, "nms_score_threshold": 0.25, "nms_iou_threshold": 0.4}
        options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0, "_output_quantized": True}
        inputs = [f(1, 20, 6), f(1, 20, 3 + background), const(abs(f(20, 4)) + F32(0.1))]
        if per_box == 1 and not regular:
            inputs = [q(U8, 1, 20, 4), q(U8, 1, 20, 4), q(U8, 20, 4, zero_point=0, name="")]
        add("TFLite_Detection_PostProcess", inputs, [F32] * 4, raw=bytes(flexbuffers.Dumps(options)))


def _lstm_weights(width, outputs, coupled=False, peepholes=False, projected=False, make=w):
    first = [None] if coupled else []
    gates = range(4 - coupled)
    looks = [*first, *(make(4) for _ in gates[1:])] if peepholes else [None] * 3
    projection = [make(outputs, 4), w(outputs)] if projected else [None, None]
    matrices = [*first, *(make(4, width) for _ in gates), *first, *(make(4, outputs) for _ in gates)]
    return [*matrices, *looks, *first, *(w(4) for _ in gates), *projection]


def _recurrent():
    for coupled, peepholes, projected, normed, major in (
        (0, 0, 0, 0, 1),
        (1, 0, 0, 0, 0),
        (0, 1, 0, 1, 0),
        (1, 1, 1, 1, 1),
    ):
        outputs = 2 if projected else 4
        norms = [*[None] * coupled, *(w(4) for _ in range(4 - coupled))] if normed else [None] * 4
        operands = [*_lstm_weights(3, outputs, coupled, peepholes, projected), state(2, outputs), state(2, 4), *norms]
        for activation, clip in (4, 0), (4, 0.5), (1, 10):
            options = {"fusedActivationFunction": activation, "cellClip": clip, "projClip": clip}
            add(
                "UNIDIRECTIONAL_SEQUENCE_LSTM",
                [f(4, 2, 3) if major else f(2, 4, 3), *operands],
                timeMajor=major,
                **options,
                atol=1e-4,
            )
        add("LSTM", [f(2, 3), *operands], **options, atol=1e-4)
    add(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [f(1, 4, 3), *_lstm_weights(3, 4, make=qw), state(1, 4), state(1, 4)],
        fusedActivationFunction=4,
        atol=0.01,
    )
    diagonal = _lstm_weights(3, 4)
    diagonal[4:8] = [w(4) for _ in range(4)]
    add(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [f(1, 4, 3), *diagonal, state(1, 4), state(1, 4)],
        fusedActivationFunction=4,
        diagonalRecurrentTensors=True,
    )
    add("LSTM", [f(2, 3), f(2, 4), w(16, 7), w(16), f(2, 4)], [F32] * 4, kernelType=1, fusedActivationFunction=4)
    for weighted, major in itertools.product((False, True), repeat=2):
        # With the batch first and merged outputs, LiteRT's LSTM reads the wrong state for every row but the first.
        rows = 1 if weighted and not major else 2
        shape, options = (4, rows, 3) if major else (rows, 4, 3), {"timeMajor": major, "mergeOutputs": weighted}
        more = [w(4, 3) if weighted else None for _ in range(8)]
        layers = [*_lstm_weights(3, 4), *_lstm_weights(3, 4, peepholes=True), *(state(rows, 4) for _ in range(4))]
        add(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            [f(*shape), *layers, f(*shape), *more],
            [F32] * (2 - weighted),
            fusedActivationFunction=4,
            **options,
        )
        layers = [part for _ in range(2) for part in (w(4, 3), w(4, 4), w(4), state(rows, 4))]
        add(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            [f(*shape), *layers, f(*shape), *more[:2]],
            [F32] * (2 - weighted),
            fusedActivationFunction=3 + major,
            **options,
        )
    for activation in 0, 1, 2, 5:
        add(
            "UNIDIRECTIONAL_SEQUENCE_RNN",
            [f(2, 3, 3), w(4, 3), w(4, 4), w(4), state(2, 4)],
            fusedActivationFunction=activation,
        )
    add("RNN", [f(2, 3), qw(4, 3), qw(4, 4), w(4), state(2, 4)], fusedActivationFunction=3, atol=0.02)
    add("SVDF", [f(2, 3), w(6, 3), w(6, 4), None, state(2, 24)], rank=3, fusedActivationFunction=4)
    times = q(I16, 4, 3, scale=0.01, name="")
    memory = state(2, 12, dtype=I16, scale=1e-4)
    add(
        "SVDF",
        [q(I8, 2, 3), qw(4, 3), times, qb(memory, times, 4), memory],
        out(I8, 0.02),
        rank=1,
        fusedActivationFunction=1,
    )


def quantized_lstm(name, shape, units, coupled=0, peepholes=0, projected=0, normed=0, cell_bits=4, **options):
    """Its answers must be exact: over a long sequence, one rounding that differs would show."""
    batch, outputs = shape[options.get("timeMajor", 0)], units // 2 if projected else units
    gates, first = range(4 - coupled), [None] * coupled
    x, hidden = q(I8, *shape), state(batch, outputs, dtype=I8, scale=0.008, zero_point=-3)

    def each(make):
        return [*first, *(make() for _ in gates)]

    def vector(scale):
        return q(I16, units, scale=scale, name="")

    looks = [*first, *(vector(0.004) for _ in gates[1:])] if peepholes else [None] * 3
    projection = [qw(outputs, units), const(n(I32, outputs, low=-999, high=999))] if projected else [None] * 2
    operands = [*each(lambda: qw(units, shape[-1])), *each(lambda: qw(units, outputs)), *looks]
    operands += [*each(lambda: const(n(I32, units, low=-9999, high=29999))), *projection, hidden]
    operands += [state(batch, units, dtype=I16, scale=2.0 ** (cell_bits - 15))]
    operands += each(lambda: vector(0.01)) if normed else [None] * 4
    inner = Tensor(I8, scale=0.007, zero_point=6) if projected else like(hidden)
    intermediates = [*(Tensor(I16, scale=3e-4 + 1e-5 * gate) for gate in range(4)), inner]
    op = Op(name, [x, *operands], [like(hidden)], {"fusedActivationFunction": 4} | options, intermediates=intermediates)
    return Variant(op, 0.5, ("fixed",), "reference")


def _quantized_recurrent():
    forms = [{"cell_bits": bits} for bits in range(7)] + [{"coupled": 1}, {"peepholes": 1, "cellClip": 0.7}]
    forms += [{"projected": 1, "projClip": 0.3}, {"normed": 1}, {"normed": 1, "peepholes": 1, "coupled": 1}]
    for index, form in enumerate(forms):
        shape, major = ((2, 100, 5), False) if index % 2 else ((100, 2, 5), True)
        VARIANTS[f"int8_sequence_lstm_{index}"] = quantized_lstm(
            "UNIDIRECTIONAL_SEQUENCE_LSTM", shape, 8, timeMajor=major, **form
        )
    for index, form in enumerate([{}, {"projected": 1, "normed": 1}]):
        VARIANTS[f"int8_lstm_{index}"] = quantized_lstm("LSTM", (40, 5), 8, **form)
    x, hidden = (q(U8, 30, width, scale=1 / 128, zero_point=128) for width in (3, 4))
    weights, cell = qw(16, 7, dtype=U8), q(I16, 30, 4, scale=2**-3)
    results = [like(hidden), like(cell), like(x), Tensor(I16, scale=2**-12)]
    add(
        "LSTM",
        [x, hidden, weights, qb(x, weights, 16), cell],
        results,
        kernelType=1,
        fusedActivationFunction=4,
        atol=0.5,
    )


_windows()
_arithmetic()
_movement()
_lookups()
_recurrent()
_quantized_recurrent()
