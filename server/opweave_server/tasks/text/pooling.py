"""The steps from a text's token vectors to its embedding, as sentence-transformers' modules define them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from opweave import Array
from opweave_server.tasks.scores import activated

_LEAST_NORM, _LAYER_NORM_EPSILON = 1e-12, 1e-5

POOLING_MODES: Mapping[str, Callable[[Array, int], Array]] = {
    "cls": lambda tokens, skipped: tokens[0],
    "max": lambda tokens, skipped: tokens.max(axis=0),
    "mean": lambda tokens, skipped: tokens.sum(axis=0) / len(tokens),
    "mean_sqrt_len_tokens": lambda tokens, skipped: tokens.sum(axis=0) / math.sqrt(len(tokens)),
    "weightedmean": lambda tokens, skipped: np.average(tokens, 0, np.arange(len(tokens)) + skipped + 1),
    "lasttoken": lambda tokens, skipped: tokens[-1],
}
"""Each gets the vectors [tokens, features] that count, and how many tokens of a prompt came before them."""

DENSE_ACTIVATIONS: Mapping[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: activated(x, "sigmoid"),
    "SiLU": lambda x: x * activated(x, "sigmoid"),
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}
"""By the name of torch's class."""


class Step(Protocol):
    """A module after the pooling."""

    def __call__(self, vectors: Array) -> Array:
        """Takes and gives [texts, features]."""


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Array
    """[out, in]."""
    bias: Array | float
    activation: str
    residual: Array | bool
    """Whether the input is added to the result, or the weights [out, in] that it goes through to be added."""

    def __call__(self, vectors: Array) -> Array:
        # `@` would wake the threads of NumPy's BLAS, which are outside the budget.
        result = DENSE_ACTIVATIONS[self.activation](np.einsum("ti,oi->to", vectors, self.weight) + self.bias)
        if isinstance(self.residual, bool):
            return result + vectors if self.residual else result
        return np.asarray(result + np.einsum("ti,oi->to", vectors, self.residual))

    def __str__(self) -> str:
        return f"dense to {len(self.weight)}"


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Array
    bias: Array

    def __call__(self, vectors: Array) -> Array:
        centred = vectors - vectors.mean(axis=1, keepdims=True)
        deviations = np.sqrt(centred.var(axis=1, keepdims=True) + _LAYER_NORM_EPSILON)
        return np.asarray(centred / deviations * self.weight + self.bias)

    def __str__(self) -> str:
        return "layer norm"


class Normalize:
    def __call__(self, vectors: Array) -> Array:
        return np.asarray(vectors / np.maximum(np.sqrt((vectors * vectors).sum(axis=1, keepdims=True)), _LEAST_NORM))

    def __str__(self) -> str:
        return "normalised"


def _erf(values: Array) -> Array:
    from scipy.special import erf

    return np.asarray(erf(values))
