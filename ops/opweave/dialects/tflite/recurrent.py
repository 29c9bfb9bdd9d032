"""TFLite's recurrent layers. Each gives its outputs, then its new state in the order of its state inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import multi_op, op
from opweave.builder.quantization import folded
from opweave.dialects.tflite import integer_lstm
from opweave.dialects.tflite.integer_lstm import Intermediates, has_type
from opweave.dialects.tflite.options import Fused, tflite, weights_for
from opweave.families import recurrent
from opweave.families.convolution import dense_rows
from opweave.families.recurrent import Activation, Gate, Lstm, joined, steps_first
from opweave.graph.ir import Value

Operands = Sequence[Value | None]


def _settings(*, activation: Fused, cell_clip: float, proj_clip: float) -> dict[str, Any]:
    return {"activation": activation, "cell_clip": cell_clip, "projection_clip": proj_clip}


Settings = Annotated[dict[str, Any], Group(_settings)]


def _present(operands: Operands, count: int) -> list[Value | None]:
    """Exactly `count` operands. An empty tensor stands for an absent one."""
    given = [value if value and 0 not in (value.shape or ()) else None for value in operands]
    return given + [None] * (count - len(given))


def _floats(x: Value, operands: Operands, count: int) -> list[Any]:
    return [value and folded(weights_for(x, value)) for value in _present(operands, count)]


def _layer(operands: Operands, settings: dict[str, Any], norms: Operands = (), auxiliary: Operands = ()) -> Lstm:
    """A layer from its 17 weights: 4 for the input, 4 recurrent, 3 peepholes, 4 biases and the projection's 2."""
    weights = [w and joined(w, more) for w, more in zip(operands[:4], auxiliary or [None] * 4, strict=True)]
    into, forget, cell, output = recurrent.lstm_gates([*weights, *operands[4:]], norms)
    return Lstm(into, forget, cell, output, projection=operands[15], projection_bias=operands[16], **settings)


def _one_way(sequence: Value, x: Value, operands: Operands, settings: dict[str, Any]) -> list[Value]:
    weights = _floats(x, operands, 23)
    if not (weights[17] and weights[18]):
        raise ValueError("it lacks its state inputs")
    layer, stored = _layer(weights[:17], settings, weights[19:]), operands[18] and operands[18].stored
    if stored and stored.quantization:
        # An integer cell saturates.
        highest = float(stored.quantization.scale) * np.iinfo(stored.quantization.dtype).max
        layer = replace(layer, cell_clip=min(layer.cell_clip or highest, highest))
    return recurrent.lstm(sequence, layer, weights[17], weights[18])


def _is_integer(x: Value, intermediates: Intermediates) -> bool:
    """LiteRT tells its int8 kernel with an int16 cell by the number of intermediate tensors."""
    return has_type(x, np.int8) and len(intermediates) == 5


def _in_integers(
    x: Value, operands: Operands, settings: dict[str, Any], intermediates: Intermediates, time_major: bool
) -> list[Value]:
    assert x.stored
    rows = op.Unsqueeze(x.stored, [1]) if x.rank == 2 else steps_first(x.stored, not time_major)
    rows.quantization = x.stored.quantization
    clips = settings["cell_clip"], settings["projection_clip"]
    y, *state = integer_lstm.lstm(rows, _present(operands, 23), intermediates, *clips)
    return [op.Squeeze(y, [1]) if x.rank == 2 else steps_first(y, not time_major), *state]


@tflite.lowering
def UNIDIRECTIONAL_SEQUENCE_LSTM(
    x: Value, *operands: Value | None, settings: Settings, time_major: bool, intermediates: Any = ()
) -> list[Value]:
    if _is_integer(x, intermediates):
        return _in_integers(x, operands, settings, intermediates, time_major)
    y, *state = _one_way(steps_first(x, time_major), x, operands, settings)
    return [steps_first(y, time_major), *state]


@tflite.lowering
def LSTM(
    x: Value, *operands: Value | None, settings: Settings, kernel_type: str, intermediates: Any = ()
) -> list[Value]:
    if kernel_type == "BASIC":
        return (integer_lstm.basic_lstm if has_type(x, np.uint8) else _basic_lstm)(x, *filter(None, operands))
    if _is_integer(x, intermediates):
        return _in_integers(x, operands, settings, intermediates, time_major=True)
    y, *state = _one_way(op.Unsqueeze(x, [0]) if x.rank == 2 else x, x, operands, settings)
    return [op.Squeeze(y, [0]) if x.rank == 2 else y, *state]


def _basic_lstm(x: Value, hidden: Value, weights: Value, bias: Value, cell: Value) -> list[Value]:
    """One matrix for all gates, and state that is plain inputs and outputs. The last two outputs are workspaces."""
    both = joined(x, hidden)
    sums = dense_rows(both, folded(weights), folded(bias))
    into, new, forget, output = multi_op(4).Split(sums, axis=1, num_outputs=4)
    cell = op.Sigmoid(into) * op.Tanh(new) + op.Sigmoid(forget) * cell
    return [op.Sigmoid(output) * op.Tanh(cell), cell, both, sums]


def _two_inputs(x: Value, auxiliary: Value | None, weighted: bool, time_major: bool) -> list[Value]:
    """What each direction reads. An auxiliary input without weights is the layer below's backward output."""
    pair = [joined(x, auxiliary)] * 2 if weighted else [x, auxiliary or x]
    return [steps_first(value, time_major) for value in pair]


def _two_outputs(forward: list[Value], backward: list[Value], merge: bool, time_major: bool) -> list[Value]:
    outputs = [joined(forward[0], backward[0])] if merge else [forward[0], backward[0]]
    return [*(steps_first(y, time_major) for y in outputs), *forward[1:], *backward[1:]]


@tflite.lowering
def BIDIRECTIONAL_SEQUENCE_LSTM(
    x: Value, *operands: Value | None, settings: Settings, merge_outputs: bool, time_major: bool
) -> list[Value]:
    given = _floats(x, operands, 47)
    first, second = _two_inputs(x, given[38], given[40] is not None, time_major)
    forward = recurrent.lstm(first, _layer(given[:17], settings, auxiliary=given[39:43]), *given[34:36])
    backward = recurrent.lstm(second, _layer(given[17:34], settings, auxiliary=given[43:]), given[36], given[37], True)
    return _two_outputs(forward, backward, merge_outputs, time_major)


def _rnn(
    x: Value, operands: Sequence[Value], activation: Activation, reverse: bool = False, auxiliary: Value | None = None
) -> list[Value]:
    weights, back, bias, hidden = operands
    return recurrent.rnn(x, Gate(joined(weights, auxiliary), back, bias), hidden, activation, reverse)


@tflite.lowering
def RNN(x: Value, *operands: Value, activation: Fused) -> list[Value]:
    _, hidden = _rnn(op.Unsqueeze(x, [0]), _floats(x, operands, 4), activation)
    return [hidden, hidden]


@tflite.lowering
def UNIDIRECTIONAL_SEQUENCE_RNN(x: Value, *operands: Value, activation: Fused, time_major: bool) -> list[Value]:
    y, hidden = _rnn(steps_first(x, time_major), _floats(x, operands, 4), activation)
    return [steps_first(y, time_major), hidden]


@tflite.lowering
def BIDIRECTIONAL_SEQUENCE_RNN(
    x: Value, *operands: Value | None, activation: Fused, time_major: bool, merge_outputs: bool
) -> list[Value]:
    given = _floats(x, operands, 11)
    # With the batch first, LiteRT ignores an auxiliary input that has no weights.
    first, second = _two_inputs(x, given[8] if time_major or given[9] else None, given[9] is not None, time_major)
    forward = _rnn(first, given[:4], activation, auxiliary=given[9])
    backward = _rnn(second, given[4:8], activation, reverse=True, auxiliary=given[10])
    return _two_outputs(forward, backward, merge_outputs, time_major)


@tflite.lowering
def SVDF(x: Value, *operands: Value | None, rank: int, activate: Fused) -> list[Value]:
    features, times, bias, memory = _floats(x, operands, 4)
    sums, memory = recurrent.svdf(x, features, times, bias, memory, rank)
    # The integer kernel insists that the activation is RELU, and then applies none.
    return [sums if x.stored else activate(sums), memory]
