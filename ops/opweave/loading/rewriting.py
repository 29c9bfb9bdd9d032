"""The steps between reading a graph and compiling it, which are the same for every format."""

from collections import Counter
from dataclasses import replace

from opweave.analysis.traits import analyse
from opweave.errors import ModelError
from opweave.graph.ir import Graph
from opweave.model import Report
from opweave.rewrites.encoders import LENGTHS
from opweave.rewrites.general.batch_axis import free_batch_axis
from opweave.rewrites.general.embedding_bags import reduce_embedding_bags
from opweave.rewrites.passes import Target, run_passes
from opweave.rewrites.quantized.int8 import count_products


def analyse_and_rewrite(graph: Graph, opset: int, target: Target, lowered: bool) -> Report:
    """Change the graph in place. The report only has what these steps found, and the caller adds the rest."""
    reduce_embedding_bags(graph, opset)
    if target.free_batch:
        free_batch_axis(graph, opset)
    traits, products = analyse(graph, opset), count_products(graph)
    if target.free_batch and (stop := traits.proof.stop) and stop.mixes:
        raise ModelError(stop.reason)
    run_passes(graph, opset, replace(target, packing=target.packing and bool(traits.proof.padding)), lowered)
    lengths = LENGTHS if any(value.name == LENGTHS for value in graph.defaults) else None
    products = max(count_products(graph) - products, 0)
    return Report("", (), (), Counter(), traits=traits, lengths_input=lengths, int8_products=products)
