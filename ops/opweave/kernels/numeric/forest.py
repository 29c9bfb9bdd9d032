"""Predicts with a forest of decision trees. kernels/c/forest.c is the C twin.

A row is first turned into integer keys, one for each way in which the trees read a feature. A missing value gets the
lowest or the highest key, so that every numeric split is one comparison.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.extension import HAS_C
from opweave.kernels.limits import allowed_shape

if HAS_C:
    from opweave.kernels import _native

LOWEST_KEY, HIGHEST_KEY = np.int32(-(2**31)), np.int32(2**31 - 1)
NEAR_ZERO = np.float32(1e-35)
"""LightGBM takes any number up to this size for zero."""
_WALKS_AT_ONCE = 1 << 18


class Reading(IntEnum):
    """How a feature becomes a key."""

    MISSING_LEFT = 0
    MISSING_RIGHT = 1
    ZERO_LEFT = 2
    """Zero counts as missing too."""
    ZERO_RIGHT = 3
    CATEGORY = 4
    """The key is 0 for a missing value, and otherwise the category plus 1. No negative number is a category."""
    TRUNCATED_CATEGORY = 5
    """The same, but the fraction is cut off first, so that -0.5 is category 0."""


class Forest(NamedTuple):
    """All trees in flat tables."""

    nodes: Array
    """int32 [nodes, 3]: a column, a threshold, and how far ahead the left child is. The right child follows that one.

    A row goes right if its key is above the threshold. A leaf has the highest threshold, and is its own left child.
    A split on categories holds `~column` and the place of its set, and the keys in that set go right.
    """
    trees: Array
    """int32 [trees, 2]: the root, and the first output that the tree's leaves add to."""
    columns: Array
    """int32 [columns, 2]: a feature and its Reading."""
    sets: Array
    """uint32. Each set is its number of words, and then those words, with a bit for each key."""
    values: Array
    """float64 [nodes, width]: what each leaf adds."""


def _softmax(margins: Array) -> Array:
    powers = np.exp(margins - margins.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


LINKS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda margins: margins,
    "logistic": lambda margins: 1 / (1 + np.exp(-margins)),
    "exp": np.exp,
    "softplus": lambda margins: np.logaddexp(margins, 0),
    "signed_square": lambda margins: margins * np.abs(margins),
    "step": lambda margins: margins > 0,
    "softmax": _softmax,
    "argmax": lambda margins: margins.argmax(axis=1, keepdims=True),
}


def predict(features: Array, *, forest: Forest, start: Array, link: str) -> Array:
    """`start` holds each output's margin before the first tree. `link` turns margins into predictions."""
    margins = np.empty(allowed_shape((len(features), len(start))))
    margins[:] = start
    if HAS_C:
        _native.sum_leaves(np.require(features, requirements=["C", "A"]), *forest, margins)
    else:
        sum_leaves_in_numpy(features, forest, margins)
    return LINKS[link](margins).astype(np.float32)


def ordered_keys(numbers: Array) -> Array:
    """int32 that are in the order of these float32, with no gap between neighbours and one key for both zeros."""
    bits = numbers.view(np.int32)
    return np.where(bits < 0, -(bits & HIGHEST_KEY), bits)


def _keys(features: Array, columns: Array) -> Array:
    x, reading = features[:, columns[:, 0]], columns[:, 1]
    missing = np.where(reading >= Reading.ZERO_LEFT, ~(np.abs(x) > NEAR_ZERO), np.isnan(x))
    goes_left = np.isin(reading, (Reading.MISSING_LEFT, Reading.ZERO_LEFT))
    numbers = np.where(missing, np.where(goes_left, LOWEST_KEY, HIGHEST_KEY), ordered_keys(x))
    valid = np.where(reading == Reading.CATEGORY, x >= 0, x > -1) & (x < 2**30)
    categories = np.where(valid, np.where(valid, x, 0).astype(np.int32) + 1, np.where(np.isnan(x), 0, HIGHEST_KEY))
    return np.where(reading >= Reading.CATEGORY, categories, numbers)


def _leaves(keys: Array, forest: Forest) -> Array:
    """The leaf of each tree, for each row."""
    at = np.tile(forest.trees[:, 0], (len(keys), 1))
    while True:
        column, threshold, skip = np.moveaxis(forest.nodes[at], -1, 0)
        if not skip.any():
            return at
        on_set = column < 0
        key = np.take_along_axis(keys, np.where(on_set, ~column, column), axis=1)
        right = key > threshold
        place, (word, bit) = threshold[on_set], np.divmod(key[on_set], 32)
        inside = word < forest.sets[place]
        right[on_set] = inside & (forest.sets[place + np.where(inside, 1 + word, 0)] >> bit & 1)
        at += skip + right


def sum_leaves_in_numpy(features: Array, forest: Forest, sums: Array) -> None:
    width = forest.values.shape[1]
    outputs = forest.trees[:, 1:] + np.arange(width)
    step = 1 + _WALKS_AT_ONCE // (outputs.size + len(forest.columns))
    for first in range(0, len(features), step):
        leaves = _leaves(_keys(features[first : first + step], forest.columns), forest)
        rows = first + np.arange(len(leaves))
        np.add.at(sums, (rows[:, None, None], outputs), forest.values[leaves])
