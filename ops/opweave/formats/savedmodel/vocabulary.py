"""Reads the text file that `InitializeTableFromTextFile` fills a table from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opweave.errors import ModelError, one_line
from opweave.graph.types import Array, DType, text_array

_LINE_NUMBER, _WHOLE_LINE = -1, -2


def read_vocabulary(file: Path, options: Mapping[str, Any], key_type: DType, value_type: DType) -> tuple[Array, Array]:
    """The keys and the values. `options` are the op's attributes."""
    # TensorFlow drops every carriage return, wherever it is.
    content = file.read_bytes().replace(b"\r", b"")
    lines = content.removesuffix(b"\n").split(b"\n") if content else []
    if (count := options.get("vocab_size", -1)) >= 0:
        if len(lines) < count:
            raise ModelError(f"{file} is truncated: it has {len(lines)} lines, and its table takes {count}")
        lines = lines[:count]
    if b"" in lines:
        raise ModelError(f"{file} is damaged: line {lines.index(b'') + 1} is empty")
    try:
        keys = _column(lines, options["key_index"], key_type, options)
        return keys, _column(lines, options["value_index"], value_type, options)
    except (ValueError, OverflowError) as error:
        raise ModelError(f"{file} is damaged: {one_line(error)[:200]}") from error


def _column(lines: Sequence[bytes], index: int, dtype: DType, options: Mapping[str, Any]) -> Array:
    if index == _LINE_NUMBER:
        return np.arange(len(lines), dtype=np.int64) + int(options.get("offset", 0))
    if index != _WHOLE_LINE:
        rows = [line.split(options.get("delimiter", "\t").encode()) for line in lines]
        if short := [number for number, row in enumerate(rows, 1) if len(row) <= index]:
            raise ValueError(f"line {short[0]} has no column {index}")
        lines = [row[index] for row in rows]
    return text_array(lines) if dtype.hasobject else np.array([*map(float if dtype.kind == "f" else int, lines)], dtype)
