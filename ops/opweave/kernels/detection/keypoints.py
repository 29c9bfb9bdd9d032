"""Key points from heat maps."""

import numpy as np

from opweave.graph.types import Array

_FLAT = 1e-3
_FURTHEST_STEP = 1.5


def peaks(heat: Array) -> tuple[Array, Array]:
    """For maps [..., height, width]: the height of each one's peak, and its x and y in cells.

    The peak is that of the quadratic through the highest cell and its neighbours, which are mirrored at the edges.
    """
    *outer, height, width = heat.shape
    maps = heat.reshape(-1, height, width)
    row, column = np.divmod(maps.reshape(-1, height * width).argmax(axis=1), width)
    mirrored = np.pad(maps, [(0, 0), (1, 1), (1, 1)], "reflect")
    g = np.array([[mirrored[np.arange(len(maps)), row + i, column + j] for j in range(3)] for i in range(3)])
    slope_x, slope_y = (g[1, 2] - g[1, 0]) / 2, (g[2, 1] - g[0, 1]) / 2
    xx, yy = g[1, 0] - 2 * g[1, 1] + g[1, 2], g[0, 1] - 2 * g[1, 1] + g[2, 1]
    xy = (g[2, 2] - g[2, 0] - g[0, 2] + g[0, 0]) / 4
    determinant = xx * yy - xy * xy
    divisor = np.where(np.abs(determinant) < _FLAT * (1 + xx * yy), np.inf, determinant)
    step = np.array([xy * slope_y - yy * slope_x, xy * slope_x - xx * slope_y]) / divisor
    dx, dy = step / np.maximum(np.abs(step).max(axis=0) / _FURTHEST_STEP, 1)
    top = g[1, 1] + slope_x * dx + slope_y * dy + (xx * dx * dx + yy * dy * dy) / 2 + xy * dx * dy
    return top.reshape(outer), np.stack([column + dx, row + dy], axis=-1).reshape(*outer, 2)
