"""libnd4j's ops that make tensors."""

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.nd4j.arguments import Args, coded_dtype, first_element, nd4j
from opweave.families import generators, indexing, segments, sizes
from opweave.families.arithmetic import as_real
from opweave.families.sizes import Size
from opweave.graph.ir import Value


def _largest(x: Value, least: int) -> Value:
    return op.ReduceMax(op.Pad(sizes.longs(x), [0, 1], least), keepdims=0)


@nd4j.lowering
def fill(shape: Value, value: Value | None = None, *, args: Args) -> Value:
    if value is None:
        value = args.constant(args.real(0), np.float32) if args.targs else args.constant(args.integer(0), np.int32)
    return generators.fill(shape, sizes.reshape(value, []))


@nd4j.lowering
def fill_as(x: Value, value: Value | None = None, *, args: Args) -> Value:
    value = value or args.constant(args.real(0) if args.targs else args.integer(0))
    return generators.full_like(x, args.number(value, 0, dtype=x.dtype))


@nd4j.lowering
def zeros_as(x: Value, *, args: Args) -> Value:
    return generators.full_like(x, args.constant(0, args.dtype(x.dtype)))


@nd4j.lowering
def ones_as(x: Value, *, args: Args) -> Value:
    return generators.full_like(x, args.constant(1, args.dtype(x.dtype)))


@nd4j.lowering(name="range")
def range_(*given: Value, args: Args) -> Value:
    listed = args.iargs or args.targs
    bounds = list(map(first_element, given)) or list(map(args.constant, listed))
    if not 1 <= len(bounds) <= 3:
        raise TypeError(f"it takes 1 to 3 numbers, and has {len(bounds)}")
    integers = np.int32 if all(abs(number) < 1 << 31 for number in listed) else np.int64
    own = given[0].dtype if given else integers if args.iargs else np.float32
    start, limit, delta = ([args.constant(0)] * (len(bounds) == 1) + bounds + [args.constant(1)])[:3]
    result = args.dtype(own)
    # Fractional bounds keep their fractions until the numbers are made.
    working = result if result.kind == "f" else np.dtype(own)
    working = np.promote_types(working, np.float32 if working.kind == "f" else np.int32)
    return cast(generators.number_range(*(cast(bound, working) for bound in (start, limit, delta))), result)


@nd4j.lowering
def lin_space(
    start: Value | None = None, stop: Value | None = None, count: Value | None = None, *, args: Args
) -> Value:
    dtype = args.dtype(as_real(start).dtype if start else np.float32)
    first, last, number = args.number(start, 0), args.number(stop, 1), args.size(count, 0)
    if args.flag(0) and not stop:
        # Newer files can give a step in place of the end.
        last = first + last * cast(sizes.scalar(first, number - 1), np.float64)
    return cast(generators.linear_space(first, last, number), dtype)


@nd4j.lowering
def onehot(
    indices: Value, depth: Value | None = None, on: Value | None = None, off: Value | None = None, *, args: Args
) -> Value:
    dtype = args.dtype(np.float32)
    values = args.number(on, 0, 1, dtype), args.number(off, 1, 0, dtype)
    return indexing.one_hot(indices, args.size(depth, 1), *values, args.integer(0, -1))


@nd4j.lowering
def sequence_mask(lengths: Value, width: Value | None = None, *, args: Args) -> Value:
    codes = args.iargs[0 if width else 1 :]
    columns = sizes.allowed_count(sizes.larger(_largest(lengths, 0), args.size(width, 0, 0)), op.Size(lengths))
    mask = op.Less(sizes.count_to(lengths, columns), op.Unsqueeze(cast(lengths, np.int64), [-1]))
    return cast(mask, coded_dtype(codes[0]) if codes else args.dtype(bool))


@nd4j.lowering(runs=segments.RUNS)
def bincount(x: Value, *others: Value, args: Args) -> Value:
    if len(others) > 3:
        raise TypeError(f"it takes at most 4 inputs, and has {len(others) + 1}")
    weights = others[0] if len(others) % 2 else None
    least, most = others[-2:] if len(others) > 1 else (None, None)
    length: Size = sizes.larger(_largest(x, -1) + 1, args.size(least, 0, 0))
    if most or len(args.iargs) > 1:
        length = sizes.smaller(length, args.size(most, 1))
    return segments.bincount(x, length, weights, others[0].dtype if others else np.int32)


@nd4j.lowering(runs=segments.RUNS)
def confusion_matrix(labels: Value, predictions: Value, weights: Value | None = None, *, args: Args) -> Value:
    classes = args.integer(0) if args.iargs else op.Max(_largest(labels, -1), _largest(predictions, -1)) + 1
    cells = op.Concat(*(op.Unsqueeze(sizes.longs(x), [1]) for x in (labels, predictions)), axis=1)
    dtype = args.dtype(np.int64)
    counts = cast(weights, dtype) if weights else generators.full_like(labels, args.constant(1, dtype))
    return segments.scatter_into_zeros(cells, counts, sizes.vector(labels, [classes, classes]))
