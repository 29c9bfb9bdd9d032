"""Reads the text that LightGBM's `save_model` writes: a header and then each tree, as lines of `key=value`."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opweave.errors import ModelError
from opweave.formats import Selection, SourceModel
from opweave.formats.trees.assembly import LEAF, Tree, output_count, source_model
from opweave.graph.types import Array
from opweave.kernels.numeric.forest import NEAR_ZERO, Reading, ordered_keys

_OBJECTIVES = {
    "identity": "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom",
    "logistic": "binary multiclassova cross_entropy xentropy",
    "exp": "poisson gamma tweedie",
    "softplus": "cross_entropy_lambda xentlambda",
    "softmax": "multiclass",
}
_LINKS = {objective: link for link, objectives in _OBJECTIVES.items() for objective in objectives.split()}
# In `decision_type`: two flags, and then two bits that say which values are missing.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_MISSING, _ZERO_MISSING = 0, 1


@np.errstate(all="ignore")
def read(file: Path, selection: Selection) -> SourceModel:
    text, ended, _ = file.read_text("utf-8-sig").partition("\nend of trees")
    if not ended:
        raise ModelError(f"{file} is truncated: it lacks the line 'end of trees'")
    header, *blocks = map(_fields, re.split(r"\nTree=\d+\n", text))
    if "tree_sizes" in header and len(header["tree_sizes"].split()) != len(blocks):
        raise ModelError(f"its header lists {len(header['tree_sizes'].split())} trees, and it has {len(blocks)}")
    # A model that was trained with the user's own objective has none, and predicts its margins.
    objective, *options = header.get("objective", "custom").split()
    if objective not in _LINKS:
        raise ModelError(f"its objective is {objective}, and opweave reads {', '.join(_LINKS)}")
    if any(block.get("is_linear", "0") != "0" for block in blocks):
        raise ModelError("its leaves are linear models (linear_tree), which opweave does not read")
    outputs = output_count(int(header.get("num_tree_per_iteration") or header["num_class"]))
    scale = next((float(option.partition(":")[2]) for option in options if option.startswith("sigmoid:")), 1.0)
    if "average_output" in header and blocks:
        scale /= len(blocks) // outputs
    trees = (partial(_tree, block, index % outputs, scale) for index, block in enumerate(blocks))
    features, names = int(header["max_feature_idx"]) + 1, header["feature_names"].strip(" ").split(" ")
    link = "signed_square" if "sqrt" in options and _LINKS[objective] == "identity" else _LINKS[objective]
    return source_model(trees, features, names, np.zeros(outputs), link, selection)


def _fields(block: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in block.split("\n"))}


def _tree(block: Mapping[str, str], output: int, scale: float) -> Tree:
    """The file numbers splits and leaves apart, and a child `c` below 0 is leaf `~c`. Here leaves follow splits."""
    leaves = int(block["num_leaves"])
    splits = leaves - 1

    def listed(key: str, dtype: Any, count: int = splits) -> Array:
        if len(items := block.get(key, "").split()) != count:
            raise ValueError(f"its {key} has {len(items)} entries, and the tree needs {count}")
        return np.array(items, dtype)

    def with_leaves(entries: Array, filler: int = 0) -> Array:
        return np.append(entries, np.full(leaves, filler))

    children = np.stack([listed("left_child", np.int32), listed("right_child", np.int32)]).astype(np.int64)
    children = np.where(children < 0, splits + ~children, np.where(children < splits, children, splits + leaves))
    decision, threshold = listed("decision_type", np.int32), listed("threshold", np.float64)
    missing = decision >> 2 & 3
    # Where nothing counts as missing, NaN is read as 0.
    missing_left = np.where(missing == _NOTHING_MISSING, threshold >= 0, decision & _DEFAULT_LEFT > 0)
    reading = np.where(missing == _ZERO_MISSING, Reading.ZERO_LEFT, Reading.MISSING_LEFT) + ~missing_left
    sets = {}
    if len(on_sets := np.flatnonzero(decision & _CATEGORICAL)):
        bounds = listed("cat_boundaries", np.int64, int(block["num_cat"]) + 1)
        words, numbers = listed("cat_threshold", "<u4", int(bounds[-1])), threshold[on_sets].astype(np.int64)
        if (np.diff(bounds, prepend=0) < 0).any() or sorted(numbers) != list(range(len(bounds) - 1)):
            raise ValueError("its splits on categories do not match its cat_boundaries")
        for node, number in zip(on_sets.tolist(), numbers, strict=True):
            bits = np.unpackbits(words[bounds[number] : bounds[number + 1]].view(np.uint8), bitorder="little")
            sets[node] = np.flatnonzero(bits) + 1
        # LightGBM sends the listed categories left, and the kernel sends them right.
        reading[on_sets], children[:, on_sets] = Reading.TRUNCATED_CATEGORY, children[::-1, on_sets]
    values = np.append(np.zeros(splits), listed("leaf_value", np.float64, leaves) * scale)[:, None]
    left, right = (with_leaves(side, LEAF) for side in children)
    feature, keys = with_leaves(listed("split_feature", np.int64)), with_leaves(_highest_left(threshold))
    return Tree(left, right, feature, with_leaves(reading), keys, sets, values, output)


def _highest_left(threshold: Array) -> Array:
    """The key of the highest float32 that is not above a float64 threshold. Numbers near zero go the way of zero."""
    nearest = threshold.astype(np.float32)
    keys, edge = ordered_keys(nearest) - (nearest > threshold), ordered_keys(np.asarray(NEAR_ZERO))
    return np.where(np.abs(threshold) <= NEAR_ZERO, np.where(threshold >= 0, edge, -edge - 1), keys)
