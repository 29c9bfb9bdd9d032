"""Groups a graph's nodes into as few onnxruntime sessions as its kernel nodes allow."""

from collections import defaultdict
from dataclasses import replace

from opweave.errors import ModelError
from opweave.graph.ir import Graph, Node, Value
from opweave.kernels.control import CONTROL_KERNELS, SEQUENCE_KERNELS


def partition(graph: Graph) -> list[Node | list[Node]]:
    """The steps in order: a kernel node, or the nodes of one session.

    Stages alternate: even ones hold kernels and odd ones are sessions. A node's earliest stage is forced by the
    longest alternating path to it, so no grouping has fewer sessions.
    """
    nodes = list(map(_as_kernel_if_needed, graph.nodes))
    reads = {node: node.reads() for node in nodes}
    stage: dict[Node, int] = {}
    made_in: dict[Value, int] = {}
    for node in nodes:
        earliest = max((made_in.get(value, 0) for value in reads[node]), default=0)
        stage[node] = earliest + (earliest % 2 == bool(node.kernel))
        made_in.update(dict.fromkeys(node.results, stage[node]))

    # Each ONNX node then moves down to its first reader, so that onnxruntime sees whole patterns to fuse.
    first_read: dict[Value, int] = {}
    for node in reversed(nodes):
        readers = [first_read[value] for value in node.results if value in first_read]
        if readers and not node.kernel:
            stage[node] = min(readers) - (min(readers) % 2 == 0)
        for value in reads[node]:
            first_read[value] = min(first_read.get(value, stage[node]), stage[node])

    stages = defaultdict(list)
    for node in nodes:
        stages[stage[node]].append(node)
    steps: list[Node | list[Node]] = []
    for number, members in sorted(stages.items()):
        steps += [members] if number % 2 else members
    return steps


def _as_kernel_if_needed(node: Node) -> Node:
    inner = next((inner for inner in node.walk() if inner.kernel), None)
    if inner is None or node.kernel:
        return node
    if node.qualified_op not in CONTROL_KERNELS:
        raise ModelError(f"{node.label}: only If, Loop and Scan can have a kernel such as {inner.label} in their body")
    for inner in node.walk():
        container = inner.inputs[0].container if inner.inputs and inner.inputs[0] else None
        if container and container.kind == "sequence" and not inner.kernel:
            inner.kernel = SEQUENCE_KERNELS.get(inner.qualified_op)
    return replace(node, kernel=CONTROL_KERNELS[node.qualified_op])
