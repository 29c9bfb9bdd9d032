"""Recurrences along sequences that lie end to end, with no padding: a GRU, and Viterbi decoding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.extension import HAS_C
from opweave.kernels.sequential.lod import offsets_of

if HAS_C:
    from opweave.kernels import _native

ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")
_FUNCTIONS: tuple[Callable[[Array], Array], ...] = (
    lambda x: x,
    lambda x: 1 / (1 + np.exp(-x)),
    np.tanh,
    lambda x: np.maximum(x, 0),
)


class GruForm(NamedTuple):
    """The ways in which frameworks' GRUs differ."""

    gate: int
    candidate: int
    """The activations of the gates and of the candidate, as indices into ACTIVATIONS."""
    update_keeps: bool = False
    """Whether the update gate weighs the old state rather than the candidate."""
    reset_after: bool = False
    reverse: bool = False


def gru(x: Array, lod: Array | None, gates: Array, candidate: Array, first: Array | None, *, form: GruForm) -> Array:
    """The state after each row. `x` is [rows, 3 * width]: the input's share of the update, reset and candidate."""
    offsets, width = offsets_of(x, lod), len(candidate)
    first = np.zeros((len(offsets) - 1, width), x.dtype) if first is None else first
    if first.shape != (len(offsets) - 1, width) or x.shape[1:] != (3 * width,):
        raise ValueError(f"it needs rows of {3 * width}, and a first state of {width} for each sequence")
    run = gru_in_c if HAS_C and x.dtype == np.float32 else gru_in_numpy
    return run(x, offsets, gates, candidate, first, form)


def gru_in_c(x: Array, offsets: Array, gates: Array, candidate: Array, first: Array, form: GruForm) -> Array:
    states = np.empty((len(x), len(candidate)), np.float32)
    arrays = [np.require(array, requirements=["C", "A"]) for array in (x, offsets, gates, candidate, first)]
    _native.gru(*arrays, states, *form)
    return states


def gru_in_numpy(x: Array, offsets: Array, gates: Array, candidate: Array, first: Array, form: GruForm) -> Array:
    width, lengths = len(candidate), np.diff(offsets)
    states, going, state = np.empty((len(x), width), x.dtype), np.arange(len(lengths)), first
    for step in range(lengths.max(initial=0)):
        going, state = going[lengths[going] > step], state[lengths[going] > step]
        rows = offsets[going + 1] - 1 - step if form.reverse else offsets[going] + step
        update, reset = np.split(_FUNCTIONS[form.gate](x[rows, : 2 * width] + state @ gates), 2, axis=1)
        recalled = reset * (state @ candidate) if form.reset_after else (reset * state) @ candidate
        new = _FUNCTIONS[form.candidate](x[rows, 2 * width :] + recalled)
        states[rows] = state = new + update * (state - new) if form.update_keeps else state + update * (new - state)
    return states


def viterbi(emissions: Array, lod: Array | None, transitions: Array) -> Array:
    """Each row's tag on its sequence's best path. `transitions` are start scores, end scores, then [from, to]."""
    offsets = offsets_of(emissions, lod)
    if emissions.ndim != 2 or transitions.shape != (emissions.shape[1] + 2, emissions.shape[1]):
        raise ValueError("it needs emissions [rows, tags] and transitions [tags + 2, tags]")
    run = viterbi_in_c if HAS_C and emissions.dtype == np.float32 else viterbi_in_numpy
    return run(emissions, offsets, transitions)[:, None]


def viterbi_in_c(emissions: Array, offsets: Array, transitions: Array) -> Array:
    path = np.empty(len(emissions), np.int64)
    _native.viterbi(*(np.require(array, requirements=["C", "A"]) for array in (emissions, offsets, transitions)), path)
    return path


def viterbi_in_numpy(emissions: Array, offsets: Array, transitions: Array) -> Array:
    starts, lengths = offsets[:-1][np.diff(offsets) > 0], np.diff(offsets)[np.diff(offsets) > 0]
    best, came_from = emissions + transitions[0], np.zeros(emissions.shape, np.int64)
    steps = [starts[lengths > step] + step for step in range(1, lengths.max(initial=0))]
    for rows in steps:
        scores = best[rows - 1, :, None] + transitions[2:]
        best[rows], came_from[rows] = scores.max(axis=1) + emissions[rows], scores.argmax(axis=1)
    path: Array = (best + transitions[1]).argmax(axis=1)
    for rows in reversed(steps):
        path[rows - 1] = came_from[rows, path[rows]]
    return path
