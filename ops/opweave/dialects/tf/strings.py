"""TensorFlow's ops on strings."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opweave.builder.op import cast
from opweave.dialects.tf.registration import INT64, table, tf
from opweave.dialects.tf.sparse import sparse_types
from opweave.families import sizes
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.graph.types import DType
from opweave.kernels.strings import buckets, conversions, editing, splitting

Unit = Literal["BYTE", "UTF8_CHAR"]
Errors = Literal["strict", "replace", "ignore"]
_FLOAT32, _REPLACEMENT_CHARACTER = np.dtype(np.float32), 0xFFFD


def each_element(kernel: Callable[..., Any], inputs: Sequence[Value], result: Any = object, **attributes: Any) -> Value:
    """A kernel whose inputs broadcast, and whose result has the dtype `result`."""
    shapes = [x.shape for x in inputs if x.shape is not None]
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    shape = [max(column, key=lambda size: (size != 1, isinstance(size, int))) for column in columns]
    declared = typed(result, shape if len(shapes) == len(inputs) else None)
    return call(kernel, inputs, declared, rows="elementwise", **attributes)[0]


def _text(beside: Value, text: str) -> Value:
    return beside.builder.constant(np.array(text, object))


def _pattern(beside: Value, pattern: str) -> Value:
    """A pattern that is not valid fails the load."""
    editing.compiled(pattern.encode())
    return _text(beside, pattern)


def _changing_case(upper: bool) -> Callable[..., Value]:
    return lambda x, *, encoding="": each_element(editing.change_case, [x], upper=upper, unicode=bool(encoding))


def _hashed(kernel: Callable[..., Any], x: Value, count: int, **attributes: Any) -> Value:
    if count < 1:
        raise ValueError(f"it has {count} buckets")
    return each_element(kernel, [x], np.int64, count=count, **attributes)


table(
    {
        "StringLower": _changing_case(upper=False),
        "StringUpper": _changing_case(upper=True),
        "StringStrip": lambda x: each_element(editing.strip, [x]),
        "StringJoin": lambda *parts, separator="": each_element(editing.join, parts, separator=separator),
        "StringToNumber": lambda x, *, out_type=_FLOAT32: each_element(
            conversions.parsed, [x], out_type, dtype=out_type
        ),
        "StringToHashBucketFast": lambda x, *, num_buckets: _hashed(buckets.by_farmhash, x, num_buckets),
        "StringToHashBucketStrong": lambda x, *, num_buckets, key: _hashed(buckets.by_siphash, x, num_buckets, key=key),
        "StringToHashBucket": lambda x, *, num_buckets: _hashed(buckets.by_murmur, x, num_buckets),
        "EncodeBase64": lambda x, *, pad=False: each_element(conversions.to_base64, [x], pad=pad),
        "DecodeBase64": lambda x: each_element(conversions.from_base64, [x]),
        "RegexFullMatch": lambda x, pattern: call(
            editing.full_match, [x, pattern], typed(bool, x.shape), rows="n -> n"
        ),
        "StaticRegexFullMatch": lambda x, *, pattern: each_element(editing.full_match, [x, _pattern(x, pattern)], bool),
    },
    "numpy",
)


@tf(runs="numpy")
def StringLength(x: Value, *, unit: Unit = "BYTE") -> Value:
    return each_element(editing.length, [x], np.int32, characters=unit != "BYTE")


@tf(runs="numpy")
def Substr(x: Value, start: Value, length: Value, *, unit: Unit = "BYTE") -> Value:
    return each_element(editing.substring, [x, start, length], characters=unit != "BYTE")


@tf(runs="numpy")
def RegexReplace(x: Value, pattern: Value, rewrite: Value, *, replace_global: bool = True) -> Value:
    return call(editing.replace, [x, pattern, rewrite], typed(object, x.shape), rows="n -> n", every=replace_global)[0]


@tf(runs="numpy")
def StaticRegexReplace(x: Value, *, pattern: str, rewrite: str, replace_global: bool = True) -> Value:
    return each_element(editing.replace, [x, _pattern(x, pattern), _text(x, rewrite)], every=replace_global)


@tf(runs="numpy")
def AsString(
    x: Value,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: Literal["", " ", "+", "-", "0", "#"] = "",
) -> Value:
    style = "g" if shortest else "e" if scientific else "f"
    return each_element(conversions.formatted, [x], flag=fill, width=width, precision=precision, style=style)


@tf(runs="numpy")
def ReduceJoin(x: Value, axes: Value, *, keep_dims: bool = False, separator: str = "") -> Value:
    shape, rows = None, None
    if x.shape is not None and axes.const is not None:
        joined = set(map(x.axis, axes.const.ravel().tolist()))
        shape = [1 if axis in joined else size for axis, size in enumerate(x.shape) if keep_dims or axis not in joined]
        rows = None if 0 in joined else "n -> n"
    return call(
        editing.join_along, [x, axes], typed(object, shape), rows=rows, separator=separator, keep_dims=keep_dims
    )[0]


@tf(runs="numpy")
def UnsortedSegmentJoin(x: Value, ids: Value, count: Value, *, separator: str = "") -> Value:
    shape = None if x.shape is None or ids.shape is None else [sizes.single(count), *x.shape[ids.rank :]]
    return call(editing.join_segments, [x, ids, count], typed(object, shape), separator=separator)[0]


@tf(runs="numpy")
def StringSplitV2(x: Value, separator: Value, *, maxsplit: int = -1) -> list[Value]:
    return call(splitting.split, [x, separator], *sparse_types(object, 2), most=maxsplit)


@tf(runs="numpy")
def StringSplit(x: Value, delimiters: Value, *, skip_empty: bool = True) -> list[Value]:
    return call(splitting.split_at_any, [x, delimiters], *sparse_types(object, 2), skip_empty=skip_empty)


@tf(runs="numpy")
def StringNGrams(
    tokens: Value,
    splits: Value,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> list[Value]:
    return call(
        splitting.ngrams,
        [tokens, splits],
        typed(object, [None]),
        splits,
        widths=ngram_widths,
        separator=separator,
        pads=(left_pad, right_pad),
        pad_width=pad_width,
        keep_short=preserve_short_sequences,
    )


@tf("UnicodeDecode", runs="numpy")
def UnicodeDecodeWithOffsets(
    x: Value,
    *,
    input_encoding: str,
    errors: Errors = "replace",
    replacement_char: int = _REPLACEMENT_CHARACTER,
    replace_control_characters: bool = False,
    Tsplits: DType = INT64,
) -> list[Value]:
    if input_encoding.upper().replace("-", "") not in ("UTF8", "UTF16BE", "UTF16LE", "UTF32BE", "UTF32LE"):
        raise ValueError(f"its encoding {input_encoding} is not UTF-8, or UTF-16 or UTF-32 with a byte order")
    splits, points, offsets = call(
        splitting.code_points,
        [x],
        *(typed(dtype, [None]) for dtype in (np.int64, np.int32, np.int64)),
        encoding=input_encoding,
        errors=errors,
        replacement=replacement_char,
        replace_controls=replace_control_characters,
    )
    return [cast(splits, Tsplits), points, offsets]


@tf(runs="numpy")
def UnicodeEncode(
    points: Value,
    splits: Value,
    *,
    output_encoding: Literal["UTF-8", "UTF-16-BE", "UTF-32-BE"],
    errors: Errors = "replace",
    replacement_char: int = _REPLACEMENT_CHARACTER,
) -> list[Value]:
    options: dict[str, Any] = {"encoding": output_encoding, "errors": errors, "replacement": replacement_char}
    return call(splitting.from_code_points, [points, splits], typed(object, [None]), **options)


@tf("DecodePaddedRaw", runs="numpy")
def DecodeRaw(x: Value, length: Value | None = None, *, out_type: DType, little_endian: bool = True) -> list[Value]:
    count = None if length is None else sizes.quotient(sizes.single(length), out_type.itemsize)
    result = typed(out_type, None if x.shape is None else [*x.shape, count])
    rows = None if length is None else "n -> n"
    return call(conversions.from_raw, [x, length], result, rows=rows, dtype=out_type, little_endian=little_endian)


@tf(runs="numpy")
def DecodeCSV(
    x: Value,
    *defaults: Value,
    field_delim: str = ",",
    use_quote_delim: bool = True,
    na_value: str = "",
    select_cols: Sequence[int] = (),
) -> list[Value]:
    return call(
        conversions.from_csv,
        [x, *defaults],
        *(typed(default.dtype, x.shape) for default in defaults),
        rows="n -> n",
        delimiter=field_delim,
        quoted=use_quote_delim,
        missing=na_value,
        columns=list(select_cols),
    )
