"""Recurrent layers. A sequence is [steps, batch, features], a state is [batch, units], and weights are [units, in].

A layer is one of onnxruntime's own where that says the same, and otherwise a loop over the steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opweave.builder import control
from opweave.builder.op import multi_op, op
from opweave.families import sizes
from opweave.families.normalization import standardize
from opweave.families.shapes import TO_THE_END, flip, swap_last_axes
from opweave.graph.ir import Value

Activation: TypeAlias = Callable[[Value], Value]
_NORM_EPSILON = 1e-8


def tanh(x: Value) -> Value:
    """Tanh. A layer whose activation is this very function can run as onnxruntime's RNN, GRU or LSTM."""
    return op.Tanh(x)


def sigmoid(x: Value) -> Value:
    """Sigmoid. A layer whose gates use this very function can run as onnxruntime's GRU or LSTM."""
    return op.Sigmoid(x)


@dataclass(frozen=True)
class Gate:
    """The weights of one gate of a recurrent layer."""

    weights: Value
    recurrent: Value
    """The weights for the last output. A vector stands for a diagonal matrix."""
    bias: Value | None = None
    peephole: Value | None = None
    norm: Value | None = None
    """The scale of a layer normalisation, which comes before the bias."""
    recurrent_bias: Value | None = None


@dataclass(frozen=True)
class Lstm:
    """The gates and options of one LSTM layer, in a form that every dialect can fill in."""

    input: Gate | None
    """None in a coupled LSTM, whose input gate is one minus the forget gate."""
    forget: Gate
    cell: Gate
    output: Gate
    activation: Activation = tanh
    cell_clip: float = 0
    projection: Value | None = None
    projection_bias: Value | None = None
    projection_clip: float = 0
    gate_activation: Activation = sigmoid
    peeks_at_old_cell: bool = False
    """Whether the output gate's peephole reads the cell as it was before the step."""


def over_steps(x: Value, state: Sequence[Value], step: control.Body, reverse: bool = False) -> list[Value]:
    """Run `step(item, *state)`, which gives the next state, over a sequence.

    Returns the first part of the state at every step, and then the last state.
    """
    state = [_for_batch(value, x) for value in state]
    if sizes.extent(x, 0) == 1:
        state = step(op.Squeeze(x, [0]), *state)
        return [op.Unsqueeze(state[0], [0]), *state]
    items = flip(x, [0]) if reverse else x

    def turn(index: Value, going: Value, *before: Value) -> list[Value]:
        after = step(op.Gather(items, index), *before)
        return [going, *after, after[0]]

    *state, y = control.loop(x.builder, sizes.size_of(x, 0), None, state, turn)
    y = sizes.sized(y, [*sizes.extents(x)[:2], *sizes.extents(state[0])[1:]])
    return [flip(y, [0]) if reverse else y, *state]


def rnn(x: Value, gate: Gate, hidden: Value, activation: Activation = tanh, reverse: bool = False) -> list[Value]:
    """A plain RNN's outputs and last state."""
    if activation is tanh and _is_plain(gate):
        return _native("RNN", x, [gate], [hidden], reverse)
    inputs = _fed(x, gate)
    return over_steps(inputs, [hidden], lambda item, h: [activation(item + _linear(h, gate.recurrent))], reverse)


def gru(
    x: Value,
    weights: Value,
    recurrent: Value,
    bias: Value | None,
    recurrent_bias: Value | None,
    hidden: Value,
    reset_after: bool,
    reverse: bool = False,
    activation: Activation = tanh,
    gate_activation: Activation = sigmoid,
) -> list[Value]:
    """A GRU's outputs and last state. The weights stack the update, reset and candidate gates."""
    if activation is tanh and gate_activation is sigmoid:
        gate = Gate(weights, recurrent, bias, recurrent_bias=recurrent_bias)
        return _native("GRU", x, [gate], [hidden], reverse, linear_before_reset=int(reset_after))
    matrices = _thirds(recurrent, 0)
    biases: Sequence[Value | None] = _thirds(recurrent_bias, 0) if recurrent_bias else [None] * 3

    def step(item: Value, h: Value) -> list[Value]:
        def back(gate: int, state: Value) -> Value:
            return _plus(_linear(state, matrices[gate]), biases[gate])

        update, reset, new = _thirds(item, 1)
        reset = gate_activation(reset + back(1, h))
        new = activation(new + (reset * back(2, h) if reset_after else back(2, reset * h)))
        return [next_gru_state(gate_activation(update + back(0, h)), new, h)]

    return over_steps(_plus(_linear(x, weights), bias), [hidden], step, reverse)


def next_gru_state(update: Value, candidate: Value, hidden: Value) -> Value:
    return candidate + update * (hidden - candidate)


def next_lstm_state(
    sums: Sequence[Value | None],
    cell: Value,
    activation: Activation = tanh,
    gate_activation: Activation = sigmoid,
    cell_clip: float = 0,
    finish_output: Callable[[Value, Value], Value] = lambda total, _cell: total,
) -> list[Value]:
    """An LSTM's new output and cell, from the sums of its input, forget, cell and output gates.

    The input gate's may be absent.
    """
    into, forget, new, out = sums
    if not (forget and new and out):
        raise ValueError("it lacks its forget, cell or output gate")
    kept = gate_activation(forget)
    cell = _clipped(kept * cell + (gate_activation(into) if into else 1 - kept) * activation(new), cell_clip)
    return [gate_activation(finish_output(out, cell)) * activation(cell), cell]


def lstm_gates(block: Sequence[Value | None], norms: Sequence[Value | None] = ()) -> list[Any]:
    """The input, forget, cell and output gates from NNAPI's list: 4 weights, 4 recurrent, 3 peepholes, 4 biases."""
    peepholes = [*block[8:10], None, block[10]]
    parts = zip(block[:4], block[4:8], block[11:15], peepholes, norms or [None] * 4, strict=True)
    gates = [Gate(weights, back, *rest) if weights and back else None for weights, back, *rest in parts]
    if not all(gates[1:]):
        raise ValueError("it lacks the weights of its forget, cell or output gate")
    return gates


def joined(first: Value, second: Value | None) -> Value:
    """An input or its weights, with the auxiliary ones if there are any."""
    return op.Concat(first, second, axis=-1) if second else first


def steps_first(x: Value, time_major: bool) -> Value:
    """A sequence from an op's layout to steps first, or back."""
    return x if time_major else op.Transpose(x, perm=[1, 0, 2])


def lstm(x: Value, layer: Lstm, hidden: Value, cell: Value, reverse: bool = False) -> list[Value]:
    """An LSTM's outputs at every step, its last output and its last cell state."""
    gates = [gate for gate in (layer.input, layer.output, layer.forget, layer.cell) if gate]
    simple = layer.input and layer.activation is tanh and layer.projection is None and all(map(_is_plain, gates))
    if simple and layer.gate_activation is sigmoid and _never_clips(x, cell, layer.cell_clip):
        return _native("LSTM", x, gates, [hidden, cell], reverse)
    whole = all(gate.recurrent.rank == 2 for gate in gates)
    recurrent = op.Concat(*(gate.recurrent for gate in gates), axis=0) if whole else None

    def step(item: Value, h: Value, c: Value) -> list[Value]:
        fed = _linear(h, recurrent) if recurrent else op.Concat(*(_linear(h, g.recurrent) for g in gates), axis=1)
        *into, out, forget, new = multi_op(len(gates)).Split(item + fed, axis=1, num_outputs=len(gates))
        taken = _finished(into[0], layer.input, c) if layer.input else None
        sums, old = [taken, _finished(forget, layer.forget, c), _finished(new, layer.cell, c), out], c

        def finish(total: Value, fresh: Value) -> Value:
            return _finished(total, layer.output, old if layer.peeks_at_old_cell else fresh)

        h, c = next_lstm_state(sums, c, layer.activation, layer.gate_activation, layer.cell_clip, finish)
        if layer.projection:
            h = _clipped(_plus(_linear(h, layer.projection), layer.projection_bias), layer.projection_clip)
        return [h, c]

    return over_steps(op.Concat(*(_fed(x, gate) for gate in gates), axis=2), [hidden, cell], step, reverse)


def svdf(x: Value, features: Value, times: Value, bias: Value | None, memory: Value, rank: int) -> list[Value]:
    """One step of an SVDF layer on `x` [batch, in].

    Returns the sums and the new memory, which is [batch, filters * length], oldest first.
    """
    filters, length, batch = times.size(0), times.size(1), sizes.extent(x, 0)
    if rank < 1 or filters % rank:
        raise ValueError(f"its {filters} filters are not a multiple of its rank, {rank}")
    past = sizes.reshape(sizes.expand(memory, [batch, filters * length]), [batch, filters, length])
    now = op.Concat(op.Slice(past, [1], [TO_THE_END], [2]), op.Unsqueeze(_linear(x, features), [2]), axis=2)
    sums = op.ReduceSum(sizes.reshape(now * times, [batch, filters // rank, rank * length]), [2], keepdims=0)
    return [_plus(sums, bias), sizes.reshape(now, [batch, filters * length])]


def _is_plain(gate: Gate) -> bool:
    return not gate.peephole and not gate.norm and gate.recurrent.rank == 2 and gate.weights.dtype == np.float32


def _never_clips(x: Value, cell: Value, clip: float) -> bool:
    """Whether the cell can never reach its clip, so that ONNX's LSTM, which cannot clip the cell, gives the same.

    Under tanh, a cell grows by at most 1 in a step.
    """
    steps = sizes.extent(x, 0)
    if clip <= 0:
        return True
    return isinstance(steps, int) and cell.const is not None and np.abs(cell.const).max(initial=0) + steps <= clip


def _native(
    kind: str,
    x: Value,
    gates: Sequence[Gate],
    state: Sequence[Value],
    reverse: bool,
    **attributes: Any,
) -> list[Value]:
    def stacked(parts: Sequence[Value]) -> Value:
        return op.Unsqueeze(op.Concat(*parts, axis=0), [0])

    zeros = [x.builder.constant(np.zeros(gate.weights.size(0), x.dtype)) for gate in gates]
    biases = [gate.bias or zero for gate, zero in zip(gates, zeros, strict=True)]
    biases += [gate.recurrent_bias or zero for gate, zero in zip(gates, zeros, strict=True)]
    results = getattr(multi_op(1 + len(state)), kind)(
        x,
        stacked([gate.weights for gate in gates]),
        stacked([gate.recurrent for gate in gates]),
        stacked(biases),
        None,
        *(op.Unsqueeze(_for_batch(value, x), [0]) for value in state),
        hidden_size=gates[0].recurrent.size(1),
        direction="reverse" if reverse else "forward",
        **attributes,
    )
    return [op.Squeeze(results[0], [1]), *(op.Squeeze(value, [0]) for value in results[1:])]


def _for_batch(state: Value, x: Value) -> Value:
    """Repeat an initial state of one row for each row of the batch."""
    shape = [sizes.extent(x, 1), *sizes.extents(state)[min(1, state.rank - 1) :]]
    return state if sizes.extents(state) == shape else sizes.expand(state, shape)


def _linear(x: Value, weights: Value) -> Value:
    return x * weights if weights.rank == 1 else op.MatMul(x, swap_last_axes(weights))


def _fed(x: Value, gate: Gate) -> Value:
    """The part of a gate's sum that does not depend on the state."""
    return _plus(_plus(_linear(x, gate.weights), None if gate.norm else gate.bias), gate.recurrent_bias)


def _thirds(x: Value, axis: int) -> list[Value]:
    return multi_op(3).Split(x, axis=axis, num_outputs=3)


def _plus(x: Value, bias: Value | None) -> Value:
    return x + bias if bias else x


def _finished(total: Value, gate: Gate, cell: Value) -> Value:
    if gate.peephole:
        total = total + gate.peephole * cell
    return _plus(standardize(total, [-1], _NORM_EPSILON) * gate.norm, gate.bias) if gate.norm else total


def _clipped(x: Value, limit: float) -> Value:
    return op.Clip(x, -limit, limit) if limit > 0 else x
