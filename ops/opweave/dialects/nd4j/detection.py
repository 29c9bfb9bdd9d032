"""libnd4j's non-maximum suppression."""

import math
from collections.abc import Sequence

import numpy as np

from opweave.dialects.nd4j.arguments import scalar
from opweave.graph.registry import Dialect, tensor
from opweave.graph.types import Array
from opweave.kernels import HAS_C
from opweave.kernels.detection import non_max_suppression

nd4j = Dialect("nd4j")


@nd4j.kernel(returns=tensor(np.int32, rank=1), runs="c" if HAS_C else "numpy", mixes_rows=True)
def non_max_suppression_v3(
    boxes: Array,
    scores: Array,
    limit: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    iargs: Sequence[int] = (),
    targs: Sequence[float] = (),
) -> Array:
    # An overlap equal to the threshold keeps the box, as in TensorFlow. libnd4j drops it, and so at 0 keeps one box.
    return non_max_suppression(
        boxes,
        scores,
        int(scalar("the number of boxes to pick", limit, iargs, 0)),
        scalar("the overlap threshold", iou_threshold, targs, 0, default=0.5),
        scalar("the score threshold", score_threshold, targs, 1, default=-math.inf),
    ).astype(np.int32)
