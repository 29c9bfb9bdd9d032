"""The ops that Circle adds to TFLite's."""

from opweave.builder.op import multi_op, op
from opweave.builder.quantization import folded
from opweave.dialects.tflite.options import Fused, tflite
from opweave.families import normalization, recurrent, shapes, sizes
from opweave.graph.ir import Value


@tflite.lowering
def INSTANCE_NORM(x: Value, gamma: Value, beta: Value, *, epsilon: float, activate: Fused) -> Value:
    if x.rank == 3:
        # ONE fuses these from channels-first graphs, as [batch, channels, length].
        gamma, beta = (op.Reshape(value, [-1, 1]) for value in (gamma, beta))
    axes = [2] if x.rank == 3 else list(range(1, x.rank - 1))
    return activate(normalization.standardize(x, axes, epsilon) * gamma + beta)


@tflite.lowering
def RMS_NORM(x: Value, gamma: Value, *, epsilon: float) -> Value:
    return normalization.rms_normalize(x, [-1], epsilon) * gamma


@tflite.lowering
def ROPE(x: Value, sin: Value, cos: Value, *, mode: str) -> Value:
    """GPT-NeoX pairs each element with the one half an axis away, and GPT-J with its neighbour."""
    *outer, width = sizes.extents(x)
    half, axis = sizes.quotient(width, 2), -2 if mode == "GPT_NEOX" else -1
    first, second = multi_op(2).Split(
        sizes.reshape(x, [*outer, 2, half] if axis == -2 else [*outer, half, 2]), [1, 1], axis=axis
    )
    turned = sizes.reshape(op.Concat(-second, first, axis=axis), [*outer, width])
    # ONE's runtimes read only the first row of each table.
    sin, cos = (shapes.slice_by_sizes(op.Reshape(table, [-1]), [0], [width]) for table in (sin, cos))
    return x * cos + turned * sin


@tflite.lowering
def GRU(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    back: Value | None = None,
    back_bias: Value | None = None,
    hidden: Value | None = None,
    *,
    activate: Fused,
    return_sequences: bool,
    time_major: bool,
) -> Value:
    """The first weights multiply the input, although ONE names them `hidden_hidden`."""
    if back is None or hidden is None:
        raise ValueError("it lacks its recurrent weights or its state")
    # ONE's runtimes take the steps from the first axis whatever `time_major` says, and their files leave it unset.
    # So the batch is first only where the state's rows rule the other reading out.
    batch_first = (
        not time_major
        and hidden.shape is not None
        and x.shape is not None
        and x.shape[0] == hidden.shape[0] != x.shape[1]
    )
    steps = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
    y, last = recurrent.gru(steps, folded(weights), folded(back), bias, back_bias, hidden, reset_after=True)
    y = y if return_sequences else op.Unsqueeze(last, [0])
    return activate(op.Transpose(y, perm=[1, 0, 2]) if batch_first else y)
