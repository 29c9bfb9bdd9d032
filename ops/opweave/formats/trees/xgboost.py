"""Reads what XGBoost's `save_model` writes, as JSON or UBJSON."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opweave.errors import ModelError
from opweave.formats import Selection, SourceModel
from opweave.formats.trees import ubjson
from opweave.formats.trees.assembly import LEAF, Tree, output_count, source_model
from opweave.graph.types import Array
from opweave.kernels.numeric.forest import Reading, ordered_keys

_OBJECTIVES = {
    "identity": "reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror reg:absoluteerror "
    "reg:quantileerror binary:logitraw rank:pairwise rank:ndcg rank:map",
    "logistic": "binary:logistic reg:logistic",
    "exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "step": "binary:hinge",
    "softmax": "multi:softprob",
    "argmax": "multi:softmax",
}
_LINKS = {objective: link for link, objectives in _OBJECTIVES.items() for objective in objectives.split()}
# XGBoost holds a category in a float32, which has whole numbers up to here.
_MOST_CATEGORIES = 1 << 24
# A file can claim any number of features, and names for all of them would take memory that it has not paid for.
_MOST_DEFAULT_NAMES = 1 << 16


@np.errstate(all="ignore")
def read(file: Path, selection: Selection) -> SourceModel:
    content = file.read_bytes()
    learner = (ubjson.loads if re.match(rb"\{[iUIlL]", content) else json.loads)(content)["learner"]
    if (objective := learner["objective"]["name"]) not in _LINKS:
        raise ModelError(f"its objective is {objective}, and opweave reads {', '.join(_LINKS)}")
    if (booster := learner["gradient_booster"])["name"] not in ("gbtree", "dart"):
        raise ModelError(f"its booster is {booster['name']}, and opweave reads gbtree and dart")
    settings, link = learner["learner_model_param"], _LINKS[objective]
    outputs = output_count(max(int(settings["num_class"]), int(settings.get("num_target", 1))))
    features = int(settings["num_feature"])
    names = [str(name) for name in learner.get("feature_names", ())]
    if not names and features <= _MOST_DEFAULT_NAMES:
        names = [f"f{index}" for index in range(features)]
    start = np.full(outputs, _margins(settings["base_score"], link))
    return source_model(_trees(booster), features, names, start, link, selection)


def _margins(base_score: str, link: str) -> Array:
    """The base score is on the scale of the prediction. Since version 3.1 it is a list, written inside a string."""
    score = np.array(base_score.strip("[]").split(","), np.float32).astype(np.float64)
    return np.log(score / (1 - score)) if link == "logistic" else np.log(score) if link == "exp" else score


def _trees(booster: Mapping[str, Any]) -> Iterator[Callable[[], Tree]]:
    """All of them, as in `Booster.predict`. Only the scikit-learn wrapper stops at `best_iteration`."""
    model = booster.get("gbtree", booster)["model"]
    weights = booster.get("weight_drop", [1] * len(model["trees"]))
    if len({len(model["trees"]), len(model["tree_info"]), len(weights)}) > 1:
        raise ModelError("its trees, their classes and their weights differ in number")
    for tree, output, weight in zip(model["trees"], model["tree_info"], weights, strict=True):
        yield partial(_tree, tree, int(output), weight)


def _tree(tree: Mapping[str, Any], output: int, weight: float) -> Tree:
    left, right, feature = (_integers(tree[key]) for key in ("left_children", "right_children", "split_indices"))
    conditions = np.array(tree["split_conditions"], np.float32).reshape(len(left))
    missing_left = _integers(tree["default_left"]) != 0
    reading = np.where(missing_left, Reading.MISSING_LEFT, Reading.MISSING_RIGHT)
    sets = dict(_sets(tree, missing_left))
    reading[list(sets)] = Reading.CATEGORY
    # A row goes left only if it is below the condition.
    threshold = ordered_keys(conditions) - 1
    values = _leaf_vectors(tree, left, right) if _leaf_width(tree) > 1 else conditions[:, None]
    return Tree(left, right, feature, reading, threshold, sets, values.astype(np.float64) * np.float32(weight), output)


def _integers(items: Any) -> Array:
    return np.array(items, np.int64).reshape(len(items))


def _sets(tree: Mapping[str, Any], missing_left: Array) -> Iterator[tuple[int, Array]]:
    categories = _integers(tree.get("categories", ()))
    if ((categories < 0) | (categories >= _MOST_CATEGORIES)).any():
        raise ValueError(f"it has a category that is not between 0 and {_MOST_CATEGORIES - 1}")
    nodes, starts, sizes = (_integers(tree.get(f"categories_{key}", ())) for key in ("nodes", "segments", "sizes"))
    if (np.minimum(starts, sizes) < 0).any() or (starts + sizes > len(categories)).any():
        raise ValueError("a split points outside its list of categories")
    if sum(sizes.tolist()) > len(categories):
        raise ValueError("its splits have more categories than it lists")
    for node, start, size in zip(nodes.tolist(), starts, sizes, strict=True):
        keys = categories[start : start + size] + 1
        yield node, keys if missing_left[node] else np.append(keys, 0)


def _leaf_width(tree: Mapping[str, Any]) -> int:
    return int(tree["tree_param"].get("size_leaf_vector", 1))


def _leaf_vectors(tree: Mapping[str, Any], left: Array, right: Array) -> Array:
    """Since version 3.2, leaves have a list of their own, and a leaf's right child is its place there."""
    if "leaf_weights" not in tree:
        return np.array(tree["base_weights"], np.float32).reshape(len(left), _leaf_width(tree))
    leaves = np.array(tree["leaf_weights"], np.float32).reshape(-1, _leaf_width(tree))
    if len(left) > 2 * len(leaves):
        raise ValueError("it has fewer leaf weights than leaves")
    return leaves.take(np.where(left == LEAF, right, 0), axis=0)
