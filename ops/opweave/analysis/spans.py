"""Bounds on the numbers in a tensor, which show where a mask makes padded positions vanish.

Bounds cannot be worked out through a model's weights in the time that a load has. So a dense layer or a norm is
*assumed* to give numbers of an ordinary size, unless a request's own floats reach it, which may be of any finite size.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opweave.graph.ir import Node
from opweave.graph.tensors import dtype_of_code
from opweave.graph.types import Array

_ORDINARY, _LARGE, _HUGE, _MOST_FLOAT = 2e3, 1e8, 1e29, 3.5e38
# A layer that is known to take or to multiply by a larger number is not assumed to give ordinary ones.
_MOST_FACTOR = 100


class Span(NamedTuple):
    low: float
    high: float
    assumed: bool = False

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return self.low > -_MOST_FLOAT and self.high < _MOST_FLOAT

    @property
    def point(self) -> bool:
        return self.low == self.high


ANY = Span(-math.inf, math.inf)
"""This alone may hold NaN."""
GIVEN = Span(-_HUGE, _HUGE, assumed=True)
"""What a request holds."""
ORDINARY = Span(-_ORDINARY, _ORDINARY, assumed=True)
ZERO, ONE, UNIT = Span(0, 0), Span(1, 1), Span(0, 1)
NATURAL = Span(0, 2.0**63)


def of_array(array: Array) -> Span:
    if array.dtype.kind not in "biuf" or not array.size:
        return ORDINARY
    return _between([float(array.min()), float(array.max())])


def hull(spans: Sequence[Span]) -> Span:
    if len(spans) == 1:
        return spans[0]
    return Span(min([s.low for s in spans]), max([s.high for s in spans]), any(s.assumed for s in spans))


def _between(numbers: Sequence[float], assumed: bool = False) -> Span:
    return ANY if any(map(math.isnan, numbers)) else Span(min(numbers), max(numbers), assumed)


def _like(*spans: Span) -> Span:
    """The result of a function that keeps finite numbers finite, and ordinary ones ordinary."""
    size = max([span.size for span in spans])
    return ORDINARY if size < _LARGE else GIVEN if size < _MOST_FLOAT else ANY


def _layer(*spans: Span) -> Span:
    """The result of a product of matrices."""
    result = _like(*spans)
    return GIVEN if result == ORDINARY and _has_large_factor(spans) else result


def _norm(x: Span, *weights: Span) -> Span:
    return ANY if not x.finite else GIVEN if _has_large_factor(weights) else ORDINARY


def _has_large_factor(spans: Sequence[Span]) -> bool:
    return any(span.size > _MOST_FACTOR and not span.assumed for span in spans)


def _not_negative(span: Span) -> Span:
    return Span(0, span.high, span.assumed) if span.finite else ANY


def _add(a: Span, b: Span) -> Span:
    if math.isnan(a.low + b.high) or math.isnan(a.high + b.low):
        return ANY
    return Span(a.low + b.low, a.high + b.high, a.assumed or b.assumed)


def _negated(a: Span) -> Span:
    return Span(-a.high, -a.low, a.assumed)


def _multiply(a: Span, b: Span) -> Span:
    if ZERO in (a, b):
        return ZERO if a.finite and b.finite else ANY
    if (a.assumed or b.assumed) and not (a.point or b.point):
        return _not_negative(_like(a, b)) if min(a.low, b.low) >= 0 else _like(a, b)
    if not (a.finite and b.finite) and (a.low <= 0 <= a.high or b.low <= 0 <= b.high):
        return ANY
    return _between([a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high], a.assumed or b.assumed)


def _divide(node: Node, a: Span, b: Span) -> Span:
    if b.low <= 0 <= b.high or not b.finite:
        return ANY
    if not b.point:
        return ZERO if a == ZERO else _like(a)
    exact = _multiply(a, Span(1 / b.low, 1 / b.low))
    dtype = node.results[0].dtype
    # Integers are rounded towards zero.
    return exact if dtype is not None and dtype.kind == "f" else hull([exact, _whole(exact)])


def _whole(a: Span) -> Span:
    return Span(math.trunc(a.low), math.trunc(a.high), a.assumed) if a.finite else ANY


def _power(base: Span, exponent: Span) -> Span:
    if not exponent.point or exponent.low < 0 or (exponent.low % 1 and base.low < 0):
        return ANY
    return _like(base) if exponent.low % 2 == 1 else _not_negative(_like(base))


def _decided(always: bool, never: bool, *spans: Span) -> Span:
    if any(span.assumed or span == ANY for span in spans):
        return UNIT
    return ONE if always else ZERO if never else UNIT


def _less(a: Span, b: Span) -> Span:
    return _decided(a.high < b.low, a.low >= b.high, a, b)


def _at_most(a: Span, b: Span) -> Span:
    return _decided(a.high <= b.low, a.low > b.high, a, b)


def _equal(a: Span, b: Span) -> Span:
    return _decided(a.point and a == b, a.high < b.low or b.high < a.low, a, b)


def _not(a: Span) -> Span:
    return ONE if a == ZERO else ZERO if a == ONE else UNIT


def _extreme(pick: Callable[[list[float]], float], spans: Sequence[Span]) -> Span:
    if ANY in spans:
        return ANY
    return Span(pick([s.low for s in spans]), pick([s.high for s in spans]), any(s.assumed for s in spans))


def _cast(node: Node, a: Span) -> Span:
    dtype = dtype_of_code(node.attributes["to"]) if node.op == "Cast" else node.results[0].dtype
    if dtype is None or dtype.kind not in "biuf":
        return a if a in (ZERO, ONE, UNIT) else ANY
    if dtype.kind == "b":
        return _not(_equal(a, ZERO))
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return _whole(a) if limits.min <= a.low and a.high <= limits.max else Span(limits.min, limits.max)
    if a.assumed or dtype.itemsize > 4:
        return a
    with np.errstate(over="ignore"):
        return _between(np.array([a.low, a.high], np.float64).astype(dtype).tolist())


def _clip(node: Node, x: Span, low: Span | None = None, high: Span | None = None) -> Span:
    is_given = x == GIVEN
    for name, given, pick in ("min", low, max), ("max", high, min):
        bound = Span(limit, limit) if (limit := node.attributes.get(name)) is not None else given
        x = _extreme(pick, [x, bound]) if bound else x
    # A request can reach both bounds.
    return x._replace(assumed=False) if is_given and x.size < _LARGE else x


def _bounded(span: Span) -> Callable[..., Span]:
    return lambda x, *_: span if x.finite else ANY


def _always(span: Span) -> Callable[..., Span]:
    return lambda *_: span


def _same(x: Span, *_: Span) -> Span:
    return x


def _magnitude(x: Span, *_: Span) -> Span:
    return _not_negative(_like(x))


def _mean(x: Span, *_: Span) -> Span:
    return x if x.finite else ANY


def _sum(x: Span, *_: Span) -> Span:
    return _magnitude(x) if x.low >= 0 else _like(x)


def _where(condition: Span, a: Span, b: Span) -> Span:
    return a if condition == ONE else b if condition == ZERO else hull([a, b])


def _softmax(x: Span) -> Span:
    return UNIT if x.finite else ANY


def _root(x: Span) -> Span:
    return Span(math.sqrt(x.low), math.sqrt(x.high), x.assumed) if x.low >= 0 else ANY


def _reciprocal(x: Span) -> Span:
    return _not_negative(ORDINARY) if x.low > 0 else ANY


def _and(a: Span, b: Span) -> Span:
    return ZERO if ZERO in (a, b) else ONE if a == b == ONE else UNIT


_FUNCTIONS: dict[str, Callable[..., Span]] = {
    "QuantizeLinear": _always(ORDINARY),
    "DequantizeLinear": _like,
    "ReduceMean": _mean,
    **dict.fromkeys(("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _same),
    **dict.fromkeys(("Transpose", "Expand", "Tile", "Slice", "Split"), _same),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ReduceMax", "ReduceMin"), _same),
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "LeakyRelu", "PRelu", "Elu", "Selu", "Mish"), _like),
    **dict.fromkeys(("HardSwish", "Swish", "Softplus", "Floor", "Ceil", "Round", "BatchNormalization"), _like),
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "Einsum", "MatMulNBits"), _layer),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _norm),
    **dict.fromkeys(("Tanh", "Erf", "Sin", "Cos", "Sign", "Softsign"), _bounded(Span(-1, 1))),
    **dict.fromkeys(("Sigmoid", "HardSigmoid"), _bounded(UNIT)),
    **dict.fromkeys(("IsNaN", "IsInf", "Xor"), _always(UNIT)),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin"), _always(NATURAL)),
    **dict.fromkeys(("ReduceSum", "CumSum"), _sum),
    **dict.fromkeys(("Abs", "ReduceL1", "ReduceL2", "ReduceSumSquare"), _magnitude),
    "Softmax": _softmax,
    "Where": _where,
    "Add": _add,
    "Neg": _negated,
    "Pow": _power,
    "Sqrt": _root,
    "Reciprocal": _reciprocal,
    "And": _and,
    "Not": _not,
    "Equal": _equal,
    "Less": _less,
    "LessOrEqual": _at_most,
}


def result_span(node: Node, spans: Sequence[Span | None]) -> Span:
    """The span of a node's first result, from those of its inputs. An absent input has None."""
    given = [span for span in spans if span]
    match "" if node.kernel else node.op:
        case "Mul":
            product = _multiply(*given)
            return _not_negative(product) if node.inputs[0] is node.inputs[1] and product.low < 0 else product
        case "Div":
            return _divide(node, *given)
        case "Sub":
            return _add(given[0], _negated(given[1]))
        case "Or":
            return _not(_and(*map(_not, given)))
        case "Greater" | "GreaterOrEqual":
            return (_less if node.op == "Greater" else _at_most)(given[1], given[0])
        case "Max" | "Min":
            return _extreme(max if node.op == "Max" else min, given)
        case "Relu":
            return _extreme(max, [given[0], ZERO])
        case "Concat":
            return hull(given)
        case "Trilu":
            return hull([given[0], ZERO])
        case "Cast" | "CastLike":
            return _cast(node, given[0])
        case "Clip":
            return _clip(node, given[0], *spans[1:])
        case "ConstantOfShape":
            return of_array(np.asarray(node.attributes.get("value", 0.0)))
        case "Range":
            return Span(given[0].low, NATURAL.high) if given[2].low > 0 and not given[0].assumed else GIVEN
        case op if op in _FUNCTIONS and node.attributes.get("epsilon", 1) > 0:
            return _FUNCTIONS[op](*given)
    return ANY
