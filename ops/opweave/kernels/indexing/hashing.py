"""FarmHash's Fingerprint64, and the locality-sensitive hash that TFLite and NNAPI build on it."""

import numpy as np

from opweave.graph.types import Array

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def projected_bits(seeds: Array, items: Array, weights: Array | None) -> Array:
    """For each float32 seed: whether the signed fingerprints of (seed, item), weighted, add up to more than zero."""
    rows = np.ascontiguousarray(items).reshape(len(items), -1).view(np.uint8)
    prefixes = seeds.astype("<f4").reshape(-1, 1).view(np.uint8)
    keys = np.hstack([prefixes.repeat(len(rows), axis=0), np.tile(rows, (len(prefixes), 1))])
    prints = fingerprints(keys).view(np.int64).astype(np.float64).reshape(len(prefixes), len(rows))
    bits: Array = (prints if weights is None else prints * weights).sum(axis=1) > 0
    return bits.reshape(seeds.shape)


def fingerprints(keys: Array) -> Array:
    """The uint64 fingerprint of each row of bytes."""
    size = keys.shape[1]
    mul = (_K2 + 2 * size) % 2**64
    if size > 64:
        return _long(keys)
    if not size:
        return np.full(len(keys), _K2, np.uint64)
    if size < 4:
        first, middle, final = keys[:, [0, size // 2, size - 1]].astype(np.uint64).T
        return _folded((first + (middle << 8)) * _K2 ^ (size + (final << 2)) * _K0) * _K2
    if size < 8:
        return _mixed(size + (_word(keys, 0, 4) << 3), _word(keys, size - 4, 4), mul)
    last = _word(keys, size - 8)
    if size <= 16:
        a = _word(keys, 0) + _K2
        return _mixed(_turn(last, 37) * mul + a, (_turn(a, 25) + last) * mul, mul)
    a, b, c = _word(keys, 0) * (_K1 if size <= 32 else _K2), _word(keys, 8), last * mul
    y = _turn(a + b, 43) + _turn(c, 30) + _word(keys, size - 16) * _K2
    z = _mixed(y, a + _turn(b + _K2, 18) + c, mul)
    if size <= 32:
        return z
    e, f = _word(keys, 16) * mul, _word(keys, 24)
    g, h = (y + _word(keys, size - 32)) * mul, (z + _word(keys, size - 24)) * mul
    return _mixed(_turn(e + f, 43) + _turn(g, 30) + h, e + _turn(f + a, 18) + g, mul)


def _long(keys: Array) -> Array:
    size, zero = keys.shape[1], np.zeros(len(keys), np.uint64)
    x, y = (zero + 81) * _K2 + _word(keys, 0), (zero + 81) * _K1 + 113
    z = _folded(y * _K2 + 113) * _K2
    v = w = (zero, zero)
    mul, weight = zero + _K1, 1
    starts = [*range(0, (size - 1) // 64 * 64, 64), size - 64]
    for index, at in enumerate(starts):
        if index == len(starts) - 1:
            mul, weight = _K1 + ((z & 0xFF) << 1), 9
            v = (v[0] + w[0] + ((size - 1) & 63), v[1])
            w = (w[0] + ((size - 1) & 63) + v[0], w[1])
        x = _turn(x + y + v[0] + _word(keys, at + 8), 37) * mul ^ w[1] * weight
        y = _turn(y + v[1] + _word(keys, at + 48), 42) * mul + v[0] * weight + _word(keys, at + 40)
        z = _turn(z + w[0], 33) * mul
        v, w = _weak(keys, at, v[1] * mul, x + w[0]), _weak(keys, at + 32, z + w[1], y + _word(keys, at + 16))
        x, z = z, x
    return _mixed(_mixed(v[0], w[0], mul) + _folded(y) * _K0 + z, _mixed(v[1], w[1], mul) + x, mul)


def _weak(keys: Array, at: int, a: Array, b: Array) -> tuple[Array, Array]:
    first, last = a + _word(keys, at), _word(keys, at + 24)
    total = first + _word(keys, at + 8) + _word(keys, at + 16)
    return total + last, _turn(b + first + last, 21) + _turn(total, 44) + first


def _word(keys: Array, at: int, size: int = 8) -> Array:
    return np.ascontiguousarray(keys[:, at : at + size]).view(f"<u{size}")[:, 0].astype(np.uint64)


def _turn(x: Array, bits: int) -> Array:
    return x >> bits | x << (64 - bits)


def _folded(x: Array) -> Array:
    folded: Array = x ^ x >> 47
    return folded


def _mixed(u: Array, v: Array, mul: Array | int) -> Array:
    mixed: Array = _folded((v ^ _folded((u ^ v) * mul)) * mul) * mul
    return mixed
