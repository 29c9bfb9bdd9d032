"""The ops of text-matching and search-ranking models."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opweave.builder.op import op
from opweave.dialects.paddle.schema import PACKED, Values, operator, rows_of
from opweave.families import convolution, sizes
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.kernels.sequential import sequences


@operator("search_fc", "search_seq_fc", shares="X")
def search_fc(X: Value, W: Value, b: Value | None = None, *, has_bias: bool = True) -> Value:
    return convolution.dense_rows(X, W, op.Reshape(b, [-1]) if b and has_bias else None)


@operator(shares="X")
def search_seq_softmax(X: Value) -> Value:
    return op.Softmax(X, axis=1)


@operator("sequence_arithmetic", "search_seq_arithmetic", shares="X", runs="numpy")
def sequence_arithmetic(X: Value, Y: Value, X_lod: Value, Y_lod: Value, *, op_type: Literal[1, 2, 3] = 1) -> Values:
    return call(
        sequences.combine,
        [X, X_lod, Y, Y_lod],
        X,
        operation=(np.add, np.subtract, np.multiply)[op_type - 1],
        rows="t, s:t, u, s:u -> t",
    )


@operator(gives="Out_emb_padding lod Out_new lod Out_padding lod", runs="numpy")
def search_group_padding(X: Value, X_lod: Value, *, pad_id: int = 0) -> Values:
    column = typed(X.dtype, [None, 1])
    return call(sequences.pad_group, [X, X_lod], rows_of(X), PACKED, column, PACKED, column, PACKED, pad_id=pad_id)


@operator(gives="Out lod", runs="numpy")
def search_seq_depadding(Pad: Value, Src: Value, Pad_lod: Value, Src_lod: Value) -> Values:
    return call(
        sequences.unpad_group, [Pad, Pad_lod, Src, Src_lod], rows_of(Pad), PACKED, rows="t, s:t, u, s:u -> u, s:u"
    )


@operator("attention_padding_mask", "search_attention_padding_mask", gives="Out pad_begin", shares="X", runs="numpy")
def attention_padding_mask(X: Value, Y: Value, X_lod: Value, Y_lod: Value, *, pad_id: int, mask: float) -> Values:
    return call(sequences.mask_attention, [X, X_lod, Y, Y_lod], X, typed(np.int32, [None]), pad_id=pad_id, mask=mask)


@operator(gives="Out lod", runs="numpy")
def search_aligned_mat_mul(
    X: Value,
    Y: Value,
    X_lod: Value,
    Y_lod: Value,
    *,
    transpose_X: bool = False,
    transpose_Y: bool = False,
    alpha: float = 1,
) -> Values:
    inputs, result = [X, X_lod, Y, Y_lod], typed(X.dtype, [None, None])
    return call(sequences.multiply_aligned, inputs, result, PACKED, swap_x=transpose_X, swap_y=transpose_Y, alpha=alpha)


@operator(gives="Out lod Tmp", levels=lambda given: 3 if "kernel" in given else 1, runs="numpy")
def match_matrix_tensor(
    X: Value, Y: Value, W: Value, X_lod: Value, Y_lod: Value, *, dim_t: int = 1, kernel: str = ""
) -> Values:
    """Lite appends the offsets of both inputs to the result's LoD."""
    left = sizes.reshape(op.MatMul(X, op.Flatten(W)), [-1, dim_t, sizes.extent(W, 2)])
    inputs, rule = [left, X_lod, Y, Y_lod], None if kernel else "t, s:t, u, s:u -> v, s:v"
    results = call(sequences.match_matrices, inputs, typed(X.dtype, [None, 1]), PACKED, sides=bool(kernel), rows=rule)
    return [*results, op.Reshape(left, [-1, 1])]


@operator(gives="Out lod", runs="numpy")
def var_conv_2d(
    X: Value,
    W: Value,
    X_lod: Value,
    ROW: Value | None = None,
    COLUMN: Value | None = None,
    ROW_lod: Value | None = None,
    COLUMN_lod: Value | None = None,
    *,
    InputChannel: int,
    OutputChannel: int,
    KernelH: int,
    KernelW: int,
    StrideH: int = 1,
    StrideW: int = 1,
    fuse_relu: bool = False,
) -> Values:
    weights = op.Reshape(W, [OutputChannel, InputChannel, KernelH, KernelW])
    inputs = [X, weights, X_lod, ROW, ROW_lod, COLUMN, COLUMN_lod]
    y, lod = call(sequences.convolve_matrices, inputs, typed(X.dtype, [None, 1]), PACKED, strides=(StrideH, StrideW))
    return op.Relu(y) if fuse_relu else y, lod


@operator(gives="Out lod", runs="numpy")
def sequence_topk_avg_pooling(
    X: Value,
    ROW: Value,
    COLUMN: Value,
    X_lod: Value,
    ROW_lod: Value,
    COLUMN_lod: Value,
    *,
    topks: Sequence[int],
    channel_num: int,
) -> Values:
    inputs, result = [X, X_lod, ROW, ROW_lod, COLUMN, COLUMN_lod], typed(X.dtype, [None, channel_num * len(topks)])
    return call(sequences.average_best, inputs, result, PACKED, channels=channel_num, counts=topks)
