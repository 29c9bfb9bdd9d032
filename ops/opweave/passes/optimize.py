"""The rewrites that every lowered graph gets, in order."""

from opweave.graph.ir import Graph
from opweave.passes.integers import fold_float_weights, keep_integers, make_weights_unsigned
from opweave.passes.layout import sink_transposes
from opweave.passes.prune import prune


def optimize(graph: Graph, unsigned_weights: bool) -> None:
    prune(graph)
    fold_float_weights(graph)
    sink_transposes(graph)
    keep_integers(graph)
    if unsigned_weights:
        make_weights_unsigned(graph)
