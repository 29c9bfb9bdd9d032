"""TensorFlow's three hashes of strings into buckets, and its crosses of features."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.indexing.hashing import fingerprints
from opweave.kernels.indexing.ragged import sparse_rows, to_sparse
from opweave.kernels.limits import allowed_shape
from opweave.kernels.sequential.lod import from_lengths
from opweave.kernels.strings.elements import check_bytes, single, strings, utf8

_MASK = 2**64 - 1
_MURMUR, _MURMUR_SEED = 0xC6A4A7935BD1E995, 0xDECAFCAFFE
_SIP_START = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")


def _fingerprints(x: Array) -> Array:
    items, by_length = utf8(x), defaultdict(list)
    for at, item in enumerate(items):
        by_length[len(item)].append(at)
    hashes = np.empty(len(items), np.uint64)
    for length, places in by_length.items():
        rows = np.frombuffer(b"".join(items[at] for at in places), np.uint8).reshape(len(places), length)
        hashes[places] = fingerprints(rows)
    return hashes


def _bucket(hashes: Array | Sequence[int], count: int, shape: Sequence[int]) -> Array:
    return (np.array(hashes, np.uint64) % np.uint64(count)).astype(np.int64).reshape(shape)


def by_farmhash(x: Array, *, count: int) -> Array:
    return _bucket(_fingerprints(x), count, x.shape)


def by_siphash(x: Array, *, count: int, key: Sequence[int]) -> Array:
    first, second = (part & _MASK for part in key)
    return _bucket([_siphash(item, first, second) for item in utf8(x)], count, x.shape)


def by_murmur(x: Array, *, count: int) -> Array:
    return _bucket(list(map(_murmur, utf8(x))), count, x.shape)


def _turn(x: int, bits: int) -> int:
    return (x << bits | x >> (64 - bits)) & _MASK


def _sip_rounds(a: int, b: int, c: int, d: int, rounds: int) -> tuple[int, int, int, int]:
    for _ in range(rounds):
        a, c = (a + b) & _MASK, (c + d) & _MASK
        a, b, d = _turn(a, 32), _turn(b, 13) ^ a, _turn(d, 16) ^ c
        a, c = (a + d) & _MASK, (c + b) & _MASK
        b, c, d = _turn(b, 17) ^ c, _turn(c, 32), _turn(d, 21) ^ a
    return a, b, c, d


def _siphash(item: bytes, first: int, second: int) -> int:
    """SipHash-2-4."""
    a, b, c, d = (start ^ key for start, key in zip(_SIP_START, (first, second) * 2, strict=True))
    for (word,) in struct.iter_unpack("<Q", item + bytes(7 - len(item) % 8) + bytes([len(item) % 256])):
        a, b, c, d = _sip_rounds(a, b, c, d ^ word, 2)
        a ^= word
    a, b, c, d = _sip_rounds(a, b, c ^ 0xFF, d, 4)
    return a ^ b ^ c ^ d


def _murmur(item: bytes) -> int:
    """MurmurHash64A."""
    state, whole = (_MURMUR_SEED ^ len(item) * _MURMUR) & _MASK, len(item) // 8 * 8
    for (word,) in struct.iter_unpack("<Q", item[:whole]):
        word = word * _MURMUR & _MASK
        state = (state ^ (word ^ word >> 47) * _MURMUR) * _MURMUR & _MASK
    if whole < len(item):
        state = (state ^ int.from_bytes(item[whole:], "little")) * _MURMUR & _MASK
    state = (state ^ state >> 47) * _MURMUR & _MASK
    return state ^ state >> 47


def _crossed(inputs: Sequence[Array], sparse: int) -> tuple[list[Array], list[Array], Array]:
    """Each feature's values, which of them each cross takes, and how many crosses each row has.

    The inputs are the indices, values and shapes of the sparse features, and then the dense features.
    """
    indices, shapes, dense = inputs[:sparse], inputs[2 * sparse : 3 * sparse], inputs[3 * sparse :]
    sizes = {*(int(shape[0]) for shape in shapes), *map(len, dense)}
    if len(sizes) != 1 or any(x.ndim != 2 for x in (*indices, *dense)):
        raise ValueError("its features must be matrices with equal numbers of rows")
    (rows,) = allowed_shape(list(sizes))
    counts = [np.bincount(x[:, 0].clip(max=rows), minlength=rows)[:rows] for x in indices]
    counts += [np.full(rows, x.shape[1]) for x in dense]
    allowed_shape([int(np.prod(counts, axis=0, dtype=np.float64).sum())])
    totals = np.prod(counts, axis=0)
    row, number = sparse_rows(totals)[0].T
    picks: list[Array] = []
    for count in reversed(counts):
        number, place = np.divmod(number, count[row])
        picks.insert(0, (count.cumsum() - count)[row] + place)
    return [x.ravel() for x in (*inputs[sparse : 2 * sparse], *dense)], picks, totals


def _shifted(x: Array) -> Array:
    mixed: Array = x ^ x >> 47
    return mixed


def hashed_crosses(*inputs: Array, sparse: int, count: int, key: int) -> list[Array]:
    """A sparse matrix with the bucket of each combination of a row's features. An integer is its own hash."""
    features, picks, totals = _crossed(inputs, sparse)
    state = np.full(len(picks[0]), key & _MASK, np.uint64)
    for values, pick in zip(features, picks, strict=True):
        hashes = (_fingerprints(values) if values.dtype.hasobject else values.astype(np.uint64))[pick]
        state = _shifted(_shifted((state ^ _MURMUR ^ _shifted(hashes * _MURMUR) * _MURMUR) * _MURMUR) * _MURMUR)
    indices, shape = sparse_rows(totals)
    return [indices, _bucket(state, count or 2**63 - 1, [-1]), shape]


def joined_crosses(separator: Array, *inputs: Array, sparse: int) -> list[Array]:
    features, picks, totals = _crossed(inputs, sparse)
    texts = [utf8(x) if x.dtype.hasobject else [b"%d" % item for item in x.tolist()] for x in features]
    columns = [[items[at] for at in pick.tolist()] for items, pick in zip(texts, picks, strict=True)]
    between = single(separator)
    check_bytes(sum(map(len, itertools.chain(*columns))) + len(between) * len(columns) * len(picks[0]))
    indices, shape = sparse_rows(totals)
    return [indices, strings([between.join(items) for items in zip(*columns, strict=True)]), shape]


def ragged_crosses(*inputs: Array, order: str, count: int, key: int | None) -> list[Array]:
    """The values and row splits of the crosses, which are hashed if there is a key.

    `order` has R, S or D for each ragged, sparse or dense feature. The inputs are grouped by kind and then by part.
    """
    given = iter(inputs)
    values, splits, *sparse, dense = ([next(given) for _ in range(order.count(kind))] for kind in "RRSSSD")
    features = {
        "R": (to_sparse(*parts) for parts in zip(splits, values, strict=True)),
        "S": zip(*sparse, strict=True),
        "D": (to_sparse(np.arange(len(x) + 1) * x.shape[1], x.ravel()) for x in dense),
    }
    parts = [part for column in zip(*(next(features[kind]) for kind in order), strict=True) for part in column]
    if key is None:
        indices, crosses, shape = joined_crosses(np.array("_X_", object), *parts, sparse=len(order))
    else:
        indices, crosses, shape = hashed_crosses(*parts, sparse=len(order), count=count, key=key)
    return [crosses, from_lengths(np.bincount(indices[:, 0], minlength=shape[0]))]
