"""Classify and Regress, which send a `tf.train.Example` for each row and get scores or one number back.

A signature whose only input is the string `inputs` takes the Examples serialised, as in TF Serving. Any other model
takes each feature as the input of that name.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweave import Array
from opweave.errors import quoted
from opweave_server.protocol import features, json_tensors
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.messages import Message, message_class
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature, TensorInfo
from opweave_server.protocol.v1_codec import read_string

_Example = message_class("Example", "opweave.example")
_FLOATS = ("FP16", "BF16", "FP32", "FP64")
MOST_CONTEXT_BYTES = 64 << 20
"""The context is copied into each Example. This is how much that may come to."""


def from_json(document: Any) -> tuple[list[Message], Message]:
    """The Examples and the context of a REST request."""
    if not isinstance(document, dict) or not isinstance(document.get("examples"), list):
        raise BadRequest("the request must be a JSON object with a list of 'examples'")
    return list(map(_example, document["examples"])), _example(document.get("context", {}))


def _example(given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadRequest(f"an example or a context must be an object of features, not {shown(given)}")
    example = _Example()
    for name, value in given.items():
        values = value if isinstance(value, list) else [value]
        kinds = set(map(type, values))
        try:
            feature = example.features.feature[name]
            if kinds & {str, dict}:
                feature.bytes_list.value.extend(read_string(name, item) for item in values)
            elif not kinds <= {int, float}:
                raise BadRequest(f"feature {shown(name)} must be a number, a string, or a list of either")
            elif kinds:
                (feature.float_list if float in kinds else feature.int64_list).value.extend(values)
        except (ValueError, OverflowError):
            raise BadRequest(f"feature {shown(name)} does not fit an Example: {shown(value)}") from None
    return example


def _takes_examples(signature: Signature) -> bool:
    return [(info.name, info.datatype) for info in signature.inputs] == [("inputs", "BYTES")]


def read_examples(request: Request, signature: Signature, examples: Sequence[Message], context: Message) -> None:
    """An example's own feature counts over the context's."""
    if not examples:
        raise BadRequest("the request has no examples")
    shared, request.inputs = context.SerializeToString(), {}
    if len(shared) * len(examples) > MOST_CONTEXT_BYTES:
        raise BadRequest(f"the context, once for each example, passes the limit of {MOST_CONTEXT_BYTES} bytes")
    if _takes_examples(signature):
        array = np.array([shared + example.SerializeToString() for example in examples], object)
        signature.add_input(request.inputs, signature.incoming("inputs", "BYTES", [len(array)]), array)
        return
    common = _features(context)
    rows = [common | _features(example) for example in examples]
    for info in signature.inputs:
        if not info.optional or any(info.name in row for row in rows):
            _read_feature(request, signature, info, rows)
    signature.check_together(request.inputs)


def _features(example: Message) -> dict[str, list[Any]]:
    listed = example.features.feature.items()
    return {name: [item for _, values in each.ListFields() for item in values.value] for name, each in listed}


def _read_feature(request: Request, signature: Signature, info: TensorInfo, rows: Sequence[Mapping[str, Any]]) -> None:
    if info.labels and info.name not in rows[0]:
        named = [{name: values[0] if len(values) == 1 else values or None for name, values in r.items()} for r in rows]
        lists = features.listed(info, named)
    elif any(info.name not in row for row in rows):
        raise BadRequest(f"an example lacks the feature '{info.name}', which is an input of model '{signature.name}'")
    else:
        lists = [row[info.name] for row in rows]
    if len(counts := set(map(len, lists))) > 1:
        raise BadRequest(f"the examples have different numbers of values for the feature '{info.name}'")
    incoming = signature.incoming(info.name, info.datatype, [len(rows), *_row_shape(info, counts.pop())])
    values = [value for listed in lists for value in listed]
    incoming.check_count(len(values))
    if any(isinstance(value, bytes) != (info.datatype == "BYTES") for value in values):
        raise incoming.error(f"is {info.datatype}, and its feature has values of another kind")
    if info.datatype == "BYTES":
        array = np.array(values, object).reshape(incoming.shape)
    else:
        array = json_tensors.read_json(incoming, values)
    signature.add_input(request.inputs, incoming, array)


def _row_shape(info: TensorInfo, count: int) -> list[int]:
    """A feature is flat, so its length can settle one free size."""
    if info.shape is None:
        return [count]
    if info.shape[1:].count(None) > 1:
        raise BadRequest(f"input '{info.name}' has the shape {info.dims}, which a flat feature does not settle")
    fixed = math.prod(size or 1 for size in info.shape[1:])
    return [count // fixed if size is None else size for size in info.shape[1:]]


def want_scores(request: Request, signature: Signature, usual: Sequence[str]) -> None:
    """Ask for the outputs that have TF Serving's usual names, or else for the only one of floats."""
    names = [info.name for info in signature.outputs if info.name in usual]
    if not names:
        names = [info.name for info in signature.outputs if info.datatype in _FLOATS]
        if len(names) != 1:
            have = quoted([info.name for info in signature.outputs])
            wanted = f"an output '{usual[0]}', or exactly one of floats"
            raise BadRequest(f"the request needs {wanted}, and model '{signature.name}' has {have}")
    request.wanted = [signature.wanted(name, {}) for name in names]


def _rows(request: Request, answers: Mapping[str, Array], info: TensorInfo) -> Array:
    array, count = answers[info.name], request.first_size()
    if array.shape[:1] != (count,) or array.ndim > 2:
        raise BadRequest(f"output '{info.name}' has shape {list(array.shape)}, not a row for each of {count} examples")
    return array if array.ndim == 2 else array[:, None]


def _numbers(request: Request, answers: Mapping[str, Array], info: TensorInfo) -> Array:
    if info.datatype not in _FLOATS:
        raise BadRequest(f"output '{info.name}' is {info.datatype}, and the request needs floats")
    return _rows(request, answers, info).astype(np.float32)


def classifications(request: Request, answers: Mapping[str, Array]) -> list[list[tuple[str, float]]]:
    """Each example's labels and scores. With no `classes`, the labels are those of the model's files, or empty."""
    scored = next((each.tensor for each in request.wanted if each.name != "classes"), None)
    named = next((each.tensor for each in request.wanted if each.name == "classes"), None)
    labels = _rows(request, answers, named) if named else None
    scores: Array = _numbers(request, answers, scored) if scored else np.zeros(answers["classes"].shape)
    if labels is None:
        known = [*(scored.labels if scored else ()), *[""] * scores.shape[1]]
        return [list(zip(known, row, strict=False)) for row in scores.tolist()]
    if labels.size != scores.size:
        raise BadRequest(f"the model gives classes {list(labels.shape)} and scores {list(scores.shape)}")
    rows = zip(json_tensors.json_data("classes", labels), scores.reshape(labels.shape).tolist(), strict=True)
    return [list(zip(map(str, texts), numbers, strict=True)) for texts, numbers in rows]


def regressions(request: Request, answers: Mapping[str, Array]) -> list[float]:
    info = request.wanted[0].tensor
    if (values := _numbers(request, answers, info)).shape[1] != 1:
        raise BadRequest(f"output '{info.name}' has {values.shape[1]} numbers for each example, and Regress gives one")
    return list(values.ravel().tolist())
