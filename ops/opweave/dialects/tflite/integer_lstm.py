"""From a quantised LSTM's operands to the integer kernel's layer. Scales combine in float32, as in LiteRT."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.builder.op import op
from opweave.families.calls import call, typed
from opweave.graph.ir import Runs, Value
from opweave.graph.types import Array, Quantization
from opweave.kernels.extension import HAS_C
from opweave.kernels.numeric.fixed_point import Multiplier
from opweave.kernels.sequential import integer_lstm
from opweave.kernels.sequential.integer_lstm import Dense, Layer, Norm, Settings

Intermediates = Sequence[Quantization | None]
"""How the sums of the four gates are quantised, and then the output before its projection."""
_GATE_SCALE = np.float32(2.0 ** (integer_lstm.GATE_WHOLE_BITS - 15))
_INPUT_GATE, _CELL_GATE = 0, 2


def has_type(value: Value | None, dtype: Any) -> bool:
    return bool(value and value.stored and value.stored.dtype == dtype)


def _stored(value: Value | None) -> Value:
    if value is None:
        raise ValueError("it lacks some of its weights or its state")
    return value.stored or value


def _integers(value: Value | None) -> Array:
    if (array := _stored(value).const) is None or array.dtype.kind not in "iu":
        raise ValueError("its weights and biases must be constant integers")
    return array.astype(np.int64)


def _parameters(quantization: Quantization | None) -> tuple[np.float32, int]:
    if quantization is None or quantization.axes:
        raise ValueError("each of its tensors needs one scale")
    return np.float32(quantization.scale), int(quantization.zero_point)


def _scale(value: Value | None) -> np.float32:
    return _parameters(_stored(value).quantization)[0]


def _terms(first: Array, factor: np.float32) -> Array:
    return np.stack(np.broadcast_arrays(first, *Multiplier.of(factor))).astype(np.int32)


def _dense(weights: Value | None, bias: Value | None, given: tuple[np.float32, int], result: np.float32) -> Dense:
    """`given` is the input's scale and zero point, and `result` the scale of the sums."""
    matrix = _integers(weights) - _parameters(_stored(weights).quantization)[1]
    offsets = (_integers(bias) if bias else 0) - given[1] * matrix.sum(axis=1)
    return Dense(np.ascontiguousarray(matrix.T, np.float64), _terms(offsets, _scale(weights) * given[0] / result))


def _side_by_side(parts: Sequence[Dense]) -> Dense:
    return Dense(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)))


def _gate(
    index: int, x: Value, operands: Sequence[Value | None], intermediates: Intermediates
) -> tuple[Dense, Dense, Array, Norm | None]:
    """A gate's weights for the input, the last output and the cell, and its normalisation."""
    bias, norm, cell = operands[11 + index], operands[19 + index], operands[18]
    scale = _parameters(intermediates[index])[0] if norm else _GATE_SCALE
    given, hidden = (_parameters(_stored(value).quantization) for value in (x, operands[17]))
    fed = _dense(operands[index], None if norm else bias, given, scale)
    recurrent, peephole = _dense(operands[4 + index], None, hidden, scale), np.zeros_like(fed.terms)
    if index != _CELL_GATE and (looks := operands[8 + min(index, 2)]):
        peephole = _terms(_integers(looks), _scale(cell) * _scale(looks) / scale)
    if not norm:
        return fed, recurrent, peephole, None
    least_variance = max(1, int(10000 * _scale(norm)))
    return fed, recurrent, peephole, Norm(_integers(norm), _integers(bias), Multiplier.of(_scale(norm)), least_variance)


def lstm(
    x: Value, operands: Sequence[Value | None], intermediates: Intermediates, cell_clip: float, proj_clip: float
) -> list[Value]:
    """`x` is [batch, steps, features]. `operands` are the op's 23 other inputs, with None for an absent one."""
    hidden, cell, projection = _stored(operands[17]), _stored(operands[18]), operands[15]
    whole_bits = 15 + round(math.log2(_scale(cell)))
    if not 0 <= whole_bits <= 6:
        raise ValueError(f"the scale of its cell is {_scale(cell)}, not a power of two between 2^-15 and 2^-9")
    (inner_scale, inner_zero), (scale, zero_point) = _parameters(intermediates[4]), _parameters(hidden.quantization)
    # In front of a projection, LiteRT subtracts the inner zero point where it would otherwise add it.
    inner_zero = -inner_zero if projection else inner_zero
    indices = [1, 2, 3, _INPUT_GATE] if operands[_INPUT_GATE] else [1, 2, 3]
    fed, recurrent, peepholes, norms = zip(
        *(_gate(index, x, operands, intermediates) for index in indices), strict=True
    )
    settings = Settings(
        whole_bits,
        min(int(cell_clip / _scale(cell)), 32767),
        *Multiplier.of(np.float32(2.0**-30 / float(inner_scale))),
        inner_zero,
        zero_point,
        min(int(proj_clip / scale), 127),
    )
    outputs, units = hidden.size(1), cell.size(1)
    projected = Dense(np.empty((0, outputs)), np.zeros((3, outputs), np.int32))
    if projection:
        projected = _dense(projection, operands[16], (inner_scale, inner_zero), scale)
    dense = _side_by_side(fed), _side_by_side(recurrent)
    layer = Layer(*dense, np.hstack(peepholes), projected, tuple(filter(None, norms)), settings)
    runs: Runs = "c" if HAS_C and not layer.norms else "numpy"
    # A constant state of one row starts every row of a batch.
    rule = "n -> n" if all(s.const is not None and len(s.const) == 1 for s in (hidden, cell)) else "n, n, n -> n"
    batch, steps, _ = x.shape or (None,) * 3
    types = typed(np.int8, [batch, steps, outputs]), typed(np.int8, [batch, outputs]), typed(np.int16, [batch, units])
    return call(integer_lstm.lstm, [_stored(x), hidden, cell], *types, runs=runs, rows=rule, layer=layer)


def basic_lstm(x: Value, hidden: Value, weights: Value, bias: Value, cell: Value) -> list[Value]:
    joined, state = op.Concat(_stored(x), _stored(hidden), axis=-1), _stored(cell)
    dense = _dense(weights, bias, _parameters(_stored(x).quantization), _GATE_SCALE)
    # This kernel takes the scale of its sums from the bias.
    dense = dense._replace(terms=_terms(dense.terms[0], _scale(bias) / _GATE_SCALE))
    shape = [*(joined.shape or ())[:-1], state.size(-1)]
    types = typed(np.uint8, shape), typed(np.int16, shape), typed(np.int16, [*shape[:-1], 4 * state.size(-1)])
    output, state, sums = call(integer_lstm.basic_lstm, [joined, state], *types, rows="n, n -> n", dense=dense)
    return [output, state, joined, sums]
