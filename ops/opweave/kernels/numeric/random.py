"""Random numbers from Philox 4x32-10, drawn as TensorFlow draws them. Two seeds of 0 ask for fresh entropy."""

import math
import secrets
from collections.abc import Sequence

import numpy as np

from opweave.graph.limits import MOST_ELEMENTS
from opweave.graph.types import Array

_LOW = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def random_words(count: int, seed: int, seed2: int) -> Array:
    """The stream's first uint32 words. The first seed is the key, and the second the top half of the counter."""
    if count > MOST_ELEMENTS:
        raise ValueError(f"it would draw {count} numbers, and the limit is {MOST_ELEMENTS}")
    if seed == seed2 == 0:
        seed, seed2 = secrets.randbits(64), secrets.randbits(64)
    a: Array = np.arange(-(-count // 4), dtype=np.uint64)
    b, c, d = (np.full_like(a, word & _LOW) for word in (0, seed2, seed2 >> 32))
    for turn in range(10):
        key = [(half + turn * step) & _LOW for half, step in zip((seed, seed >> 32), _KEY_STEPS, strict=True)]
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ key[0], second & _LOW, (first >> 32) ^ d ^ key[1], first & _LOW
    return np.stack([a, b, c, d], axis=1).astype(np.uint32).ravel()[:count]


def uniform(shape: Sequence[int], seed: int, seed2: int) -> Array:
    """Uniform float32 numbers in [0, 1)."""
    fractions = random_words(_count(shape), seed, seed2) & 0x7FFFFF
    return (fractions.astype(np.float32) / np.float32(1 << 23)).reshape(shape)


def standard_normal(shape: Sequence[int], seed: int, seed2: int) -> Array:
    """Standard normal float32 numbers, by the Box-Muller transform."""
    count = _count(shape)
    pairs = uniform([(count + 1) // 2, 2], seed, seed2)
    radius, angle = np.sqrt(-2 * np.log(np.maximum(pairs[:, :1], 1e-7))), 2 * np.pi * pairs[:, 1]
    normal: Array = np.stack([np.sin(angle), np.cos(angle)], axis=1) * radius
    return normal.ravel()[:count].reshape(shape)


def categorical(logits: Array, samples: int, seed: int, seed2: int) -> Array:
    """int64 classes [rows, samples]. A class whose logit is not finite is never drawn."""
    if logits.ndim != 2 or not np.isfinite(logits).any(axis=1).all():
        raise ValueError("its logits must be a matrix with a finite value in each row")
    words = random_words(2 * _count([len(logits), samples]), seed, seed2).astype(np.uint64)
    draws = (((words[::2] & 0xFFFFF) << 32 | words[1::2]) / float(1 << 52)).reshape(len(logits), samples)
    finite = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
    totals = np.exp(finite - finite.max(axis=1, keepdims=True)).cumsum(axis=1)
    rows = [np.searchsorted(total, row * total[-1], "right") for total, row in zip(totals, draws, strict=True)]
    return np.array(rows, np.int64).reshape(draws.shape)


def _count(shape: Sequence[int]) -> int:
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {list(shape)} has a negative size")
    return math.prod(shape)
