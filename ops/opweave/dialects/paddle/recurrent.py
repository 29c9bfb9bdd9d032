"""Recurrent layers, over an LoD or over padded steps."""

from typing import Literal

import numpy as np

from opweave.builder.op import cast, multi_op, op
from opweave.dialects.paddle.activations import activated
from opweave.dialects.paddle.schema import PACKED, Values, operator
from opweave.families import shapes, sizes
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.kernels.sequential import recurrent, sequences
from opweave.kernels.sequential.recurrent import ACTIVATIONS, GruForm

Activation = Literal["identity", "sigmoid", "tanh", "relu"]


def _two_matrices(weight: Value) -> tuple[Value, Value]:
    """Declared as [width, 3 * width], it holds the gates' [width, 2 * width] and then the candidate's square."""
    width = weight.size(0)
    gates, candidate = shapes.split(op.Reshape(weight, [-1]), [2 * width * width, width * width], 0)
    return op.Reshape(gates, [width, 2 * width]), op.Reshape(candidate, [width, width])


@operator(gives="Hidden", shares="Input", runs="c")
def gru(
    Input: Value,
    Weight: Value,
    Input_lod: Value,
    H0: Value | None = None,
    Bias: Value | None = None,
    *,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Values:
    form = GruForm(ACTIVATIONS.index(gate_activation), ACTIVATIONS.index(activation), origin_mode, reverse=is_reverse)
    inputs = [Input + Bias if Bias else Input, Input_lod, *_two_matrices(Weight), H0]
    rule = "t, s:t, _, _, s -> t" if H0 else "t, *:t -> t"
    return call(recurrent.gru, inputs, typed(Input.dtype, [None, Weight.size(0)]), runs="c", form=form, rows=rule)


@operator(gives="Hidden Gate ResetHiddenPrev")
def gru_unit(
    Input: Value,
    HiddenPrev: Value,
    Weight: Value,
    Bias: Value | None = None,
    *,
    activation: Literal[0, 1, 2, 3] = 2,
    gate_activation: Literal[0, 1, 2, 3] = 1,
    origin_mode: bool = False,
) -> Values:
    width, (to_gates, to_candidate) = Weight.size(0), _two_matrices(Weight)
    gates, new = shapes.split(Input + Bias if Bias else Input, [2 * width, width], 1)
    gates = activated(gates + op.MatMul(HiddenPrev, to_gates), ACTIVATIONS[gate_activation], {})
    update, reset = shapes.split(gates, [width, width], 1)
    recalled = reset * HiddenPrev
    new = activated(new + op.MatMul(recalled, to_candidate), ACTIVATIONS[activation], {})
    hidden = new + update * (HiddenPrev - new) if origin_mode else HiddenPrev + update * (new - HiddenPrev)
    return hidden, op.Concat(gates, new, axis=1), recalled


@operator(shares="X", runs="c")
def search_grnn(X: Value, Wi: Value, Wh: Value, X_lod: Value, *, num_hidden: int) -> Values:
    """Its weights are [3, out, in]: the candidate's, the reset gate's and the update gate's."""

    def columns(weights: Value, parts: list[int]) -> Value:
        return op.Transpose(op.Flatten(op.Gather(weights, np.array(parts)), axis=2), perm=[1, 0])

    form = GruForm(ACTIVATIONS.index("sigmoid"), ACTIVATIONS.index("tanh"), update_keeps=True, reset_after=True)
    inputs = [op.MatMul(X, columns(Wi, [2, 1, 0])), X_lod, columns(Wh, [2, 1]), columns(Wh, [0]), None]
    return call(recurrent.gru, inputs, typed(X.dtype, [None, num_hidden]), runs="c", form=form, rows="t, *:t -> t")


@operator(gives="ViterbiPath", shares="Emission", runs="c")
def crf_decoding(
    Emission: Value, Transition: Value, Emission_lod: Value, Label: Value | None = None, Length: Value | None = None
) -> Value:
    """With `Length`, the sequences are padded. With `Label`, the result says where the path agrees with it."""
    rows, lod = Emission, Emission_lod
    if Length:
        rows, lod = call(
            sequences.unpad, [Emission, Length], typed(rows.dtype, [None, None]), PACKED, rows="s, s -> t, s:t"
        )
    (path,) = call(recurrent.viterbi, [rows, lod, Transition], typed(np.int64, [None, 1]), runs="c", rows="t, *:t -> t")
    if Length:
        steps = sizes.count_to(Length, sizes.extent(Emission, 1))
        inside = op.Less(steps, op.Reshape(cast(Length, np.int64), [-1, 1]))
        places = op.Transpose(op.NonZero(inside), perm=[1, 0])
        path = op.ScatterND(cast(inside, np.int64), places, op.Reshape(path, [-1]))
    if Label:
        agrees = op.Equal(path, op.Reshape(Label, op.Shape(path)))
        return cast(op.And(agrees, inside) if Length else agrees, np.int64)
    return path


# ONNX's op, and where each of its gates is among Paddle's.
_CELLS = {"LSTM": ("LSTM", [0, 3, 1, 2]), "GRU": ("GRU", [1, 0, 2]), "RNN_TANH": ("RNN", [0]), "RNN_RELU": ("RNN", [0])}


@operator(gives="Out State")
def rnn(
    Input: Value,
    PreState: Values,
    WeightList: Values,
    SequenceLength: Value | None = None,
    *,
    mode: Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
    hidden_size: int,
    num_layers: int = 1,
    is_bidirec: bool = False,
) -> Values:
    """The list has a pair of matrices for each layer and direction, and then a pair of biases for each."""
    (cell, order), ways = _CELLS[mode], 1 + is_bidirec
    rows = (np.array(order)[:, None] * hidden_size + np.arange(hidden_size)).ravel()
    weights, x, finals = [op.Gather(weight, rows) for weight in WeightList], Input, []
    matrices, biases = weights[: 2 * ways * num_layers], weights[2 * ways * num_layers :]
    for layer in range(num_layers):
        own = range(2 * ways * layer, 2 * ways * (layer + 1), 2)
        y, *states = getattr(multi_op(1 + len(PreState)), cell)(
            x,
            shapes.stack([matrices[at] for at in own], 0),
            shapes.stack([matrices[at + 1] for at in own], 0),
            shapes.stack([op.Concat(*biases[at : at + 2], axis=0) for at in own], 0) if biases else None,
            SequenceLength and cast(SequenceLength, np.int32),
            *(op.Slice(state, [ways * layer], [ways * (layer + 1)]) for state in PreState),
            hidden_size=hidden_size,
            direction="bidirectional" if is_bidirec else "forward",
            linear_before_reset=1 if mode == "GRU" else None,
            activations=["Relu"] * ways if mode == "RNN_RELU" else None,
        )
        x = op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, ways * hidden_size])
        finals.append(states)
    return [x, *(op.Concat(*states, axis=0) for states in zip(*finals, strict=True))]
