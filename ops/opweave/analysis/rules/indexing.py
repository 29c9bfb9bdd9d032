"""Ops that read or write at given indices. An axis that is indexed is mixed, unless the indices only count along it."""

from collections.abc import Sequence

import numpy as np

from opweave.analysis.effects import Call, Coordinates, Effect, Link, Ramp, Use, kept, rule
from opweave.analysis.symbols import Size, Sizes, opaque, product, rows_turned
from opweave.graph import limits
from opweave.graph.ir import Value


@rule("Gather")
def gather(call: Call) -> Effect:
    shape, picks, axis = call.shape(), call.shape(1), call.axis(0)
    result, indices = (*shape[:axis], *picks, *shape[axis + 1 :]), call.content(1)
    if call.node.label.endswith((limits.TOO_LARGE, limits.NEGATIVE_SIZE)) and not picks:
        # Lowering's check of a size gives 0 or fails. A request that fails it alone makes its batch fail too.
        call.account_for(1)
        zero = call.content(0)
        return Effect([()], contents=[zero.reshape(()) if isinstance(zero, np.ndarray) else None])
    if isinstance(indices, Ramp) and _counts_through(indices, picks, shape[axis]):
        call.account_for(1)
        return Effect([result], reshapes=True)
    use = Use.FIRST if isinstance(indices, np.ndarray) and all(index == 0 for index in indices.flat) else Use.MIXED
    if isinstance(indices, np.ndarray) and not picks and rows_turned(indices.item()) == shape[axis]:
        call.account_for(1)
        return Effect([result], [(call.input(0), [*range(axis), Use.OWN, *range(axis, len(result))])])
    after = axis + len(picks)
    links: list[Link] = [*range(axis), use, *range(after, len(result))]
    return Effect([result], [(call.input(0), links), (call.input(1), range(axis, after))])


def _counts_through(indices: Ramp, shape: Sizes, size: Size) -> bool:
    """Whether the indices are 0, 1, 2 and so on, to the end of an axis of this size."""
    in_order = all(n == 1 or indices.steps[axis] == product(shape[axis + 1 :]) for axis, n in enumerate(shape))
    return indices.start == 0 and in_order and product(shape) == size


@rule("GatherElements")
def gather_elements(call: Call) -> Effect:
    rank = len(call.shape())
    links = [(call.input(0), kept(rank, {call.axis(0): Use.MIXED})), (call.input(1), kept(rank))]
    return Effect([call.shape(1)], links)


def _index_width(call: Call) -> int:
    width = call.shape(1)[-1]
    if not isinstance(width, int):
        raise ValueError("the number of coordinates is only known at run time")
    return width


@rule("GatherND")
def gather_nd(call: Call) -> Effect:
    shape, picks, batch = call.shape(), call.shape(1)[:-1], call.get("batch_dims", 0)
    end = batch + _index_width(call)
    result = (*picks, *shape[end:])
    rest = range(len(picks), len(result))
    if isinstance(indices := call.content(1), Coordinates) and not batch:
        axes = [_counted_axis(ramp, picks, size) for ramp, size in zip(indices.ramps, shape, strict=False)]
        if None not in axes and len(set(axes)) == len(axes):
            call.account_for(1)
            counted = [axis for axis in axes if axis is not None]
            repeats = [axis for axis in range(len(picks)) if axis not in counted]
            return Effect([result], [(call.input(0), [*counted, *rest])], repeats=repeats)
    if not batch and (others := _within_first_axis(call)):
        own: list[Link] = [0, *[Use.MIXED] * (end - 1), *rest]
        return Effect([result], [(call.input(0), own), *((part, [*range(len(picks)), Use.MIXED]) for part in others)])
    links: list[Link] = [*range(batch), *[Use.MIXED] * (end - batch), *rest]
    return Effect([result], [(call.input(0), links), (call.input(1), [*range(len(picks)), Use.MIXED])])


def _within_first_axis(call: Call) -> Sequence[Value]:
    """The other coordinates, where the first only counts along the first axis, as in `x[arange(len(x)), places]`."""
    indices = call.content(1)
    if not isinstance(indices, Coordinates) or len(indices.parts) < 2:
        return ()
    if _counted_axis(indices.ramps[0], call.shape(1)[:-1], call.shape()[0]) != 0:
        return ()
    call.account_for(1)
    return indices.parts[1:]


def _counted_axis(ramp: Ramp | None, shape: Sizes, size: Size) -> int | None:
    """The one axis along which a ramp counts from 0 to `size`."""
    if ramp is None:
        return None
    moving = [axis for axis, step in enumerate(ramp.steps) if step != 0]
    counts = ramp.start == 0 and len(moving) == 1 and ramp.steps[moving[0]] == 1 and shape[moving[0]] == size
    return moving[0] if counts else None


@rule("Scatter ScatterElements")
def scatter_elements(call: Call) -> Effect:
    links = kept(len(call.shape()), {call.axis(0): Use.MIXED})
    return Effect([call.shape()], [(value, links) for value in call.node.inputs])


@rule("ScatterND")
def scatter_nd(call: Call) -> Effect:
    shape, picks, width = call.shape(), call.shape(1)[:-1], _index_width(call)
    rest = range(width, len(shape))
    mixed: list[Link] = [Use.MIXED]
    if others := _within_first_axis(call):
        first: list[Link] = [0]
        data, updates = ([*first, *mixed * (n - 1), *rest] for n in (width, len(picks)))
        places = ((part, first + mixed * len(picks)) for part in others)
        return Effect([shape], [(call.input(0), data), *places, (call.input(2), updates)])
    links = [[*mixed * width, *rest], mixed * (len(picks) + 1), [*mixed * len(picks), *rest]]
    return Effect([shape], list(zip(call.node.inputs, links, strict=True)))


@rule("OneHot")
def one_hot(call: Call) -> Effect:
    shape, depth = call.shape(), call.constant(1)
    axis = call.axis(-1, len(shape) + 1)
    size = opaque("depth", call.node) if depth is None else int(depth.item())
    links = [n + (n >= axis) for n in range(len(shape))]
    return Effect([(*shape[:axis], size, *shape[axis:])], [(call.input(0), links)])


@rule("NonZero")
def non_zero(call: Call) -> Effect:
    rank = len(call.shape())
    return Effect([(max(rank, 1), opaque("found", call.node))], [(call.input(0), [Use.MIXED] * rank)])


@rule("Compress")
def compress(call: Call) -> Effect:
    shape, found = call.shape(), opaque("found", call.node)
    if call.get("axis") is None:
        return Effect([(found,)], [(call.input(0), [Use.MIXED] * len(shape))])
    axis = call.axis(0)
    return Effect([(*shape[:axis], found, *shape[axis + 1 :])], [(call.input(0), kept(len(shape), {axis: Use.MIXED}))])


@rule("NonMaxSuppression")
def non_max_suppression(call: Call) -> Effect:
    return Effect([(opaque("found", call.node), 3)], [(value, [Use.MIXED] * 3) for value in call.node.inputs[:2]])


@rule("RoiAlign")
def roi_align(call: Call) -> Effect:
    shape = call.shape(1)[0], call.shape()[1], call.get("output_height", 1), call.get("output_width", 1)
    images: list[Link] = [Use.MIXED, 1, Use.MIXED, Use.MIXED]
    return Effect([shape], [(call.input(0), images), (call.input(1), [0, Use.MIXED]), (call.input(2), [0])])


@rule("GridSample")
def grid_sample(call: Call) -> Effect:
    shape, grid = call.shape(), call.shape(1)
    images: list[Link] = [0, 1, *[Use.MIXED] * (len(shape) - 2)]
    points: list[Link] = [0, *range(2, len(grid)), Use.MIXED]
    return Effect([(*shape[:2], *grid[1:-1])], [(call.input(0), images), (call.input(1), points)])
