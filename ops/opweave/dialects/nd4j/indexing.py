"""libnd4j's scatters, segments, partitions, sets and selections."""

from typing import get_args

import numpy as np

from opweave.builder.op import cast, multi_op, op
from opweave.dialects.nd4j.arguments import Args, nd4j, on_numpy, unary
from opweave.families import indexing, segments, shapes, sizes
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.kernels.indexing.rows import Combiner
from opweave.kernels.indexing.segments import Reduction, partition_gradient, segment_gradient

in_c = nd4j.lowering(runs=segments.RUNS)
_SCATTERS: dict[str, Combiner] = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "upd": "assign",
    "max": "maximum",
    "min": "minimum",
    "nd_update": "assign",
    "nd_add": "add",
    "nd_sub": "subtract",
}


def _register_scatter(suffix: str, combiner: Combiner) -> None:
    @nd4j.lowering(name=f"scatter_{suffix}", runs=segments.RUNS)
    def lowering(x: Value, indices: Value, updates: Value, *, args: Args) -> Value:
        return (segments.scatter_nd if suffix.startswith("nd") else segments.scatter)(x, indices, updates, combiner)


def _register_segments(reduction: Reduction) -> None:
    def sorted_ids(x: Value, ids: Value, *, args: Args) -> Value:
        return segments.reduce(x, ids, None, reduction)

    def any_ids(x: Value, ids: Value, count: Value | None = None, *, args: Args) -> Value:
        return segments.reduce(x, ids, args.size(count, 0), reduction)

    def gradients(x: Value, ids: Value, gradient: Value, count: Value | None) -> list[Value]:
        result = typed(gradient.dtype, x.shape)
        return [*call(segment_gradient, [x, ids, gradient, count], result, mixes_rows=True, reduction=reduction), ids]

    def sorted_ids_bp(x: Value, ids: Value, gradient: Value, *, args: Args) -> list[Value]:
        return gradients(x, ids, gradient, None)

    def any_ids_bp(x: Value, ids: Value, gradient: Value, count: Value | None = None, *, args: Args) -> list[Value]:
        return gradients(x, ids, gradient, sizes.scalar(x, args.size(count, 0)))

    nd4j.lowering(name=f"unsorted_segment_{reduction}", runs=segments.RUNS)(any_ids)
    nd4j.lowering(name=f"unsorted_segment_{reduction}_bp", runs="numpy")(any_ids_bp)
    if reduction != "sqrt_n":
        nd4j.lowering(name=f"segment_{reduction}", runs=segments.RUNS)(sorted_ids)
        nd4j.lowering(name=f"segment_{reduction}_bp", runs="numpy")(sorted_ids_bp)


for _suffix, _combiner in _SCATTERS.items():
    _register_scatter(_suffix, _combiner)
for _reduction in get_args(Reduction):
    _register_segments(_reduction)
nd4j.lowering(name="unique", runs=segments.RUNS)(unary(lambda x: segments.unique(x, counted=False)))
nd4j.lowering(name="unique_with_counts", runs=segments.RUNS)(unary(lambda x: segments.unique(x, counted=True)))


@in_c
def scatter_nd(indices: Value, updates: Value, shape: Value, *, args: Args) -> Value:
    return segments.scatter_into_zeros(indices, updates, shape)


@in_c
def dynamic_partition(x: Value, ids: Value, *, args: Args) -> list[Value]:
    if not 0 < args.integer(0) == len(args.site.results):
        raise ValueError(f"it makes {args.integer(0)} parts, and has {len(args.site.results)} outputs")
    return segments.partition(x, ids, args.integer(0))


@on_numpy
def dynamic_partition_bp(x: Value, ids: Value, *gradients: Value, args: Args) -> list[Value]:
    if not 0 < len(gradients) == args.integer(0):
        raise TypeError(f"it has {len(gradients)} gradients for {args.integer(0)} parts")
    return [*call(partition_gradient, [x, ids, *gradients], typed(gradients[0].dtype, x.shape), mixes_rows=True), ids]


@in_c
def dynamic_stitch(*inputs: Value, args: Args) -> Value:
    return segments.stitch(inputs)


@on_numpy
def listdiff(x: Value, unwanted: Value, *, args: Args) -> list[Value]:
    return segments.difference(x, unwanted)


@nd4j.lowering
def embedding_lookup(first: Value, second: Value, *others: Value, args: Args) -> Value:
    if not others:
        return indexing.gather(first, cast(second, np.int64), 0)
    return indexing.gather(shapes.stack([first, second, *others[:-1]], 0), sizes.longs(others[-1]), 0)


@nd4j.lowering
def gather(x: Value, indices: Value | None = None, axis: Value | None = None, *, args: Args) -> Value:
    indices = indices or args.constant(args.iargs[1:], np.int64)
    return indexing.gather(x, cast(indices, np.int64), sizes.fixed(args.size(axis, 0, 0), "axis"))


@nd4j.lowering
def top_k(x: Value, k: Value | None = None, *, args: Args) -> list[Value]:
    count = args.size(k, 0, 1)
    values, places = indexing.top_k(x, count)
    if args.flag(0, True):
        return [values, places]
    places, order = multi_op(2).TopK(places, sizes.vector(x, [count]), largest=0)
    return [op.GatherElements(values, order, axis=-1), places]


@on_numpy
def in_top_k(scores: Value, targets: Value, k: Value | None = None, *, args: Args) -> Value:
    targets = sizes.longs(targets)
    outside = op.Or(op.Less(targets, 0), op.GreaterOrEqual(targets, sizes.extent(scores, 1)))
    return indexing.in_top_k(scores, sizes.require(targets, outside, "a target is not a class"), args.size(k, 0))


@on_numpy
def nth_element(x: Value, n: Value, *, args: Args) -> Value:
    return indexing.nth_element(x, args.size(n, 0), from_largest=bool(args.integer(0, 0)))
