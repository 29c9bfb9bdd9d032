"""ovxlib's recurrent layers, as translations onto the recurrent family. An absent state is zero."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import multi_op, op
from opweave.builder.quantization import folded
from opweave.dialects.ovx.conventions import Enum, choice, in_floats
from opweave.dialects.ovx.windows import Geometry
from opweave.families import recurrent, sizes
from opweave.families.convolution import convolve
from opweave.families.recurrent import Activation, Gate, Lstm, joined, steps_first
from opweave.families.shapes import flip, pad, split
from opweave.families.window import channels_first, channels_last
from opweave.graph.ir import Value

Operands = Sequence[Value | None]
_NONE: Operands = [None] * 4
_TANH, _SIGMOID = "VSI_NN_ACT_TANH", "VSI_NN_ACT_SIGMOID"
_ACTIVATIONS: dict[str, Activation] = {
    "NONE": op.Identity,
    "RELU": op.Relu,
    "RELU1": lambda x: op.Clip(x, -1, 1),
    "RELU6": lambda x: op.Clip(x, 0, 6),
    "TANH": recurrent.tanh,
    "SIGMOID": recurrent.sigmoid,
    "HARD_SIGMOID": op.HardSigmoid,
}


def _activation(name: Enum) -> Activation:
    name = name.replace("LSTMUNIT_", "").replace("GRU_", "") if isinstance(name, str) else name
    return _ACTIVATIONS[choice(name, "VSI_NN_ACT_", f"NONE RELU RELU1 RELU6 TANH - SIGMOID {'- ' * 24}HARD_SIGMOID")]


@dataclass(frozen=True, kw_only=True)
class _Functions:
    activation: Enum = _TANH
    recurrent_activation: Enum = _SIGMOID

    @property
    def both(self) -> dict[str, Any]:
        gates = _activation(self.recurrent_activation or _SIGMOID)
        return {"activation": _activation(self.activation), "gate_activation": gates}


@dataclass(frozen=True, kw_only=True)
class _LstmSettings(_Functions):
    cell_clip: float = 0
    proj_clip: float = 0
    forget_bias: float = 0
    weights: int = 0


Functions = Annotated[_Functions, Group(_Functions)]
Settings = Annotated[_LstmSettings, Group(_LstmSettings)]


def _listed(operands: Operands, count: int) -> list[Any]:
    if len(operands) > count:
        raise TypeError(f"it takes at most {count + 1} inputs, and has {len(operands) + 1}")
    return [value and folded(value) for value in operands] + [None] * (count - len(operands))


def _or_zeros(state: Value | None, x: Value, *shape: int) -> Value:
    return state or x.builder.constant(np.zeros(shape, np.float32))


def _sum(*terms: Value | None) -> Value | None:
    given = [term for term in terms if term]
    return op.Sum(*given) if given else None


def _lstm(
    x: Value,
    state: Operands,
    block: Operands,
    settings: _LstmSettings,
    norms: Operands = _NONE,
    auxiliary: Operands = _NONE,
    recurrent_biases: Operands = _NONE,
    composed: bool = True,
) -> list[Value]:
    """`composed` is for the layers that ovxlib builds from smaller ops, rather than hands to the driver."""
    weights = [w and joined(w, more) for w, more in zip(block[:4], auxiliary, strict=True)]
    gates = zip(recurrent.lstm_gates([*weights, *block[4:]], norms), recurrent_biases, strict=True)
    into, forget, new, out = (gate and replace(gate, recurrent_bias=bias) for gate, bias in gates)
    units, width = forget.recurrent.size(0), forget.recurrent.size(1)
    if settings.forget_bias:
        forget = replace(forget, bias=_or_zeros(forget.bias, x, units) + settings.forget_bias)
    layer = Lstm(into, forget, new, out, cell_clip=settings.cell_clip, peeks_at_old_cell=composed, **settings.both)
    layer = replace(layer, projection=block[15], projection_bias=block[16], projection_clip=settings.proj_clip)
    return recurrent.lstm(x, layer, _or_zeros(state[0], x, 1, width), _or_zeros(state[1], x, 1, units))


def _one_way(x: Value, given: list[Any], settings: _LstmSettings, composed: bool = True) -> list[Value]:
    return _lstm(x, given[:2], given[2:19], settings, given[19:23], given[24:28], given[28:], composed)


def _one_step(x: Value, operands: Operands, settings: _LstmSettings, composed: bool) -> list[Value]:
    given = _listed(operands, 32)
    _, h, c = _one_way(op.Unsqueeze(joined(x, given[23]), [0]), given, settings, composed)
    # The last output is the driver's workspace.
    return [h, h, c, op.Tile(c * 0, [1, 4 if given[2] else 3])]


@in_floats
def LSTMUNIT(x: Value, *operands: Value | None, settings: Settings) -> list[Value]:
    return _one_step(x, operands, settings, composed=False)


@in_floats
def LSTMUNIT_OVXLIB(x: Value, *operands: Value | None, settings: Settings) -> list[Value]:
    return _one_step(x, operands, settings, composed=True)


@in_floats
def LSTM(x: Value, *operands: Value | None, settings: Settings) -> list[Value]:
    return _one_way(x, _listed(operands, 32), settings, composed=False)


@in_floats
def LSTM_OVXLIB(
    x: Value, *operands: Value | None, settings: Settings, time_major: bool = True, return_sequences: bool = True
) -> list[Value]:
    given = _listed(operands, 32)
    y, h, c = _one_way(steps_first(joined(x, given[23]), time_major), given, settings)
    return [steps_first(y, time_major) if return_sequences else h, h, c]


def _both_ways(forward: Value, backward: Value, merge: bool, time_major: bool) -> list[Value]:
    return [steps_first(y, time_major) for y in ([joined(forward, backward)] if merge else [forward, backward])]


@in_floats
def BIDIRECTIONAL_SEQUENCE_LSTM(
    x: Value, *operands: Value | None, settings: Settings, time_major: bool = False, merge_outputs: bool = False
) -> list[Value]:
    """Unlike NNAPI's, the backward outputs stay in the order in which they were made."""
    given = _listed(operands, 63)
    x = steps_first(joined(x, given[38] if given[40] else None), time_major)
    forward = _lstm(x, given[34:36], given[:17], settings, given[47:51], given[39:43], given[55:59])
    backward = _lstm(flip(x, [0]), given[36:38], given[17:34], settings, given[51:55], given[43:47], given[59:])
    return _both_ways(forward[0], backward[0], merge_outputs, time_major)


@in_floats
def QUANTIZED_16BIT_LSTM(x: Value, *operands: Value | None) -> list[Value]:
    """NNAPI lays each gate's weights out as [recurrent, input], and then multiplies them by [input, state]."""
    given = _listed(operands, 14)
    if not all(given):
        raise TypeError(f"its input {given.index(None) + 1} is missing")
    pairs = [split(joined(given[4 + at], given[at]), [given[0].size(1), given[4].size(1)], 1) for at in range(4)]
    block = [*(pair[side] for side in (0, 1) for pair in pairs), None, None, None, *given[8:12], None, None]
    _, h, c = _lstm(op.Unsqueeze(x, [0]), [given[13], given[12]], block, _LstmSettings())
    return [c, h]


@in_floats
def LSTMUNIT_ACTIVATION(
    first: Value | None = None,
    *operands: Value | None,
    settings: Settings,
    is_cifg: bool = False,
    is_projection: bool = False,
    is_layer_norm: bool = False,
    is_peephole: bool = False,
    is_hybrid: bool = False,
) -> list[Value]:
    """Upstream works the `is_` flags out from the inputs that are present."""
    given = [first, *_listed(operands, 16)]
    sums = [
        fed and (_sum(fed * norm, bias) if norm else _sum(fed, back, bias))
        for fed, back, bias, norm in zip(given[:4], given[5:9], given[9:13], given[13:], strict=True)
    ]
    sums[1] = sums[1] and sums[1] + settings.forget_bias
    if given[4] is None:
        raise TypeError("its input 4, the cell state, is missing")
    h, c = recurrent.next_lstm_state(sums, given[4], cell_clip=settings.cell_clip, **settings.both)
    return [h, c, h]


def _convolution(
    *,
    conv2d_ksize: Sequence[int] = (),
    conv2d_stride: Sequence[int] = (),
    conv2d_pad: Sequence[int] = (),
    conv2d_pad_type: Enum = 0,
    conv2d_dilation: Sequence[int] = (),
    conv2d_weights: int = 0,
    conv2d_group: int = 0,
    conv2d_multiplier: int = 0,
    filters: int = 0,
) -> Geometry:
    return Geometry(stride=conv2d_stride, pad=conv2d_pad, pad_type=conv2d_pad_type, dilation=conv2d_dilation)


Convolution = Annotated[Geometry, Group(_convolution)]


def _gate_images(x: Value, kernels: Sequence[Value], bias: Value | None, sliding: Geometry) -> Value:
    kernel = op.Concat(*kernels, axis=0)
    return convolve(x, kernel, bias, sliding.window(x, [kernel.size(2), kernel.size(3)]))


def _convolutional_lstm(x: Value, given: list[Any], functions: _Functions, sliding: Geometry) -> list[Value]:
    """`x` is [steps, batch, channels, height, width]. The recurrent convolution keeps the state's size."""
    steps, batch, *image = sizes.extents(x)
    filters = given[2].size(0)
    bias = op.Concat(*(_or_zeros(each, x, filters) for each in given[10:]), axis=0)
    fed = _gate_images(sizes.reshape(x, [steps * batch, *image]), given[2:6], bias, sliding)
    state = [each or sizes.expand(_or_zeros(None, x), [batch, filters, *sizes.extents(fed)[2:]]) for each in given[:2]]

    def step(item: Value, h: Value, c: Value) -> list[Value]:
        sums = item + _gate_images(h, given[6:10], None, Geometry(pad_type="VSI_NN_PAD_SAME"))
        return recurrent.next_lstm_state(multi_op(4).Split(sums, axis=1, num_outputs=4), c, **functions.both)

    return recurrent.over_steps(sizes.reshape(fed, [steps, batch, *sizes.extents(fed)[1:]]), state, step)


@in_floats
def CONV2D_LSTM_CELL(x: Value, *operands: Value | None, functions: Functions, sliding: Convolution) -> list[Value]:
    _, h, c = _convolutional_lstm(op.Unsqueeze(x, [0]), _listed(operands, 14), functions, sliding)
    return [h, h, c]


@in_floats
def CONV2D_LSTM(
    x: Value,
    *operands: Value | None,
    functions: Functions,
    sliding: Convolution,
    data_format: Enum = 0,
    return_sequences: bool = False,
) -> list[Value]:
    given, last = _listed(operands, 14), choice(data_format, "CONV2D_LSTM_CHANNELS_", "LAST FIRST") == "LAST"
    if last:
        given[:2] = [each and channels_first(each, 4) for each in given[:2]]
    x = op.Transpose(x, perm=[1, 0, 4, 2, 3] if last else [1, 0, 2, 3, 4])
    y, *state = _convolutional_lstm(x, given, functions, sliding)
    h, c = (channels_last(each, 4) if last else each for each in state)
    return [op.Transpose(y, perm=[1, 0, 3, 4, 2] if last else [1, 0, 2, 3, 4]) if return_sequences else h, h, c]


def _gru(x: Value, given: list[Any], functions: _Functions, reset_after: bool) -> list[Value]:
    """`given` is the state, then threes of weights, recurrent weights and their biases: update, reset, candidate."""
    if not all(given[1:7]):
        raise ValueError("it lacks the weights of a gate")
    units = given[4].size(0)
    weights, back, bias, back_bias = (
        op.Concat(*(_or_zeros(each, x, units) for each in given[at : at + 3]), axis=0) for at in (1, 4, 7, 10)
    )
    hidden = _or_zeros(given[0], x, 1, units)
    return recurrent.gru(x, weights, back, bias, back_bias, hidden, reset_after, **functions.both)


@in_floats
def GRU(
    x: Value,
    *operands: Value | None,
    functions: Functions,
    num_units: int = 0,
    reset_after: bool = False,
    return_sequences: bool = False,
    time_major: bool = False,
) -> list[Value]:
    y, h = _gru(steps_first(x, time_major), _listed(operands, 13), functions, reset_after)
    return [steps_first(y, time_major) if return_sequences else h, h]


@in_floats
def GRUCELL(
    x: Value, *operands: Value | None, functions: Functions, num_units: int = 0, reset_after: bool = False
) -> list[Value]:
    return GRU(op.Unsqueeze(x, [0]), *operands, functions=functions, reset_after=reset_after, time_major=True)


def _resets_after(
    *,
    linear_before_reset: bool = False,
    use_cudnn_implementation: bool = False,
    cudnn_implementation_version: int = 0,
    num_units: int = 0,
) -> bool:
    return linear_before_reset or use_cudnn_implementation


ResetsAfter = Annotated[bool, Group(_resets_after)]


@in_floats
def GRU_OVXLIB(
    x: Value,
    *operands: Value | None,
    functions: Functions,
    after: ResetsAfter,
    time_major: bool = True,
    return_sequences: bool = True,
) -> list[Value]:
    # It lists pairs for the reset and the update gate, and then the candidate's four tensors.
    given = _listed(operands, 13)
    ordered = [given[at] for at in (0, 2, 1, 9, 4, 3, 10, 6, 5, 11, 8, 7, 12)]
    return GRU(
        x, *ordered, functions=functions, reset_after=after, time_major=time_major, return_sequences=return_sequences
    )


@in_floats
def GRUCELL_OVXLIB(x: Value, *operands: Value | None, functions: Functions, after: ResetsAfter) -> list[Value]:
    return GRU_OVXLIB(op.Unsqueeze(x, [0]), *operands, functions=functions, after=after, return_sequences=False)


@in_floats
def GRUCELL_ACTIVATION(
    h: Value, z: Value, r: Value, new: Value, back_z: Value, back_r: Value, back_new: Value, *, functions: Functions
) -> list[Value]:
    activation, gate = functions.both.values()
    y = recurrent.next_gru_state(gate(z + back_z), activation(new + gate(r + back_r) * back_new), h)
    return [y, y]


def _rnn(x: Value, given: list[Any], more: Value | None, activation: Enum, reverse: bool = False) -> list[Value]:
    weights, back, bias, back_bias, hidden = given[:5]
    gate = Gate(joined(weights, more), back, bias, recurrent_bias=back_bias)
    return recurrent.rnn(x, gate, _or_zeros(hidden, x, 1, back.size(0)), _activation(activation), reverse)


@in_floats
def UNIDIRECTIONAL_SEQUENCE_RNN(
    x: Value, *operands: Value | None, time_major: bool = False, activation: Enum = 0
) -> list[Value]:
    given = _listed(operands, 7)
    y, h = _rnn(steps_first(joined(x, given[5]), time_major), given, given[6], activation)
    return [h, steps_first(y, time_major)]


@in_floats
def RNNCELL_OVXLIB(x: Value, *operands: Value | None, activation: Enum = 0) -> list[Value]:
    given = _listed(operands, 7)
    _, h = _rnn(op.Unsqueeze(joined(x, given[5]), [0]), given, given[6], activation)
    return [h, h]


@in_floats
def RNN(
    x: Value, weights: Value, back: Value, bias: Value | None = None, h: Value | None = None, *, activation: Enum = 0
) -> list[Value]:
    return RNNCELL_OVXLIB(x, weights, back, bias, None, h, activation=activation)


@in_floats
def BIDIRECTIONAL_SEQUENCE_RNN(
    x: Value, *operands: Value | None, time_major: bool = False, merge_outputs: bool = False, activation: Enum = 0
) -> list[Value]:
    given = _listed(operands, 13)
    x = steps_first(joined(x, given[10] if given[11] else None), time_major)
    forward, backward = _rnn(x, given, given[11], activation), _rnn(x, given[5:], given[12], activation, reverse=True)
    return [forward[1], backward[1], *_both_ways(forward[0], backward[0], merge_outputs, time_major)]


@in_floats
def SVDF(
    x: Value,
    state: Value,
    features: Value,
    times: Value,
    bias: Value | None = None,
    *,
    rank: int,
    num_units: int = 0,
    spectrogram_length: int = 0,
) -> list[Value]:
    """As in NNAPI, each filter's memory is stored one step ahead, with a zero where the next value will go."""

    def moved(memory: Value, steps: int) -> Value:
        filters = op.Reshape(memory, [-1, times.size(1)])
        return sizes.reshape(pad(filters, [0, steps], [0, -steps]), sizes.extents(memory))

    y, memory = recurrent.svdf(x, features, times, bias, moved(state, 1), rank)
    return [y, moved(memory, -1)]
