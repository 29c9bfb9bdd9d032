"""Splits strings into tokens, n-grams and code points."""

import codecs
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.indexing.ragged import check_splits, sparse_rows
from opweave.kernels.sequential.lod import from_lengths
from opweave.kernels.strings.elements import check_bytes, single, strings, utf8

_LAST_CONTROL_CHARACTER = 0x1F


def _as_sparse(x: Array, rows: Sequence[Sequence[bytes]]) -> list[Array]:
    if x.ndim != 1:
        raise ValueError(f"it takes a vector of strings, not the shape {list(x.shape)}")
    indices, shape = sparse_rows(list(map(len, rows)))
    return [indices, strings(list(itertools.chain.from_iterable(rows))), shape]


def split(x: Array, separator: Array, *, most: int) -> list[Array]:
    """A sparse matrix of tokens. An empty separator is any run of ASCII white space."""
    between = single(separator) or None
    rows = [item.split(between, most) if most else [item] for item in utf8(x)]
    if between is None and most > 0:
        # After its last split TensorFlow keeps the rest, even if that is empty.
        rows = [[*row, b""] if len(row) == most else row for row in rows]
    return _as_sparse(x, rows)


def split_at_any(x: Array, delimiters: Array, *, skip_empty: bool) -> list[Array]:
    """Each byte of `delimiters` splits. With none, each byte is a token."""
    if not (any_of := single(delimiters)):
        return _as_sparse(x, [[bytes([byte]) for byte in item] for item in utf8(x)])
    rows = (re.split(b"[%s]" % re.escape(any_of), item) if item else [] for item in utf8(x))
    return _as_sparse(x, [[token for token in row if token or not skip_empty] for row in rows])


def ngrams(
    tokens: Array,
    splits: Array,
    *,
    widths: Sequence[int],
    separator: str,
    pads: tuple[str, str],
    pad_width: int,
    keep_short: bool,
) -> list[Array]:
    """The n-grams of each row, and their row splits. A negative `pad_width` pads as much as each width can use."""
    items, between, rows = utf8(tokens), separator.encode(), []
    check_splits(splits, len(items))
    margins = len(splits) * sum(len(pad) + 1 for pad in pads) * (max(widths, default=0) if pad_width < 0 else pad_width)
    check_bytes(sum(widths) * (sum(map(len, items)) + len(items) * (len(between) + 1) + margins))

    def windows(row: list[bytes], width: int) -> list[bytes]:
        count = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        padded = [pads[0].encode()] * count + row + [pads[1].encode()] * count
        return [between.join(padded[at : at + width]) for at in range(len(padded) - width + 1)]

    for start, end in itertools.pairwise(splits.tolist()):
        grams = [gram for width in widths for gram in windows(items[start:end], width)] if items else []
        if keep_short and not grams and end > start:
            grams = windows(items[start:end], end - start + 2 * pad_width)
        rows.append(grams)
    return [strings(list(itertools.chain.from_iterable(rows))), from_lengths(list(map(len, rows))).astype(splits.dtype)]


def _characters(item: bytes, encoding: str) -> Iterator[tuple[int, int | None]]:
    """The offset and code point of each character, with None for a run of bytes that is not one."""
    at = 0
    view = memoryview(item)
    while at < len(item):
        # In windows, so that many errors in a long string do not each copy the rest of it.
        window = bytes(view[at : at + 256])
        decoder, damaged = codecs.getincrementaldecoder(encoding)(), 0
        try:
            text = decoder.decode(window, final=at + len(window) == len(item))
        except UnicodeDecodeError as error:
            text, damaged = window[: error.start].decode(encoding), error.end - error.start
        for character in text:
            yield at, ord(character)
            at += len(character.encode(encoding))
        if damaged:
            yield at, None
            at += damaged


def code_points(x: Array, *, encoding: str, errors: str, replacement: int, replace_controls: bool) -> list[Array]:
    """Row splits, the code points of all strings, and the byte at which each starts."""
    counts, points, offsets = [], list[int](), []
    for item in utf8(x):
        before = len(points)
        for offset, point in _characters(item, encoding):
            if point is None and errors == "strict":
                raise ValueError(f"a string is not valid {encoding}")
            if point is None or (replace_controls and point <= _LAST_CONTROL_CHARACTER):
                if errors == "ignore":
                    continue
                point = replacement
            points.append(point)
            offsets.append(offset)
        counts.append(len(points) - before)
    return [from_lengths(counts), np.array(points, np.int32), np.array(offsets, np.int64)]


def from_code_points(points: Array, splits: Array, *, encoding: str, errors: str, replacement: int) -> Array:
    check_splits(splits, len(points))
    invalid = (points < 0) | (points > 0x10FFFF) | ((points >= 0xD800) & (points <= 0xDFFF))
    if errors == "strict" and invalid.any():
        raise ValueError(f"{points[invalid][0]} is not a code point")
    characters = list(map(chr, np.where(invalid, replacement, points).tolist()))
    return strings(["".join(characters[a:b]).encode(encoding) for a, b in itertools.pairwise(splits.tolist())])
