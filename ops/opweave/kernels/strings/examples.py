"""Parses serialised `tf.train.Example` messages into dense, sparse and ragged tensors."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from opweave.descriptors import message_classes
from opweave.graph.types import Array, DType, Shape
from opweave.kernels.indexing.ragged import sparse_rows
from opweave.kernels.limits import allowed_shape
from opweave.kernels.sequential.lod import from_lengths
from opweave.kernels.strings.elements import strings, utf8

Example: Any = message_classes("opweave.kernels.strings", "example.desc", "opweave.example")("Example")
_LISTS = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}


@dataclass(frozen=True)
class Feature:
    key: str
    dtype: DType
    shape: Shape = ()
    """Of a dense feature. If its first size is free, it is padded to the longest example."""


def parse(
    serialized: Array, *defaults: Array, sparse: Sequence[Feature], dense: Sequence[Feature], ragged: Sequence[Feature]
) -> list[Array]:
    """The indices, values and shapes of the sparse features, the dense ones, and the ragged values and row splits.

    `serialized` is a vector, or a scalar, whose results then have no axis for the examples.
    """
    if serialized.ndim > 1:
        raise ValueError(f"it takes a vector of Examples, not the shape {list(serialized.shape)}")
    try:
        examples = [Example.FromString(item).features.feature for item in utf8(serialized)]
    except DecodeError as error:
        raise ValueError("a string is not a serialised tf.train.Example") from error
    first = 1 - serialized.ndim
    listed = [_values(examples, feature) for feature in sparse]
    places = [sparse_rows(counts) for _, counts in listed]
    tensors = [_dense(examples, feature, default) for feature, default in zip(dense, defaults, strict=True)]
    rows = [_values(examples, feature) for feature in ragged]
    return [
        *(indices[:, first:] for indices, _ in places),
        *(values for values, _ in listed),
        *(shape[first:] for _, shape in places),
        *(tensor.reshape(tensor.shape[first:]) for tensor in tensors),
        *(values for values, _ in rows),
        *(from_lengths(counts) for _, counts in rows),
    ]


def _lists(examples: Sequence[Any], feature: Feature) -> list[Sequence[Any] | None]:
    """Each example's values, or None where it lacks the feature."""
    wanted, lists = _LISTS[feature.dtype.kind], []
    for example in examples:
        given = example.get(feature.key)
        kind = None if given is None else given.WhichOneof("kind")
        if kind not in (None, wanted):
            raise ValueError(f"the feature '{feature.key}' is given as {kind}, and the model takes {wanted}")
        lists.append(kind and getattr(given, kind).value)
    return lists


def _flat(lists: Sequence[Sequence[Any] | None], dtype: DType) -> Array:
    items = list(itertools.chain.from_iterable(filter(None, lists)))
    return strings(items) if dtype.hasobject else np.array(items, dtype)


def _values(examples: Sequence[Any], feature: Feature) -> tuple[Array, list[int]]:
    lists = _lists(examples, feature)
    return _flat(lists, feature.dtype), [len(values or ()) for values in lists]


def _dense(examples: Sequence[Any], feature: Feature, default: Array) -> Array:
    sizes = [size for size in feature.shape if isinstance(size, int)]
    count, lists = math.prod(sizes), _lists(examples, feature)
    padded = len(sizes) < len(feature.shape)
    for values in lists:
        if values is None and not (padded or default.size):
            raise ValueError(f"the feature '{feature.key}' is required, and an example lacks it")
        if values is not None and (len(values) % count if padded else len(values) != count):
            wanted = f"a multiple of {count}" if padded else count
            raise ValueError(f"the feature '{feature.key}' has {len(values)} values, and the model takes {wanted}")
    lengths = np.array([len(values or ()) for values in lists], np.int64)
    width = int(lengths.max(initial=0)) if padded else count
    tensor = np.empty(allowed_shape([len(lists), width]), feature.dtype)
    if default.size:
        tensor[...] = default.ravel()
    tensor[np.arange(width) < lengths[:, None]] = _flat(lists, feature.dtype)
    return tensor.reshape(len(lists), *[width // max(count, 1)] * padded, *sizes)
