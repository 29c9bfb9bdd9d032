"""The limit on a tensor whose size is set by values, such as those of a request, and not by other tensors' sizes."""

import math
from collections.abc import Sequence

from opweave.graph.limits import MOST_ELEMENTS, NEGATIVE_SIZE, TOO_LARGE


def allowed_shape(shape: Sequence[int]) -> Sequence[int]:
    if min(shape, default=0) < 0:
        raise ValueError(NEGATIVE_SIZE)
    if math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise ValueError(TOO_LARGE)
    return shape
