"""The rewrites that every lowered graph gets, in order."""

from dataclasses import dataclass

from opweave.graph.ir import Graph
from opweave.rewrites.general.affine import fold_affine, shifts_as_convolutions
from opweave.rewrites.general.layout import sink_transposes
from opweave.rewrites.general.logarithms import exact_log_sigmoids
from opweave.rewrites.general.matmul_workaround import vectors_as_columns
from opweave.rewrites.prune import prune
from opweave.rewrites.quantized.first_layer import widen_pixels
from opweave.rewrites.quantized.integers import fold_float_weights, keep_integers, make_weights_unsigned
from opweave.rewrites.x86.blocked import fuse_clipped_sums, stay_blocked
from opweave.rewrites.x86.channels import widen_channels
from opweave.rewrites.x86.convolutions import as_convolutions, fold_pads
from opweave.runtime.cpus import float_block
from opweave.runtime.saturation import signed_weights_saturate


@dataclass(frozen=True)
class Target:
    """What the graph will run on. The default is any CPU, in a session with no settings."""

    unsigned_weights: bool = True
    channel_block: int = 0
    """How many channels onnxruntime's blocked layout holds together, or 0 not to tune for it."""
    free_batch: bool = False
    """Whether it will be given several rows where the file says one."""

    @classmethod
    def this_cpu(cls) -> "Target":
        return cls(signed_weights_saturate(), float_block())


def optimize(graph: Graph, target: Target) -> None:
    prune(graph)
    fold_float_weights(graph)
    sink_transposes(graph)
    exact_log_sigmoids(graph)
    keep_integers(graph)
    fold_pads(graph)
    fold_affine(graph)
    vectors_as_columns(graph)
    if target.channel_block:
        stay_blocked(graph, target.channel_block)
        as_convolutions(graph, "PRelu")
        shifts_as_convolutions(graph)
        widen_channels(graph, target.channel_block)
        widen_pixels(graph)
        fuse_clipped_sums(graph)
        as_convolutions(graph, "Clip")
    if target.unsigned_weights:
        make_weights_unsigned(graph)
