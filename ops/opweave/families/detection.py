"""Box coding for detectors."""

from collections.abc import Sequence

import numpy as np

from opweave.builder.op import op
from opweave.graph.ir import Value


def decode_boxes(offsets: Value, anchors: Value, scales: Sequence[float]) -> Value:
    """Corners [..., 4], the low one first, from offsets to anchors. Both give a centre, then sizes, in one axis order.

    The offsets are first divided by `scales`. Any further ones, such as key points, are ignored.
    """

    def pair(x: Value, start: int) -> Value:
        return op.Slice(x, [start], [start + 2], [-1])

    divisors = np.array(scales, offsets.dtype)
    centre = pair(offsets, 0) / divisors[:2] * pair(anchors, 2) + pair(anchors, 0)
    half = op.Exp(pair(offsets, 2) / divisors[2:]) * (pair(anchors, 2) * 0.5)
    return op.Concat(centre - half, centre + half, axis=-1)
