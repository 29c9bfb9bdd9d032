"""If, Loop and Scan for bodies that hold a kernel, which onnxruntime therefore cannot run whole."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweave.graph.ir import Kernel, Value
from opweave.graph.types import Array


@dataclass(frozen=True)
class Body:
    """The compiled body of a branch or loop, with the types of its results."""

    run: Callable[..., Sequence[Any]]
    results: Sequence[Value]


def branch(condition: Array, *, then_branch: Body, else_branch: Body) -> Sequence[Any]:
    return (then_branch if condition.item() else else_branch).run()


def loop(trips: Array | None, condition: Array | None, *carried: Any, body: Body) -> Sequence[Any]:
    going, steps = np.array(True) if condition is None else condition, []
    for iteration in itertools.count() if trips is None else range(trips.item()):
        if not going.item():
            break
        going, *results = body.run(np.array(iteration, np.int64), going, *carried)
        carried = tuple(results[: len(carried)])
        steps.append(results[len(carried) :])
    return [*carried, *_stack(steps, body.results[1 + len(carried) :])]


def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Sequence[Array]:
    def each(arrays: Sequence[Array], axes: Sequence[int], reverse: Sequence[int]) -> Any:
        return itertools.zip_longest(arrays, axes, reverse, fillvalue=0)

    state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    sequences = [
        np.moveaxis(array, axis, 0)[:: -1 if reverse else 1]
        for array, axis, reverse in each(scanned, scan_input_axes, scan_input_directions)
    ]
    steps = []
    for items in zip(*sequences, strict=True):
        results = body.run(*state, *map(np.asarray, items))
        state = tuple(results[: len(state)])
        steps.append(results[len(state) :])
    outputs = each(_stack(steps, body.results[len(state) :]), scan_output_axes, scan_output_directions)
    return [*state, *(np.moveaxis(array[:: -1 if reverse else 1], 0, axis) for array, axis, reverse in outputs)]


def _stack(steps: Sequence[Sequence[Array]], types: Sequence[Value]) -> list[Array]:
    if steps:
        return [np.stack(column) for column in zip(*steps, strict=True)]
    return [np.empty((0, *(d if isinstance(d, int) else 0 for d in value.shape or ())), value.dtype) for value in types]


CONTROL_KERNELS = {"If": Kernel(branch), "Loop": Kernel(loop), "Scan": Kernel(scan)}


def _place(items: list[Array], position: Array | None, last: int) -> int:
    at = last if position is None else position.item()
    if not -len(items) <= at <= last or last < 0:
        raise ValueError(f"the position {at} is outside a list of {len(items)} items")
    return at + len(items) if at < 0 else at


def item_at(items: list[Array], position: Array) -> list[Array]:
    return [items[_place(items, position, len(items) - 1)]]


def with_item(items: list[Array], item: Array, position: Array | None = None) -> list[list[Array]]:
    at = _place(items, position, len(items))
    return [[*items[:at], item, *items[at:]]]


def without_item(items: list[Array], position: Array | None = None) -> list[list[Array]]:
    at = _place(items, position, len(items) - 1)
    return [items[:at] + items[at + 1 :]]


def item_count(items: list[Array]) -> Array:
    return np.array(len(items), np.int64)


def same_items(items: list[Array]) -> list[list[Array]]:
    return [items]


SEQUENCE_KERNELS = {
    "SequenceAt": Kernel(item_at),
    "SequenceInsert": Kernel(with_item),
    "SequenceErase": Kernel(without_item),
    "SequenceLength": Kernel(item_count),
    "Identity": Kernel(same_items),
}
"""For the body of a loop that runs here. A session would copy every item of the list in each turn."""
