"""libnd4j's dense layers with their gradients, its dropout, and its checks."""

import numpy as np

from opweave.builder.op import cast, op
from opweave.builder.registry import like, tensor
from opweave.dialects.nd4j.arguments import Args, Arguments, nd4j, on_numpy
from opweave.families import arithmetic, sizes
from opweave.families.calls import call, typed
from opweave.families.shapes import swap_last_axes
from opweave.graph.ir import Value
from opweave.graph.types import Array
from opweave.kernels import checks
from opweave.kernels.numeric import random

# With a second seed that is not 0, a seed of 0 is repeatable too.
_SECOND_SEED = 1


@nd4j.lowering
def biasadd(x: Value, bias: Value, *, args: Args) -> Value:
    return arithmetic.add_bias(x, bias, channels_first=args.flag(0))


@nd4j.lowering
def biasadd_bp(x: Value, bias: Value, gradient: Value, *, args: Args) -> list[Value]:
    others = [axis for axis in range(gradient.rank) if axis != gradient.axis(1 if args.flag(0) else -1)]
    total = op.ReduceSum(gradient, others, keepdims=0) if others else gradient
    return [gradient, sizes.reshape(total, sizes.extents(bias))]


def _transposed(x: Value, flag: int) -> Value:
    return swap_last_axes(x) if flag else x


@nd4j.lowering
def xw_plus_b(x: Value, w: Value, b: Value, *, args: Args) -> Value:
    # One flag is about w. Newer files have three: for x, w and the result.
    of_x, of_w, of_result = args.iargs if len(args.iargs) == 3 else (0, args.integer(0, 0), 0)
    return _transposed(op.MatMul(_transposed(x, of_x), _transposed(w, of_w)), of_result) + b


@nd4j.lowering
def xw_plus_b_bp(x: Value, w: Value, b: Value, gradient: Value, *, args: Args) -> list[Value]:
    flag = args.integer(0, 0)
    dx, dw = op.MatMul(gradient, _transposed(w, not flag)), op.MatMul(swap_last_axes(x), gradient)
    return [dx, _transposed(dw, flag), sizes.reshape(op.ReduceSum(gradient, [0]), sizes.extents(b))]


@nd4j.lowering
def weighted_cross_entropy_with_logits(targets: Value, logits: Value, weights: Value, *, args: Args) -> Value:
    targets, weights = cast(targets, logits.dtype), cast(weights, logits.dtype)
    return (1 - targets) * arithmetic.softplus(logits) + weights * targets * arithmetic.softplus(-logits)


def _draw_mask(x: Array, noise_shape: Array | None, *, seed: int, keep: float) -> Array:
    shape = x.shape if noise_shape is None else noise_shape.astype(np.int64).ravel().tolist()
    if np.broadcast_shapes(shape, x.shape) != x.shape:
        raise ValueError(f"its noise shape {shape} does not broadcast to {list(x.shape)}")
    return np.broadcast_to(random.uniform(shape, seed, _SECOND_SEED) < keep, x.shape).copy()


def _masked(x: Value, values: Value, noise_shape: Value | None, args: Arguments) -> Value:
    """The values where dropout keeps an element of `x`, and otherwise 0."""
    keep = args.real(0)
    if not 0 < keep <= 1:
        raise ValueError(f"its probability of keeping an element is {keep:g}, which is outside (0, 1]")
    if keep == 1:
        return values
    (mask,) = call(_draw_mask, [x, noise_shape], typed(bool, x.shape), mixes_rows=True, seed=args.integer(0), keep=keep)
    return op.Where(mask, values, 0)


@on_numpy
def dropout(x: Value, noise_shape: Value | None = None, *, args: Args) -> Value:
    return _masked(x, x / args.real(0), noise_shape, args)


@on_numpy
def dropout_bp(x: Value, gradient: Value, noise_shape: Value | None = None, *, args: Args) -> Value:
    return _masked(x, gradient / args.real(0), noise_shape, args)


@on_numpy
def alpha_dropout_bp(x: Value, gradient: Value, noise_shape: Value | None = None, *, args: Args) -> Value:
    """Alpha dropout is t1 * x + t2 where it keeps an element, and a constant elsewhere."""
    return _masked(x, gradient * args.real(1), noise_shape, args)


@nd4j.kernel(returns=tensor(bool, rank=0), pure=False, rows="assertion")
def Assert(condition: Array, *details: Array, args: Args) -> Array:
    return checks.assert_true(condition, *details)


@nd4j.kernel(returns=like("x", same_shape=True), pure=False, rows="n -> n")
def check_numerics(x: Array, message: Array | None = None, *, args: Args) -> Array:
    return checks.check_finite(x, message)
