"""Ops on the sequences that an LoD marks out."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.paddle.images import patches
from opweave.dialects.paddle.schema import PACKED, Values, dtype_of, listed, operator, rows_of
from opweave.families import sizes
from opweave.families.calls import call, typed
from opweave.families.sizes import extent
from opweave.families.window import Window
from opweave.graph.ir import Value
from opweave.kernels.sequential import beams, sequences

Pooling = Literal["AVERAGE", "SUM", "SQRT", "MAX", "MIN", "FIRST", "LAST"]


@operator(gives="Out lod", levels=lambda given: max(given["X"] - 1, int("kernel" in given)), runs="numpy")
def sequence_pool(
    X: Value, X_lod: Value, *, pooltype: Pooling = "AVERAGE", pad_value: float = 0, for_x86: bool = False
) -> Values:
    """It uses up a level. Where that was the only one, Lite makes each row a sequence, or on x86 gives offsets [0]."""
    return call(
        sequences.pool,
        [X, X_lod],
        rows_of(X),
        PACKED,
        kind=pooltype,
        filler=pad_value,
        by_row=not for_x86,
        rows="sequence_pool",
    )


@operator(shares="X", runs="numpy")
def sequence_softmax(X: Value, X_lod: Value) -> Values:
    return call(sequences.softmax, [X, X_lod], X, rows="t, *:t -> t")


@operator(gives="Y", shares="X", runs="numpy")
def sequence_reverse(X: Value, X_lod: Value) -> Values:
    return call(sequences.reverse, [X, X_lod], X, rows="t, *:t -> t")


@operator(gives="Out lod", levels=lambda given: int(given["X"] > 0), runs="numpy")
def sequence_expand(X: Value, Y: Value, Y_lod: Value, X_lod: Value | None = None, *, ref_level: int = -1) -> Values:
    return call(sequences.expand, [X, X_lod, Y, Y_lod], rows_of(X), PACKED, level=ref_level, rows="sequence_expand")


@operator(gives="Out lod", runs="numpy")
def sequence_expand_as(X: Value, Y: Value, Y_lod: Value) -> Values:
    return call(sequences.expand_as, [X, Y, Y_lod], rows_of(X), PACKED, rows="s, t, s:t -> t, s:t")


@operator(gives="Out lod", runs="numpy")
def sequence_concat(X: Values, X_lod: Values) -> Values:
    tokens = [f"t{index}" for index in range(len(X))]
    rule = f"{', '.join(tokens)}, s:{', s:'.join(tokens)} -> u, s:u"
    return call(sequences.concat, [*X, *X_lod], rows_of(X[0]), PACKED, rows=rule)


@operator(gives="Out lod", runs="numpy")
def sequence_reshape(X: Value, X_lod: Value, *, new_dim: int) -> Values:
    return call(
        sequences.reshape, [X, X_lod], typed(X.dtype, [None, new_dim]), PACKED, width=new_dim, rows="t, s:t -> u, s:u"
    )


@operator(gives="Out Length", runs="numpy")
def sequence_pad(X: Value, PadValue: Value, X_lod: Value, *, padded_length: int = -1) -> Values:
    result = typed(X.dtype, [None, *(rows_of(X).shape or ())])
    # With no length given, it is that of the longest sequence in the batch.
    rule = "t, s:t, _ -> s, s"
    inputs = [X, X_lod, PadValue]
    return call(sequences.pad, inputs, result, PACKED, length=padded_length, mixes_rows=padded_length < 0, rows=rule)


@operator(gives="Out lod", runs="numpy")
def sequence_unpad(X: Value, Length: Value) -> Values:
    return call(
        sequences.unpad,
        [X, Length],
        typed(X.dtype, [None, *((X.shape or ())[2:] or [1])]),
        PACKED,
        rows="s, s -> t, s:t",
    )


@operator(gives="Y")
def sequence_mask(X: Value, MaxLenTensor: Value | None = None, *, maxlen: int = -1, out_dtype: int = 3) -> Value:
    lengths, (longest,) = cast(X, np.int64), listed([maxlen], MaxLenTensor)
    longest = sizes.choose(sizes.less(longest, 0), op.ReduceMax(lengths, keepdims=0), longest)
    return cast(op.Less(sizes.count_to(X, longest), op.Unsqueeze(lengths, [-1])), dtype_of(out_dtype))


@operator(shares="X", runs="numpy")
def sequence_conv(X: Value, Filter: Value, X_lod: Value, *, contextLength: int, contextStart: int = 0) -> Value:
    rows = typed(X.dtype, [None, Filter.size(0)])
    return op.MatMul(
        *call(sequences.contexts, [X, X_lod], rows, start=contextStart, length=contextLength, rows="t, *:t -> t"),
        Filter,
    )


@operator(gives="Out lod", levels=lambda given: max(given["Y"], 1) + given["X"] * given.get("append", 0), runs="numpy")
def lod_reset(
    X: Value,
    Y: Value | None = None,
    X_lod: Value | None = None,
    Y_lod: Value | None = None,
    *,
    target_lod: Sequence[int] = (),
    append: bool = False,
) -> Values:
    return [X, *call(sequences.reset, [X, X_lod, Y, Y_lod], PACKED, target=target_lod, append=append)]


@operator(gives="Out lod")
def im2sequence(
    X: Value,
    Y: Value | None = None,
    *,
    kernels: Sequence[int],
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0, 0, 0),
    out_stride: Sequence[int] = (1, 1),
) -> Values:
    """`Y` is each image's real height and width, `out_stride` times over. Paddle ignores it in a batch of one."""
    cut = patches(X, kernels, Window(strides, paddings[:2], paddings[2:]))
    rows = sizes.reshape(op.Transpose(cut, perm=[0, 2, 4, 1, 3, 5]), [-1, extent(X, 1) * sizes.product(kernels)])
    if Y:
        grid = sizes.vector(X, [extent(X, 0), extent(cut, 2), extent(cut, 4)])
        spare = np.add(paddings[:2], paddings[2:]) - kernels
        window = {"shrink": out_stride, "spare": spare.tolist(), "strides": strides}
        return call(sequences.real_patches, [rows, grid, Y], rows_of(rows), PACKED, mixes_rows=True, **window)
    return [
        rows,
        *call(
            sequences.evenly,
            [sizes.vector(X, [extent(X, 0), extent(cut, 2) * extent(cut, 4)])],
            PACKED,
            rows="lod_even",
        ),
    ]


@operator(gives="selected_ids selected_scores lod parent_idx", levels=2, runs="numpy")
def beam_search(
    pre_ids: Value,
    pre_scores: Value,
    scores: Value,
    scores_lod: Value,
    ids: Value | None = None,
    *,
    level: int = 0,
    beam_size: int,
    end_id: int,
    is_accumulated: bool = True,
) -> Values:
    results = typed(np.int64, [None, 1]), typed(scores.dtype, [None, 1]), PACKED, typed(np.int32, [None])
    inputs = [pre_ids, pre_scores, ids, scores, scores_lod]
    return call(beams.step, inputs, *results, level=level, width=beam_size, end_id=end_id, accumulated=is_accumulated)


@operator(gives="SentenceIds SentenceScores lod", levels=2, runs="numpy")
def beam_search_decode(Ids: Value, Scores: Value, Ids_lod: Value, *, end_id: int) -> Values:
    results = typed(np.int64, [None]), typed(op.SequenceAt(Scores, np.int64(0)).dtype, [None]), PACKED
    return call(beams.decode, [Ids, Scores, Ids_lod], *results, end_id=end_id)
