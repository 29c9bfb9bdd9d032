"""Holds an ONNX model against the limits, before onnxruntime or the inliner expands anything in it."""

from collections.abc import Iterator

from google.protobuf.unknown_fields import UnknownFieldSet

from opweave.errors import ModelError
from opweave.graph.limits import Claims, check_nesting
from opweave.runtime.outline import Outline, OutlineModel, all_nodes, external_files

_SPARSE_INITIALIZER_FIELD, _DEFAULT_ATTRIBUTE_FIELD = 15, 11
_TENSOR_TYPE, _GRAPH_TYPE, _SPARSE_TYPE = 4, 5, 11


def check_claims(model: Outline) -> None:
    claims = Claims()
    claims.ops(_Expansion(model).repeated_ops())
    if isinstance(model, OutlineModel):
        if not _has_unseen_tensors(model):
            return
        import onnx

        whole = onnx.ModelProto.FromString(model.SerializeToString())
        _check_tensors(whole, set(external_files(model)), claims)


class _Expansion:
    """How many ops the local functions stand for, worked out without inlining them."""

    def __init__(self, model: Outline) -> None:
        self._model = model
        self._functions: dict[tuple[str, str], list[Outline]] = {}
        for function in model.functions:
            # Overloads share a name. All are counted, which errs on the safe side.
            self._functions.setdefault((function.domain, function.name), []).extend(function.node)
        self._known: dict[tuple[str, str], tuple[int, int]] = {}
        self._open: set[tuple[str, str]] = set()

    def repeated_ops(self) -> int:
        ops, height = self._measure(self._model.graph.node, 0)
        check_nesting(height)
        return ops - len(self._model.graph.node)

    def _measure(self, nodes: Outline, depth: int) -> tuple[int, int]:
        """The ops in these nodes and below them, and the number of levels below them."""
        check_nesting(depth)
        ops, height = len(nodes), 0
        for node in nodes:
            inner = [self._measure(a.g.node, depth + 1) for a in node.attribute if a.HasField("g")]
            if self._functions and (key := (node.domain, node.op_type)) in self._functions and key not in self._open:
                if key not in self._known:
                    self._open.add(key)
                    self._known[key] = self._measure(self._functions[key], depth + 1)
                    self._open.remove(key)
                inner.append(self._known[key])
            for count, levels in inner:
                ops, height = ops + count, max(height, levels + 1)
        return ops, height


def _has_unseen_tensors(model: Outline) -> bool:
    """Whether it has tensors that the outline leaves out: sparse ones, or defaults of a function's attributes."""
    nodes = all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])
    attributes = [attribute for node in nodes for attribute in node.attribute]
    graphs = [model.graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]
    defaults = OutlineModel().graph.node.add().attribute
    for function in model.functions:
        for content in _unknown(function, _DEFAULT_ATTRIBUTE_FIELD):
            defaults.add().MergeFromString(content)
    return (
        any(attribute.type == _SPARSE_TYPE for attribute in attributes)
        or any(attribute.type in (_TENSOR_TYPE, _GRAPH_TYPE, _SPARSE_TYPE) for attribute in defaults)
        or any(_unknown(graph, _SPARSE_INITIALIZER_FIELD) for graph in graphs)
    )


def _unknown(message: Outline, number: int) -> list[bytes]:
    fields: Outline = UnknownFieldSet(message)
    return [field.data for field in fields if field.field_number == number and isinstance(field.data, bytes)]


def _check_tensors(model: Outline, checked_files: set[str], claims: Claims) -> None:
    for message in _messages(model):
        if message.DESCRIPTOR.name == "SparseTensorProto":
            claims.unstored(message.values.name, message.dims)
        elif message.DESCRIPTOR.name == "TensorProto":
            # onnxruntime would look for such a file in the working directory.
            for entry in message.external_data:
                if entry.key == "location" and entry.value not in checked_files:
                    raise unlisted_file(entry.value)


def unlisted_file(location: str) -> ModelError:
    return ModelError(f"a sparse tensor or a function's default is kept in '{location}'; save it inside the model")


def _messages(message: Outline) -> Iterator[Outline]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)
