"""Follows the elements of the small integer tensors that shapes are made of, and of the ramps that indices are."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.analysis.effects import MOST_ENTRIES, AtLeast, Call, Content, Coordinates, Effect, Lod, Ramp, Tokens
from opweave.analysis.rules.movement import as_slice, cuts, permutation
from opweave.analysis.symbols import (
    Size,
    Sizes,
    difference,
    is_natural,
    least,
    opaque,
    product,
    quotient,
    rows_turned,
    total,
)
from opweave.graph.types import Array

_INT32, _INT64, _BOOL = 6, 7, 9


def content_of(call: Call, effect: Effect) -> Content | None:
    """The content of a standard op's first result."""
    op, shape, first = call.node.op, effect.shapes[0], call.content(0)
    if isinstance(first, Tokens):
        return first if op == "Identity" or (effect.reshapes and shape == call.shape()) else None
    if isinstance(first, Lod):
        # The first entry of a packed LoD is its number of finest sequences.
        is_count = op == "Gather" and np.array_equal(_array(call, 1), 0)
        return first if op == "Identity" else np.array(first.counts[-2], object) if is_count else None
    if isinstance(first, Ramp) or isinstance(call.content(1), Ramp):
        return _ramp(call, effect)
    if op in ("Max", "Min") and not shape and (bounded := _bounded(call)) is not None:
        return bounded
    if op == "Concat" and any(_array(call, index) is not None for index in range(len(call.node.inputs))):
        first = _entries_or_symbols(call, 0)
    if not isinstance(first, np.ndarray):
        return first if op == "Identity" else None
    fixed = [size for size in shape if isinstance(size, int)]
    if len(fixed) < len(shape) or not 0 <= math.prod(fixed) <= MOST_ENTRIES:
        return None
    try:
        found = first if effect.reshapes else _entries(call, first, fixed)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        # An operand is not known, or the run would fail.
        return None
    return None if found is None else np.asarray(found, object).reshape(fixed)


def _array(call: Call, index: int) -> Any:
    return content if isinstance(content := call.content(index), np.ndarray) else None


def _bounded(call: Call) -> Content | None:
    """Keras clips the largest value of a batch from both sides to one constant, and uses that as a size."""
    contents = [call.content(index) for index in range(len(call.node.inputs))]
    numbers = [each.item() for each in contents if isinstance(each, np.ndarray) and isinstance(each.item(), int)]
    others = [each for each in contents if not isinstance(each, np.ndarray)]
    if len(numbers) != 1 or len(contents) != 2 or not others:
        return None
    if call.node.op == "Max":
        return AtLeast(numbers[0])
    is_fixed = isinstance(others[0], AtLeast) and others[0].bound >= numbers[0]
    return np.array(numbers[0], object) if is_fixed else None


def _entries_or_symbols(call: Call, index: int) -> Any:
    """Sizes that were worked out in floats are not followed, but may be joined to a number of rows that is."""
    known, shape = _array(call, index), call.shape(index)
    if known is not None or len(shape) != 1 or not isinstance(shape[0], int) or shape[0] > MOST_ENTRIES:
        return known
    return np.array([opaque("entry", call.input(index), n, natural=False) for n in range(shape[0])], object)


def _entries(call: Call, x: Array, shape: list[int]) -> Any:
    operands = [_array(call, index) for index in range(len(call.node.inputs))]
    match op := call.node.op:
        case "Identity":
            return x
        case "Cast":
            return x if _keeps_integers(call, x) else _each(_truth, [x]) if call.get("to") == _BOOL else None
        case "CastLike":
            like = call.input(1)
            return x if like and like.dtype == np.int64 else None
        case "Gather":
            return np.take(x, operands[1].astype(np.int64), call.axis(0)) if operands[1] is not None else None
        case "Slice":
            bounds: dict[int, Any] = cuts(call)
            return x[tuple(as_slice(n, *bounds[a]) if a in bounds else slice(None) for a, n in enumerate(x.shape))]
        case "Transpose":
            return x.transpose(permutation(call))
        case "Expand":
            return np.broadcast_to(x, shape)
        case "ConstantOfShape":
            filler = np.asarray(call.get("value", 0.0))
            return np.full(shape, int(filler.item()), object) if filler.dtype.kind in "biu" else None
        case "Concat":
            return np.concatenate([_entries_or_symbols(call, index) for index in range(len(operands))], call.axis(1))
        case "ReduceProd":
            return product(x.flat) if product(shape) == 1 else None
    if any(operand is None for operand in operands):
        return None
    return _each(_ARITHMETIC[op], operands) if op in _ARITHMETIC and _is_signed(call) else None


def _is_signed(call: Call) -> bool:
    """Narrower types wrap around within the range of real sizes."""
    return all(value.dtype in (None, np.int32, np.int64, bool) for value in call.node.reads())


def _keeps_integers(call: Call, x: Array | None = None) -> bool:
    to = call.get("to")
    numbers = [] if x is None else [size for size in x.flat if isinstance(size, int)]
    return bool(to == _INT64 or (to == _INT32 and all(abs(number) < 1 << 31 for number in numbers)))


def _each(function: Callable[..., Size], operands: list[Array]) -> list[Size]:
    return [function(*entries) for entries in np.broadcast(*operands)]


def _truth(x: Size) -> Size:
    return int(x != 0) if isinstance(x, int) else 1 if least(x) > 0 else opaque("truth", x)


def _on_numbers(name: str, function: Callable[..., Any], natural: bool | None = True) -> Callable[..., Size]:
    """`natural` is None for a function whose result is natural if its operands are."""

    def apply(*sizes: Size) -> Size:
        if all(isinstance(size, int) for size in sizes):
            return int(function(*sizes))
        is_so = all(map(is_natural, sizes)) if natural is None else natural
        return opaque(name, *sizes, natural=is_so)

    return apply


def _comparison(name: str, holds: Callable[[int, int], bool]) -> Callable[[Size, Size], Size]:
    def compare(a: Size, b: Size) -> Size:
        gap = difference(a, b)
        if isinstance(gap, int):
            return int(holds(gap, 0))
        for sign in 1, -1:
            # Where the gap is known to be at least 0 or 1, it is enough that all such gaps give one answer.
            bound = min(least(product([sign, gap])), 1)
            if bound >= 0 and holds(sign * int(bound), 0) == holds(sign * 2, 0):
                return int(holds(sign * 2, 0))
        return opaque(name, a, b)

    return compare


def _divided(a: Size, b: Size) -> Size:
    exact = quotient(a, b)
    return _truncated(a, b) if exact is None else exact


def _chosen(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int) or a == b:
        return a if condition else b
    return opaque("Where", condition, a, b, natural=is_natural(a) and is_natural(b))


def _extreme(pick: Callable[..., int], sizes: Sizes) -> Size:
    for size in sizes:
        gaps = (difference(size, other) if pick is max else difference(other, size) for other in sizes)
        if all(least(gap) >= 0 for gap in gaps):
            return size
    return opaque(pick.__name__, *sizes, natural=(any if pick is max else all)(map(is_natural, sizes)))


def _remainder(a: int, b: int) -> int:
    if min(a, b) < 0:
        raise ValueError("its sign depends on an attribute")
    return a % b


_truncated = _on_numbers("Div", lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1), None)
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": lambda a, b: total([a, b]),
    "Sub": difference,
    "Mul": lambda a, b: product([a, b]),
    "Neg": lambda a: product([-1, a]),
    "Div": _divided,
    "Where": _chosen,
    "Mod": _on_numbers("Mod", _remainder, None),
    "Abs": lambda a: a if is_natural(a) else abs(a) if isinstance(a, int) else opaque("Abs", a),
    "Min": lambda *sizes: _extreme(min, sizes),
    "Max": lambda *sizes: _extreme(max, sizes),
    "Not": _on_numbers("Not", operator.not_),
    "And": _on_numbers("And", operator.and_),
    "Or": _on_numbers("Or", operator.or_),
    "Equal": _comparison("Equal", operator.eq),
    "Less": _comparison("Less", operator.lt),
    "LessOrEqual": _comparison("LessOrEqual", operator.le),
    "Greater": _comparison("Greater", operator.gt),
    "GreaterOrEqual": _comparison("GreaterOrEqual", operator.ge),
}


def _ramp(call: Call, effect: Effect) -> Content | None:
    op, shape, first = call.node.op, effect.shapes[0], call.content(0)
    if op in ("Add", "Mul"):
        a, b = (_stretched(call, index, shape) for index in (0, 1))
        if a is None or b is None:
            return None
        if op == "Add":
            return Ramp(total([a.start, b.start]), tuple(map(total, zip(a.steps, b.steps, strict=True))))
        ramp, factor = (b, a) if set(a.steps) <= {0} else (a, b)
        scaled = [product([size, factor.start]) for size in (ramp.start, *ramp.steps)]
        return Ramp(scaled[0], tuple(scaled[1:])) if set(factor.steps) <= {0} else None
    if not isinstance(first, Ramp):
        return None
    if len(first.steps) == 1 and op in ("Gather", "Slice", "Concat") and len(shape) < 2:
        return _offsets(call, first, shape)
    if op in ("Identity", "Expand") or (op == "Cast" and _keeps_integers(call)):
        return _stretched(call, 0, shape)
    if effect.reshapes:
        moving = [(size, step) for size, step in zip(call.shape(), first.steps, strict=True) if size != 1]
        if [size for size, _ in moving] != [size for size in shape if size != 1]:
            return None
        return Ramp(first.start, tuple(0 if size == 1 else moving.pop(0)[1] for size in shape))
    if op == "Concat" and call.axis(1) == len(shape) - 1 and shape[-1] == len(call.node.inputs):
        parts = call.node.reads()
        if all(call.facts.shape(part) == (*shape[:-1], 1) for part in parts):
            contents = map(call.facts.content, parts)
            ramps = (Ramp(each.start, each.steps[:-1]) if isinstance(each, Ramp) else None for each in contents)
            return Coordinates(tuple(parts), tuple(ramps))
    return None


def _offsets(call: Call, ramp: Ramp, shape: Sizes) -> Content | None:
    """torch exports an embedding bag with the offsets of the rows: a ramp that it lengthens, shortens and reads."""
    (size,), (step,), other = call.shape(), ramp.steps, _array(call, 1)
    if other is None or other.size != 1:
        return None
    reached = total([ramp.start, product([size if call.node.op == "Concat" else other.item(), step])])
    if call.node.op == "Concat":
        return ramp if len(call.node.inputs) == 2 and other.item() == reached else None
    if call.node.op == "Slice":
        ((start, _, stride),) = cuts(call).values()
        return Ramp(reached, (step,)) if isinstance(start, int) and start >= 0 and stride == 1 else None
    rows = rows_turned(other.item())
    return np.array(reached, object) if rows and not shape and least(difference(size, rows)) >= 0 else None


def _stretched(call: Call, index: int, shape: Sizes) -> Ramp | None:
    """An input as a ramp of the shape that it is broadcast to."""
    content, own = call.content(index), call.shape(index)
    if isinstance(content, np.ndarray) and content.size == 1:
        return Ramp(content.item(), (0,) * len(shape))
    added = len(shape) - len(own)
    if not isinstance(content, Ramp) or any(
        size not in (1, wide) for size, wide in zip(own, shape[added:], strict=True)
    ):
        return None
    steps = (0 if size == 1 else step for size, step in zip(own, content.steps, strict=True))
    return Ramp(content.start, (*(0,) * added, *steps))
