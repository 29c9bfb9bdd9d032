"""String ops that work on each element alone, and joins."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import re2

from opweave.graph.types import Array
from opweave.kernels.limits import allowed_shape
from opweave.kernels.strings.elements import check_bytes, single, strings, utf8

# As TensorFlow counts them: any byte, with the continuation bytes that follow it.
_CHARACTER = re.compile(rb"(?s).[\x80-\xbf]*")


def change_case(x: Array, *, upper: bool, unicode: bool) -> Array:
    if not unicode:
        return strings([item.upper() if upper else item.lower() for item in utf8(x)], x.shape)
    texts = (item.decode(errors="replace") for item in utf8(x))
    return strings([(text.upper() if upper else text.lower()).encode() for text in texts], x.shape)


def strip(x: Array) -> Array:
    return strings([item.strip() for item in utf8(x)], x.shape)


def length(x: Array, *, characters: bool) -> Array:
    counts = [len(_CHARACTER.findall(item) if characters else item) for item in utf8(x)]
    return np.array(counts, np.int32).reshape(x.shape)


def equal(a: Array, b: Array) -> Any:
    return np.array(utf8(a), object).reshape(a.shape) == np.array(utf8(b), object).reshape(b.shape)


def substring(x: Array, starts: Array, lengths: Array, *, characters: bool) -> Array:
    """A negative start counts from the end, and a negative length runs to it."""
    x, starts, lengths = np.broadcast_arrays(x, starts, lengths)
    parts = []
    for item, start, count in zip(utf8(x), starts.ravel().tolist(), lengths.ravel().tolist(), strict=True):
        units: Any = _CHARACTER.findall(item) if characters else item
        if abs(start) > len(units):
            raise ValueError(f"the position {start} is outside a string of length {len(units)}")
        part = units[start:] if count < 0 else units[start:][:count]
        parts.append(b"".join(part) if characters else part)
    return strings(parts, x.shape)


def join(*parts: Array, separator: str) -> Array:
    arrays = np.broadcast_arrays(*parts)
    columns = list(map(utf8, arrays))
    check_bytes(sum(len(item) + len(separator) for column in columns for item in column))
    return strings([separator.encode().join(items) for items in zip(*columns, strict=True)], arrays[0].shape)


def join_along(x: Array, axes: Array, *, separator: str, keep_dims: bool) -> Array:
    """The first of the axes varies fastest within a result."""
    joined = np.lib.array_utils.normalize_axis_tuple(axes.ravel().tolist(), x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in joined]
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape) if keep_dims or axis in kept]
    rows = x.transpose(*kept, *joined[::-1]).reshape(math.prod(shape), math.prod(x.shape[axis] for axis in joined))
    return strings([separator.encode().join(utf8(row)) for row in rows], shape)


def join_segments(x: Array, ids: Array, count: Array, *, separator: str) -> Array:
    inner = x.shape[ids.ndim :]
    shape = allowed_shape([int(count.item()), *inner])
    if ids.size and not 0 <= ids.min() <= ids.max() < shape[0]:
        raise ValueError("a segment id is out of range")
    width, joined = math.prod(inner), [b""] * math.prod(shape)
    groups: dict[int, list[bytes]] = {}
    for place, item in zip((ids.reshape(-1, 1) * width + np.arange(width)).ravel().tolist(), utf8(x), strict=True):
        # TensorFlow puts no separator after a start that is still empty.
        if item or place in groups:
            groups.setdefault(place, []).append(item)
    for place, items in groups.items():
        joined[place] = separator.encode().join(items)
    return strings(joined, shape)


@lru_cache(64)
def compiled(pattern: bytes) -> Any:
    """TensorFlow's patterns are RE2's, which also match in linear time whatever a request holds."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"its pattern {pattern.decode(errors='replace')!r} is not valid: {error}") from error


def full_match(x: Array, pattern: Array) -> Array:
    expression = compiled(single(pattern))
    return np.array([expression.fullmatch(item) is not None for item in utf8(x)], bool).reshape(x.shape)


def replace(x: Array, pattern: Array, rewrite: Array, *, every: bool) -> Array:
    expression, template = compiled(single(pattern)), re.split(rb"\\([0-9\\])", single(rewrite))
    results, total = [], 0
    for item in utf8(x):
        pieces, end = [], 0
        for match in _matches(expression, item):
            pieces += [item[end : match.start()], _expanded(template, match)]
            end, total = match.end(), total + len(pieces[-1])
            check_bytes(total)
            if not every:
                break
        results.append(b"".join([*pieces, item[end:]]))
    return strings(results, x.shape)


def _matches(expression: Any, text: bytes) -> Iterator[Any]:
    """Unlike Python, RE2 skips an empty match that touches the match before it."""
    at, last_end = 0, -1
    while match := expression.search(text, at):
        if match.end() > last_end:
            yield match
            at = last_end = match.end()
        elif character := _CHARACTER.match(text, at):
            at = character.end()
        else:
            return


def _expanded(template: Sequence[bytes], match: Any) -> bytes:
    """The template's odd parts followed a backslash: the number of a group, or another backslash."""
    parts = (match.group(int(part)) or b"" if at % 2 and part.isdigit() else part for at, part in enumerate(template))
    return b"".join(parts)
