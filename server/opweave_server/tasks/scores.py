"""From a classifier's logits to labels with scores, as transformers' pipelines do it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweave import Array

ACTIVATIONS = ("softmax", "sigmoid", "none")


def default_activation(config: Mapping[str, Any], classes: int) -> str:
    """`config` is the model's config.json."""
    if config.get("problem_type") == "regression":
        return "none"
    return "sigmoid" if config.get("problem_type") == "multi_label_classification" or classes == 1 else "softmax"


def activated(logits: Array, activation: str) -> Array:
    """The classes are on the last axis."""
    values = np.asarray(logits, np.float64)
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -values)))
    if activation == "softmax":
        powers = np.exp(values - values.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
    return values


def best_first(scores: Array, most: int | None = None) -> list[int]:
    """The indexes of the highest scores. Ties keep their order."""
    return list(np.argsort(-scores, kind="stable")[:most].tolist())


def labelled(scores: Array, labels: Sequence[str], most: int | None = None) -> list[dict[str, Any]]:
    return [{"label": labels[index], "score": float(scores[index])} for index in best_first(scores, most)]
