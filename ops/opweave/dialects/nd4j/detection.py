"""libnd4j's non-maximum suppression. The limit and the two thresholds follow the scores, or are attributes."""

import math
from collections.abc import Callable

import numpy as np

from opweave.dialects.nd4j.arguments import Args, nd4j
from opweave.families import segments, sizes
from opweave.families.calls import call, typed
from opweave.graph.ir import Runs, Value
from opweave.graph.types import Array
from opweave.kernels.detection.nms import non_max_suppression
from opweave.kernels.detection.overlaps import suppress_by_overlaps


def non_max_suppression_v3(boxes: Array, scores: Array, limit: Array, overlap: Array, score: Array) -> Array:
    # An overlap equal to the threshold keeps the box, as in TensorFlow. libnd4j drops it, and so at 0 keeps one box.
    return non_max_suppression(boxes, scores, limit.item(), overlap.item(), score.item()).astype(np.int32)


def _from_score(boxes: Array, scores: Array, limit: Array, overlap: Array, score: Array) -> Array:
    just_below = np.nextafter(score.astype(np.result_type(boxes, scores, np.float32)), -math.inf)
    return non_max_suppression_v3(boxes, scores, limit, overlap, just_below)


def _register(name: str, kernel: Callable[..., Array], runs: Runs, **attributes: bool) -> None:
    @nd4j.lowering(name=name, runs=runs)
    def lowering(
        boxes: Value,
        scores: Value,
        limit: Value | None = None,
        overlap: Value | None = None,
        score: Value | None = None,
        *,
        args: Args,
    ) -> list[Value]:
        most = sizes.scalar(boxes, args.size(limit, 0))
        inputs = [boxes, scores, most, args.number(overlap, 0, 0.5), args.number(score, 1, -math.inf)]
        return call(kernel, inputs, typed(np.int32, [None]), runs=runs, mixes_rows=True, rows=None, **attributes)


_register("non_max_suppression", _from_score, segments.RUNS)
_register("non_max_suppression_v3", non_max_suppression_v3, segments.RUNS)
_register("non_max_suppression_overlaps", suppress_by_overlaps, "numpy", picks_again=True)
