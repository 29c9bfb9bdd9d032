"""A small schema for ONNX models: enough to look one over and edit its edges without importing `onnx`."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from google.protobuf.message_factory import GetMessageClass

from opweave.descriptors import private_pool

Outline: TypeAlias = Any
"""A message of proto/onnx_outline.proto. ONNX's own messages have the same fields, so they will do as well."""

_POOL = private_pool("opweave.runtime", "onnx_outline.desc")
OutlineModel: Any = GetMessageClass(_POOL.FindMessageTypeByName("opweave.outline.Model"))
OutlineIntegers: Any = GetMessageClass(_POOL.FindMessageTypeByName("opweave.outline.Integers"))
OutlineContent: Any = GetMessageClass(_POOL.FindMessageTypeByName("opweave.outline.Content"))


def without_unknown_fields(model: Outline) -> Outline:
    """A new message, since protobuf only frees memory together with the message that it was parsed into."""
    model.DiscardUnknownFields()
    return OutlineModel.FromString(model.SerializeToString())


def all_nodes(nodes: Outline) -> Iterator[Outline]:
    """These nodes and the nodes in their bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g.node)


def external_files(model: Outline) -> list[str]:
    """The files that hold the model's weights, relative to its folder."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    tensors = list(model.graph.initializer)
    for node in all_nodes(nodes):
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.g.initializer]
    return sorted({entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"})
