"""The fixed-point arithmetic of LiteRT's integer kernels, rounding for rounding. Arrays hold int64.

A number with n whole bits is an int16 that counts steps of 2^(n - 15).
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from opweave.graph.types import Array

ALMOST_ONE = 32767


class Multiplier(NamedTuple):
    """A real factor as `fraction` * 2^(`exponent` - 31)."""

    fraction: int
    exponent: int

    @classmethod
    def of(cls, factor: float | np.floating) -> "Multiplier":
        if not 0 <= factor < 2**30:
            raise ValueError(f"its scales make a factor of {factor}, which integer arithmetic cannot apply")
        mantissa, exponent = math.frexp(factor)
        fraction = math.floor(mantissa * 2**31 + 0.5)
        if fraction == 2**31:
            fraction, exponent = 2**30, exponent + 1
        return cls(fraction, exponent) if exponent >= -31 else cls(0, 0)


def saturated(x: Array, bits: int = 16) -> Array:
    return np.asarray(np.minimum(np.maximum(x, -(1 << bits - 1)), (1 << bits - 1) - 1))


def shifted(x: Array, places: int | Array) -> Array:
    """x / 2^places, with ties away from zero."""
    half = np.left_shift(1, places) >> 1
    return np.asarray(np.right_shift(x + half - ((x < 0) & (half > 0)), places))


def product(a: Array, b: Array | int, bits: int = 16) -> Array:
    """The upper half of 2ab, with ties upwards."""
    return np.asarray(np.right_shift(a * b + (1 << bits - 2), bits - 1))


def scaled(x: Array, fraction: int | Array, exponent: int | Array) -> Array:
    """x times a Multiplier. It rounds twice."""
    return shifted(product(x << np.maximum(exponent, 0), fraction, 32), np.maximum(-exponent, 0))


def _constant(value: float, whole_bits: int = 0) -> int:
    return round(math.ldexp(value, 15 - whole_bits))


def _decay(x: Array, whole_bits: int) -> Array:
    """exp(-x), for x above 0: a Taylor series within a quarter, and then a factor for each bit of the quarters."""
    quarters, part = np.divmod(x - 1, 1 << 13 - whole_bits)
    t = _constant(1 / 8) - ((part + 1) << whole_bits)
    square = product(t, t)
    tail = product(shifted(product(square, square), 2) + product(square, t), _constant(1 / 3))
    centre = _constant(math.exp(-1 / 8))
    y = saturated(centre + product(t + shifted(tail + square, 1), centre))
    for bit in range(whole_bits + 2):
        y = np.where(quarters >> bit & 1, product(y, _constant(math.exp(-(2.0**bit) / 4))), y)
    return y


def _two_over_one_plus(x: Array) -> Array:
    """With 2 whole bits, by three rounds of Newton's method."""
    half_sum = (x + ALMOST_ONE + 1) >> 1
    y = _constant(48 / 17, 2) + product(half_sum, _constant(-32 / 17, 2))
    for _ in range(3):
        y = y + saturated(product(y, _constant(1, 2) - product(half_sum, y)) << 2)
    return y


def _every_int16() -> Array:
    """In the order in which they index a table, where negative ones count from the end."""
    return np.arange(1 << 16).astype(np.int16).astype(np.int64)


@cache
def logistic_table() -> Array:
    """From 3 whole bits to none."""
    x = _every_int16()
    y = saturated(_two_over_one_plus(_decay(np.abs(x), 3)) << 1)
    return np.select([x > 0, x < 0], [y, ALMOST_ONE - y], _constant(0.5))


@cache
def tanh_table(whole_bits: int) -> Array:
    x = _every_int16()
    y = _two_over_one_plus(_decay(np.abs(x), whole_bits + 1)) - _constant(1, 2)
    return np.asarray(np.sign(x) * saturated(y << 2))


def inverse_square_root(x: Array) -> tuple[Array, Array]:
    """The parts of a Multiplier for each element, by five rounds of Newton's method in int32 with 3 whole bits."""
    # An even shift brings x to 28 or 29 bits.
    pairs = (29 - np.frexp(x)[1].astype(np.int64)) // 2
    half = shifted(np.where(pairs < 0, x >> np.maximum(-2 * pairs, 0), x << np.maximum(2 * pairs, 0)) >> 1, 1)
    y = np.full_like(x, 1 << 28)
    for _ in range(5):
        cube = saturated(product(product(y, y, 32), y, 32) << 6, 32)
        y = saturated((product(y, 3 << 27, 32) - product(half, cube, 32)) << 3, 32)
    y = product(y, round(2**30.5), 32) << np.maximum(pairs - 11, 0)
    return np.where(x > 1, y, 2**31 - 1), np.where(x > 1, np.minimum(pairs - 11, 0), 0)
