"""libnd4j's reductions and their gradients. The axes are an input, else `iargs`; none means all."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.nd4j.arguments import Args, Arguments, nd4j
from opweave.families import arithmetic, generators, shapes, sizes
from opweave.families.arithmetic import as_real
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.graph.types import Array

_ALL_AXES = np.iinfo(np.int32).max


@dataclass(frozen=True)
class _Over:
    """Reduces over some axes."""

    axes: Value
    keep: bool
    unbiased: bool = False

    def __call__(self, reduction: Callable[..., Value], x: Value) -> Value:
        return arithmetic.reduce(reduction, x, self.axes, self.keep)

    @property
    def kept(self) -> "_Over":
        return replace(self, keep=True)

    def sum(self, x: Value) -> Value:
        return self(arithmetic.exact_sum, x)

    def extreme(self, reduction: Callable[..., Value], x: Value) -> Value:
        return arithmetic.extreme(reduction, x, self.axes, self.keep)

    def mean(self, x: Value) -> Value:
        return arithmetic.mean_or_nan(x, self.axes, self.keep)

    def count(self, x: Value) -> Value:
        """How many elements go into each result."""
        shape = op.Shape(x)
        lengths = op.Gather(shape, self.axes)
        if self.axes.const is None:
            # An axis that is listed twice counts once.
            lengths = op.ScatterElements(shape * 0 + 1, self.axes, lengths)
        return cast(op.ReduceProd(lengths, keepdims=0), x.dtype)

    def degrees(self, x: Value) -> Value:
        return op.Max(self.count(x) - 1, 1) if self.unbiased else self.count(x)

    def centred(self, x: Value) -> Value:
        return x - self.kept.mean(x)

    def variance(self, x: Value) -> Value:
        return self.sum(_square(self.centred(x))) / self.degrees(x)

    def spread(self, gradient: Value, x: Value) -> Value:
        """The gradient of a result, at each element that went into it."""
        if gradient.shape is not None and all(size == 1 for size in gradient.shape):
            return generators.full_like(x, sizes.reshape(gradient, []))
        kept = op.ScatterElements(op.Shape(x), self.axes, self.axes * 0 + 1)
        return generators.full_like(x, op.Reshape(gradient, kept, allowzero=1))


def _over(x: Value, given: Value | None, args: Arguments) -> _Over:
    axes = sizes.longs(given) if given else args.constant(args.iargs, np.int64)
    if axes.shape == (0,) or (axes.const is not None and axes.const.tolist() == [_ALL_AXES]):
        axes = sizes.count_to(x, cast(shapes.rank_of(x), np.int64))
    if axes.const is not None and x.shape is not None:
        axes = args.constant(sorted(set(map(x.axis, axes.const.tolist() if x.rank else []))), np.int64)
    return _Over(axes, args.flag(0, bool(args.real(0, 0))), args.flag(1, bool(args.real(1, 0))))


def _square(x: Value) -> Value:
    return x * x


def _product_of_others(x: Value, over: _Over) -> Value:
    zeros = cast(op.Equal(x, 0), x.dtype)
    return op.Where(op.Greater(over.sum(zeros), zeros), 0, over(op.ReduceProd, x + zeros) / (x + zeros))


def _by_groups(x: Array, axes: Array) -> tuple[Array, list[int]]:
    """The tensor with these axes last, and the order of all its axes."""
    reduced = sorted(set(np.lib.array_utils.normalize_axis_tuple(axes.tolist(), x.ndim, allow_duplicate=True)))
    order = [axis for axis in range(x.ndim) if axis not in reduced] + reduced
    moved, free = x.transpose(order), x.ndim - len(reduced)
    return moved.reshape(*moved.shape[:free], math.prod(moved.shape[free:])), order


def _flat_index(x: Array, axes: Array, *, largest: bool, keep: bool) -> Any:
    groups, order = _by_groups(x, axes)
    found = groups.argmax(-1) if largest else groups.argmin(-1)
    return np.expand_dims(found, order[groups.ndim - 1 :]) if keep else found


def _first_true(hits: Array, axes: Array) -> Array:
    groups, order = _by_groups(hits, axes)
    first: Array = groups & (groups.cumsum(-1) == 1)
    return first.reshape(hits.transpose(order).shape).transpose(np.argsort(order)).copy()


def _winner(reduction: Callable[..., Value], x: Value, over: _Over) -> Value:
    """1 at the first element that equals the result."""
    hits = op.Equal(x, over(reduction, x))
    return cast(call(_first_true, [hits, over.axes], typed(bool, x.shape))[0], x.dtype)


_Formula = Callable[[Value, _Over], Value]
_REDUCTIONS: dict[str, _Formula] = {
    "reduce_sum": lambda x, over: over.sum(x),
    "reduce_prod": lambda x, over: over(arithmetic.exact_product, x),
    "reduce_min": lambda x, over: over.extreme(op.ReduceMin, x),
    "reduce_max": lambda x, over: over.extreme(op.ReduceMax, x),
    "reduce_norm1": lambda x, over: over.sum(op.Abs(as_real(x))),
    "reduce_norm2": lambda x, over: op.Sqrt(over.sum(_square(as_real(x)))),
    "reduce_sqnorm": lambda x, over: over.sum(_square(as_real(x))),
    "reduce_norm_max": lambda x, over: over.extreme(op.ReduceMax, op.Abs(as_real(x))),
    "reduce_mean": lambda x, over: over.mean(as_real(x)),
    "reduce_variance": lambda x, over: over.variance(as_real(x)),
    "reduce_stdev": lambda x, over: op.Sqrt(over.variance(as_real(x))),
    "reduce_logsumexp": lambda x, over: over(op.ReduceLogSumExp, as_real(x)),
    "all": lambda x, over: over(op.ReduceMin, cast(x, bool)),
    "any": lambda x, over: over(op.ReduceMax, cast(x, bool)),
}
_DERIVATIVES: dict[str, _Formula] = {
    "reduce_sum_bp": lambda x, over: x.builder.constant(np.ones((), x.dtype)),
    "reduce_prod_bp": _product_of_others,
    "reduce_min_bp": lambda x, over: _winner(op.ReduceMin, x, over),
    "reduce_max_bp": lambda x, over: _winner(op.ReduceMax, x, over),
    "reduce_norm1_bp": lambda x, over: op.Sign(x),
    "reduce_norm2_bp": lambda x, over: x / op.Sqrt(over.sum(x * x)),
    "reduce_sqnorm_bp": lambda x, over: x * 2,
    "reduce_norm_max_bp": lambda x, over: _winner(op.ReduceMax, op.Abs(x), over) * op.Sign(x),
    "reduce_mean_bp": lambda x, over: 1 / over.count(x),
    "reduce_variance_bp": lambda x, over: over.centred(x) * 2 / over.degrees(x),
    "reduce_stdev_bp": lambda x, over: over.centred(x) / (over.degrees(x) * op.Sqrt(over.variance(x))),
}


def _widened(x: Value) -> Value:
    """Counts and sums of squares soon pass what float16 holds."""
    return cast(x, np.float32) if x.dtype == np.float16 else x


def _evaluated(formula: _Formula, x: Value, over: _Over) -> Value:
    y = formula(_widened(x), over)
    return cast(y, x.dtype) if x.dtype == np.float16 and y.dtype == np.float32 else y


def _reduction(formula: _Formula) -> Callable[..., Value]:
    def lowering(x: Value, axes: Value | None = None, *, args: Args) -> Value:
        return _evaluated(formula, x, _over(x, axes, args))

    return lowering


def _gradient(derivative: _Formula) -> Callable[..., Value]:
    def lowering(x: Value, gradient: Value, axes: Value | None = None, *, args: Args) -> Value:
        over, x = _over(x, axes, args).kept, cast(x, gradient.dtype)
        return over.spread(gradient, x) * _evaluated(derivative, x, over)

    return lowering


def _finding(largest: bool, absolute: bool) -> Callable[..., Value]:
    def lowering(x: Value, axes: Value | None = None, *, args: Args) -> Value:
        over, x = _over(x, axes, args), op.Abs(x) if absolute else x
        if over.axes.const is not None and over.axes.shape == (1,):
            found = (op.ArgMax if largest else op.ArgMin)(x, axis=over.axes.const.item(), keepdims=over.keep)
        else:
            result = typed(np.int64, over(op.ReduceMax, x).shape)
            (found,) = call(_flat_index, [x, over.axes], result, largest=largest, keep=over.keep)
        return cast(found, args.dtype(np.int64))

    return lowering


nd4j.lowerings({name: _reduction(formula) for name, formula in _REDUCTIONS.items()})
nd4j.lowerings({name: _gradient(derivative) for name, derivative in _DERIVATIVES.items()})
nd4j.lowerings({f"arg{a}{end}": _finding(end == "max", bool(a)) for a in ("", "a") for end in ("max", "min")})


@nd4j.lowering
def reduce_dot_bp(x: Value, y: Value, gradient: Value, axes: Value | None = None, *, args: Args) -> list[Value]:
    spread = _over(x, axes, args).spread(gradient, x)
    return [spread * cast(y, spread.dtype), spread * cast(x, spread.dtype)]


@nd4j.lowering
def norm(x: Value, axes: Value | None = None, *, args: Args) -> Value:
    names = {0.0: "reduce_norm2", 1: "reduce_norm2", 2: "reduce_norm1", 3: "reduce_norm2", 4: "reduce_norm_max"}
    if args.real(0) not in names:
        raise ValueError(f"its mode is {args.real(0):g}, not one of 0 to 4")
    return _evaluated(_REDUCTIONS[names[args.real(0)]], x, replace(_over(x, axes, args), keep=False))


@nd4j.lowering
def moments(x: Value, axes: Value | None = None, *, args: Args) -> list[Value]:
    over = replace(_over(x, None if args.iargs else axes, args), unbiased=False)
    return [_evaluated(_REDUCTIONS[name], x, over) for name in ("reduce_mean", "reduce_variance")]


@nd4j.lowering
def sufficient_statistics(x: Value, axes: Value, *, args: Args) -> list[Value]:
    over, x = replace(_over(x, axes, args), keep=False), as_real(x)
    return [over.count(x), over.sum(x), over.sum(x * x), *(args.constant(shift, x.dtype) for shift in args.targs[:1])]


@nd4j.lowering
def normalize_moments(count: Value, total: Value, squares: Value, *, args: Args) -> list[Value]:
    total = as_real(total)
    count = cast(count, total.dtype)
    mean = total / count
    return [mean + args.real(0, 0), cast(squares, total.dtype) / count - mean * mean]


@nd4j.lowering
def zero_fraction(x: Value, *, args: Args) -> Value:
    zeros = cast(op.Not(cast(x, bool)), np.float64)
    return op.ReduceSum(zeros, keepdims=0) / cast(op.Size(x), np.float64)
