"""Non-maximum suppression from a matrix of overlaps."""

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.limits import allowed_shape


def suppress_by_overlaps(
    overlaps: Array, scores: Array, limit: Array, threshold: Array, least_score: Array, *, picks_again: bool
) -> Array:
    """The int32 indices of the boxes that stay, best first.

    With `picks_again`, an overlap equal to the threshold suppresses too, and a box that does not suppress itself is
    picked until the limit.
    """
    if scores.ndim != 1 or overlaps.shape != scores.shape * 2 or limit.item() < 0:
        raise ValueError("it needs overlaps [N, N], scores [N] and a limit that is not negative")
    waiting = np.flatnonzero(scores > least_score.item())
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    suppresses, most = np.greater_equal if picks_again else np.greater, int(limit.item())
    picked: list[int] = []
    while waiting.size and len(picked) < most:
        picked.append(best := waiting[0])
        if picks_again and not suppresses(overlaps[best, best], threshold.item()):
            return np.pad(np.array(picked, np.int32), (0, allowed_shape([most])[0] - len(picked)), "edge")
        waiting = waiting[1:][~suppresses(overlaps[waiting[1:], best], threshold.item())]
    return np.array(picked, np.int32)
