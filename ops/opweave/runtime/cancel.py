"""Stops a run from another thread."""

import threading

import onnxruntime as ort

from opweave.errors import InputError
from opweave.runtime.outline import Outline, all_nodes

_FOLDED_FROM_SHAPES = ("Shape", "Size")


class _Current(threading.local):
    options: ort.RunOptions | None = None


current = _Current()
"""What this thread's runs hand to onnxruntime, which looks at it before each node."""


class Cancellation:
    """Runs inside its `with` block fail soon after any thread calls `cancel`."""

    def __init__(self) -> None:
        self._options = ort.RunOptions()

    def cancel(self) -> None:
        self._options.terminate = True

    def __enter__(self) -> None:
        current.options = self._options

    def __exit__(self, *_: object) -> None:
        current.options = None


def check() -> None:
    """For a loop of our own."""
    if current.options and current.options.terminate:
        raise InputError("the run was cancelled")


def idle_loop_bodies(model: Outline) -> list[Outline]:
    """The bodies that folding may leave with no node, so that onnxruntime would never look whether to stop."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    bodies = (attribute.g for node in all_nodes(nodes) if node.op_type == "Loop" for attribute in node.attribute)
    # Protobuf gives a name that is not UTF-8 as bytes, and would not take it back.
    return [body for body in bodies if body.input and isinstance(body.input[0].name, str) and _is_idle(body)]


def make_loops_cancellable(model: Outline) -> None:
    """onnxruntime runs a node even if nothing reads its result."""
    for index, body in enumerate(idle_loop_bodies(model)):
        body.node.add(op_type="Neg", input=[body.input[0].name], output=[f"opweave/turn/{index}"])


def _is_idle(body: Outline) -> bool:
    changing = {info.name for info in body.input}
    return all(node.op_type in _FOLDED_FROM_SHAPES or changing.isdisjoint(node.input) for node in body.node)
