"""The list of rewrites: each pass, in order, with its conditions."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from opweave.graph.ir import Graph
from opweave.rewrites import encoders, first_token
from opweave.rewrites.general import affine, exported, float16_weights, layout, workarounds
from opweave.rewrites.general.shapes import record_shapes
from opweave.rewrites.prune import prune
from opweave.rewrites.quantized import first_layer, int8, integers, saturation
from opweave.rewrites.x86 import blocked, channels, convolutions
from opweave.runtime.cpus import float_block
from opweave.runtime.saturation import signed_weights_saturate
from opweave.runtime.session import Settings

_CONVOLUTIONS = ("Conv", "ConvTranspose")


@dataclass(frozen=True)
class Target:
    """What a graph is rewritten for. The default suits an exported file: any CPU, and a session with no settings."""

    unsigned_weights: bool = True
    """Whether products of uint8 and int8 may saturate."""
    channel_block: int = 0
    """How many channels onnxruntime's blocked layout holds together, or 0 not to tune for it."""
    served: bool = False
    """Whether it will run in this process."""
    free_batch: bool = False
    packing: bool = False
    int8: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "Target":
        return cls(
            signed_weights_saturate(),
            float_block() if settings.only_cpu else 0,
            served=True,
            free_batch=settings.free_batch,
            packing=settings.packing and settings.only_cpu,
            int8=settings.precision == "int8",
        )


@dataclass(frozen=True)
class Pass:
    """One rewrite. It changes a graph in place, if all of its conditions hold."""

    function: Callable[..., None]
    takes: Sequence[str] = ()
    """Its arguments after the graph: `opset`, or fields of the Target."""
    needs: str = ""
    """A field of the Target that must be set."""
    ops: Collection[str] = ()
    """If any are given, the graph must have one of these ops."""
    plain: bool = True
    """Whether it also applies to a plain ONNX file, and not only to a graph that was lowered."""
    lowered: bool = True
    least_opset: int = 0
    """A plain file keeps its own opset, and many ops took attributes where they now take inputs."""

    @property
    def name(self) -> str:
        return self.function.__name__


def _for_convolutions(function: Callable[..., None], *takes: str, x86: bool = True) -> Pass:
    return Pass(function, takes, "channel_block" if x86 else "", _CONVOLUTIONS, least_opset=11)


PASSES = (
    Pass(record_shapes, ["opset"], ops=_CONVOLUTIONS, lowered=False),
    Pass(first_token.keep_first_token, ["opset"], ops=("MatMul",), least_opset=11),
    Pass(encoders.pack, ["opset"], "packing", ("MatMul",), least_opset=encoders.LEAST_OPSET),
    Pass(prune),
    # Lowering wraps single ops in transposes and in quantisation. An exporter has placed those as onnxruntime likes.
    Pass(integers.fold_float_weights, plain=False),
    Pass(layout.sink_transposes, plain=False),
    Pass(workarounds.exact_log_sigmoids, ops=("Log",), plain=False),
    Pass(integers.keep_integers, plain=False),
    Pass(exported.fold_moved_constants, ops=_CONVOLUTIONS, lowered=False, least_opset=11),
    _for_convolutions(exported.fuse_hard_sigmoids, x86=False),
    _for_convolutions(convolutions.fold_pads, x86=False),
    _for_convolutions(affine.fold_affine, x86=False),
    Pass(workarounds.vectors_as_columns, ops=("MatMul",), plain=False),
    _for_convolutions(blocked.stay_blocked, "channel_block"),
    _for_convolutions(convolutions.prelus_as_convolutions),
    _for_convolutions(affine.shifts_as_convolutions),
    _for_convolutions(channels.widen_channels, "channel_block"),
    Pass(first_layer.widen_pixels, needs="channel_block", ops=("Conv",), plain=False),
    _for_convolutions(blocked.fuse_clipped_sums),
    _for_convolutions(convolutions.clips_after_convolutions),
    Pass(int8.quantize_products, ["opset"], "int8", least_opset=int8.LEAST_OPSET),
    Pass(saturation.make_weights_unsigned, needs="unsigned_weights"),
    Pass(float16_weights.restore_float16_weights, needs="served", plain=False),
    *([Pass(workarounds.use_builtin_locale, needs="served")] if sys.platform == "linux" else []),
    Pass(workarounds.make_loops_cancellable, needs="served"),
)
_FOR_FOLDING = (saturation.make_weights_unsigned, workarounds.use_builtin_locale)


def run_passes(graph: Graph, opset: int, target: Target, lowered: bool, passes: Sequence[Pass] = PASSES) -> None:
    arguments = {"opset": opset, **vars(target)}
    for each in passes:
        suits = (each.lowered if lowered else each.plain) and opset >= each.least_opset
        wanted = suits and (not each.needs or arguments[each.needs])
        if wanted and (not each.ops or any(node.op in each.ops for node in graph.walk())):
            each.function(graph, *(arguments[name] for name in each.takes))


def rewrite_for_folding(graph: Graph, opset: int) -> None:
    """Only the passes without which a node that is evaluated at load would be wrong, or fail."""
    target = Target(signed_weights_saturate(), served=True)
    run_passes(graph, opset, target, True, [each for each in PASSES if each.function in _FOR_FOLDING])
