"""Control flow, tensor arrays, and the edges of a model.

The reader has turned each write to a variable into a new value, and has made each LoD a value beside its tensor. A
tensor array is an ONNX sequence, and its LoD is a second one.
"""

import numpy as np

from opweave.builder import control
from opweave.builder.binding import Site
from opweave.builder.op import cast, op
from opweave.dialects.paddle.creation import scalar
from opweave.dialects.paddle.schema import PACKED, Values, dtype_of, operator, paddle
from opweave.families import sizes
from opweave.families.calls import call
from opweave.families.flow import MOST_ITEMS
from opweave.graph.ir import Value
from opweave.graph.tensors import dtype_code
from opweave.kernels.sequential import lod


@operator("assign", "share_data", "write_back", shares="X")
def assign(X: Value) -> Value:
    return X


@paddle.lowering(quantized="stored")
def feed(x: Value, *offsets: Value, name: str, declared: bool) -> Values:
    """Only an input that has an LoD keeps this op, which gives that LoD."""
    return call(lod.from_companions, [x, *offsets], PACKED, name=name, declared=declared, rows="lod_input")


@paddle.lowering(quantized="stored")
def fetch(x: Value, packed: Value, *, levels: int) -> Values:
    """Likewise for an output, whose companions it gives."""
    return call(lod.to_companions, [x, packed], *[PACKED] * levels, count=levels, rows="lod_output")


@paddle.lowering(name="while", quantized="stored")
def while_(*initial: Value, sub_block: control.Body, site: Site) -> Values:
    """The first variable is the condition."""
    if any(map(_is_undefined, initial)):
        made = control.trace(site.builder, sub_block, initial).outputs
        initial = tuple(
            _empty(new) if _is_undefined(old) and new.dtype else old for old, new in zip(initial, made, strict=True)
        )
    return control.while_loop(site.builder, initial, lambda going, *_: [going], sub_block)


@paddle.lowering(quantized="stored")
def conditional_block(condition: Value, *before: Value | None, sub_block: control.Body, site: Site) -> Values:
    """If the block does not run, a variable that only it sets is an empty tensor."""
    builder, flag = site.builder, cast(scalar(condition), bool)
    kept = [*before, *[None] * (len(site.results) - len(before))]
    if flag.const is not None:
        return sub_block() if flag.const else [value or builder.constant(np.zeros(0, "f")) for value in kept]

    made = control.trace(builder, sub_block).outputs
    return control.branch(flag, sub_block, lambda: [old or _empty(new) for old, new in zip(kept, made, strict=True)])


def _empty(like: Value) -> Value:
    shape = [size if isinstance(size, int) else 0 for size in like.shape or ()]
    return sizes.expand(like.builder.constant(np.zeros((), like.dtype)), list(shape))


def _is_undefined(value: Value) -> bool:
    """`paddle.jit` gives this number to a variable that a loop is the first to set, whatever its type will be."""
    return value.const is not None and value.dtype == np.float64 and value.const.tolist() == [1.77113e27]


@operator(shares="X")
def select_input(X: Values, Mask: Value) -> Values:
    def from_index(index: int) -> Values:
        if index == len(X) - 1:
            return [X[index]]
        return control.branch(op.Equal(scalar(Mask), index), lambda: [X[index]], lambda: from_index(index + 1))

    return from_index(0)


@operator()
def create_array(*, dtype: int, site: Site) -> Values:
    return site.builder.add("SequenceEmpty", [], {"dtype": dtype_code(dtype_of(dtype))})


def _filled_to(array: Value, length: Value, filler: Value) -> Value:
    missing = length - op.SequenceLength(array)
    going = array.builder.constant(np.True_)
    return control.loop(array.builder, missing, going, [array], lambda _, go, xs: [go, op.SequenceInsert(xs, filler)])[
        0
    ]


@paddle.lowering
def empty_lods(array: Value, *, site: Site) -> Value:
    """The LoD of an array whose tensors have none."""
    lods = create_array(dtype=3, site=site)[0]
    return _filled_to(lods, op.SequenceLength(array), site.builder.constant(lod.pack()))


@paddle.lowering(quantized="stored")
def write_to_array(x: Value, index: Value, array: Value | None = None) -> Value:
    """Writing past the end leaves empty tensors between."""
    at = cast(scalar(index), np.int64)
    outside = op.Or(op.Less(at, 0), op.GreaterOrEqual(at, MOST_ITEMS))
    at = sizes.require(at, outside, f"its index is negative, or past the limit of {MOST_ITEMS} items")
    array = array or x.builder.add("SequenceEmpty", [], {"dtype": dtype_code(x.dtype)})[0]
    longer = _filled_to(array, at + 1, x.builder.constant(np.zeros(0, x.dtype)))
    return op.SequenceInsert(op.SequenceErase(longer, at), x, at)


@paddle.lowering(quantized="stored")
def read_from_array(array: Value, index: Value, like: Value | None = None) -> Value:
    """`like` was written to the array, and only tells the rank."""
    at = cast(scalar(index), np.int64)
    item = op.SequenceAt(array, sizes.require(at, op.Less(at, 0), "its index is negative"))
    item.shape = (None,) * like.rank if like and like.shape is not None else None
    return item


@operator()
def lod_array_length(X: Value) -> Value:
    return op.Reshape(op.SequenceLength(X), [1])


@operator()
def tensor_array_to_tensor(X: Value, *, axis: int = 0, use_stack: bool = False) -> Value:
    return op.ConcatFromSequence(X, axis=axis, new_axis=use_stack)
