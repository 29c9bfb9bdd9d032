"""LiteRT's quantised LSTMs. Their roundings feed back through the state, so floats would drift away from them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.extension import HAS_C
from opweave.kernels.numeric.fixed_point import (
    ALMOST_ONE,
    Multiplier,
    inverse_square_root,
    logistic_table,
    product,
    saturated,
    scaled,
    shifted,
    tanh_table,
)

if HAS_C:
    from opweave.kernels import _native

GATE_WHOLE_BITS = 3
_BASIC_CELL_WHOLE_BITS, _BASIC_ZERO_POINT = 4, 128


class Dense(NamedTuple):
    """A product with integer weights, whose sums are rescaled in fixed point."""

    weights: Array
    """[in, out], as float64, in which sums of these products are exact and quick."""
    terms: Array
    """int32 [3, out]: a bias, which takes the input's zero point into account, and the two parts of a Multiplier."""

    def __call__(self, x: Array) -> Array:
        return scaled((x @ self.weights).astype(np.int64) + self.terms[0], *self.terms[1:])


class Norm(NamedTuple):
    """The layer normalisation of one gate's sums."""

    weights: Array
    bias: Array
    multiplier: Multiplier
    least_variance: int

    def __call__(self, x: Array) -> Array:
        count = x.shape[1]
        mean = _truncated(x.sum(axis=1, keepdims=True) << 10, count)
        variance = _truncated((x * x).sum(axis=1, keepdims=True) * (2**20 // count) - mean * mean, 2**20)
        standard = scaled((x << 10) - mean, *inverse_square_root(np.where(variance < 1, self.least_variance, variance)))
        y = shifted(standard * self.weights + self.bias, 10)
        return saturated(scaled(y, self.multiplier.fraction, self.multiplier.exponent + 12))


class Settings(NamedTuple):
    """In the order of the C twin's struct. A clip of 0 is none."""

    cell_whole_bits: int
    cell_clip: int
    hidden_fraction: int
    hidden_exponent: int
    hidden_zero_point: int
    output_zero_point: int
    projection_clip: int


class Layer(NamedTuple):
    """An LSTM with int8 inputs, weights and outputs, and an int16 cell.

    The gates lie side by side: forget, cell and output, and then the input gate unless it is one minus the forget gate.
    """

    fed: Dense
    recurrent: Dense
    peepholes: Array
    """Like a Dense's terms, with a weight for the cell in place of the bias."""
    projection: Dense
    """Its weights have no rows if there is none."""
    norms: tuple[Norm, ...]
    settings: Settings


def _truncated(x: Array, divisor: int) -> Array:
    return np.asarray(np.sign(x) * (np.abs(x) // divisor))


def _clipped(x: Array, limit: int) -> Array:
    return x.clip(-limit, limit) if limit > 0 else x


@cache
def _tables(cell_whole_bits: int) -> Array:
    return np.stack([logistic_table(), tanh_table(GATE_WHOLE_BITS), tanh_table(cell_whole_bits)]).astype(np.int16)


def lstm(x: Array, hidden: Array, cell: Array, *, layer: Layer) -> list[Array]:
    """`x` is [batch, steps, features]. Gives the outputs, the last output and the last cell."""
    hidden, cell = (np.broadcast_to(state, (len(x), state.shape[1])).copy() for state in (hidden, cell))
    fed = np.ascontiguousarray(saturated(layer.fed(x)), np.int16)
    outputs = np.empty((*x.shape[:2], hidden.shape[1]), np.int8)
    if HAS_C and not layer.norms:
        tables, settings = _tables(layer.settings.cell_whole_bits), np.array(layer.settings, np.int32)
        arrays = *layer.recurrent, layer.peepholes, *layer.projection, tables, settings
        _native.lstm_steps(fed, *arrays, hidden, cell, outputs)
    else:
        for step in range(x.shape[1]):
            hidden[:], cell[:] = _step(fed[:, step], hidden, cell.astype(np.int64), layer)
            outputs[:, step] = hidden
    return [outputs, hidden, cell]


def _step(fed: Array, hidden: Array, cell: Array, layer: Layer) -> tuple[Array, Array]:
    sums, units, settings = saturated(fed + layer.recurrent(hidden)), cell.shape[1], layer.settings

    def gate(index: int, table: Array, cell: Array) -> Array:
        own = slice(index * units, (index + 1) * units)
        total, (weights, *multiplier) = sums[:, own], layer.peepholes[:, own]
        if weights.any():
            total = saturated(total + scaled(cell * weights, *multiplier))
        return np.asarray(table[layer.norms[index](total) if layer.norms else total])

    forget, new = gate(0, logistic_table(), cell), gate(1, tanh_table(GATE_WHOLE_BITS), cell)
    into = gate(3, logistic_table(), cell) if sums.shape[1] > 3 * units else ALMOST_ONE - forget
    cell = saturated(shifted(forget * cell, 15) + shifted(into * new, 15 + settings.cell_whole_bits))
    cell = _clipped(cell, settings.cell_clip)
    shown = gate(2, logistic_table(), cell) * tanh_table(settings.cell_whole_bits)[cell]
    shown = saturated(scaled(shown, settings.hidden_fraction, settings.hidden_exponent) + settings.hidden_zero_point, 8)
    if len(layer.projection.weights):
        shown = _clipped(saturated(layer.projection(shown) + settings.output_zero_point, 8), settings.projection_clip)
    return shown, cell


def basic_lstm(joined: Array, cell: Array, *, dense: Dense) -> list[Array]:
    """One step of the older uint8 cell, on the input joined to the last output. Gives the output, cell and sums."""
    logistic, tanh, (bias, fraction, exponent) = logistic_table(), tanh_table(GATE_WHOLE_BITS), dense.terms
    # LiteRT leaves this product to its matrix library, whose last shift on x86 rounds ties upwards.
    places = np.maximum(-exponent, 0).astype(np.int64)
    sums = scaled((joined @ dense.weights).astype(np.int64) + bias, fraction, np.maximum(exponent, 0))
    sums = saturated((sums + (1 << places >> 1)) >> places)
    into, new, forget, output = np.split(sums, 4, axis=-1)
    added = shifted(product(logistic[into], tanh[new]), _BASIC_CELL_WHOLE_BITS)
    cell = saturated(added + product(logistic[forget], cell))
    shown = product(logistic[output], tanh[saturated(cell << _BASIC_CELL_WHOLE_BITS - GATE_WHOLE_BITS)])
    hidden = saturated(shifted(shown, 8), 8) + _BASIC_ZERO_POINT
    return [hidden.astype(np.uint8), cell.astype(np.int16), sums.astype(np.int16)]
