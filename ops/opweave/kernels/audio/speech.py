"""The fused LSTM and the greedy CTC decoder of TensorFlow's speech models. Sequences are [time, rows, features]."""

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.indexing.ragged import sparse_rows
from opweave.kernels.limits import allowed_shape


def _sigmoid(x: Array) -> Array:
    gate: Array = 1 / (1 + np.exp(-x))
    return gate


def block_lstm(
    steps: Array,
    x: Array,
    cell: Array,
    hidden: Array,
    weights: Array,
    *vectors: Array,
    gates: str,
    forget_bias: float,
    clip: float,
    peepholes: bool,
) -> list[Array]:
    """At each step: the input gate, the cell, the forget and output gates, the cell's input and output, and the state.

    `vectors` are the peepholes of the three gates and the bias. `gates` is the weights' order, such as `icfo`.
    """
    if not 0 <= steps.item() <= len(x):
        raise ValueError(f"it is asked for {steps.item()} of {len(x)} steps")
    to_input, to_forget, to_output = vectors[:3] if peepholes else (0, 0, 0)
    results = np.zeros(allowed_shape([7, len(x), *cell.shape]), x.dtype)
    driven = x[: steps.item()] @ weights[: x.shape[2]] + vectors[3]
    for step, given in enumerate(driven):
        sums = dict(zip(gates, np.split(given + hidden @ weights[x.shape[2] :], 4, axis=1), strict=True))
        enter, forget = _sigmoid(sums["i"] + cell * to_input), _sigmoid(sums["f"] + forget_bias + cell * to_forget)
        candidate = np.tanh(sums["c"])
        cell = candidate * enter + cell * forget
        cell = cell.clip(-clip, clip) if clip > 0 else cell
        leave, squashed = _sigmoid(sums["o"] + cell * to_output), np.tanh(cell)
        hidden = squashed * leave
        results[:, step] = enter, cell, forget, leave, candidate, squashed, hidden
    return list(results)


def greedy_ctc(logits: Array, lengths: Array, *, merge_repeated: bool, blank: int) -> list[Array]:
    """The best class of each step, less blanks, as a sparse matrix, and each row's negated sum of best logits."""
    steps, rows, classes = logits.shape
    if lengths.shape != (rows,) or (lengths > steps).any():
        raise ValueError(f"it takes {rows} lengths of at most {steps}")
    best, within = logits.argmax(axis=2).T, np.arange(steps) < lengths[:, None]
    kept = within & (best != blank % classes)
    if merge_repeated:
        kept &= np.diff(best, axis=1, prepend=-1) != 0
    indices, shape = sparse_rows(kept.sum(axis=1))
    return [indices, best[kept], shape, -np.where(within, logits.max(axis=2).T, 0).sum(axis=1, keepdims=True)]
