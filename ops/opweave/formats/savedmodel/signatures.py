"""Reads a SavedModel's signatures, and finds those that compute the same."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opweave.errors import ModelError
from opweave.formats.graphdef.schema import functions_of, shape_of, tensor_name
from opweave.formats.savedmodel.files import serving_meta_graph
from opweave.formats.savedmodel.reach import needed_nodes
from opweave.graph.limits import check_nesting
from opweave.graph.signatures import SignatureDef, SignatureTensor

INIT_SIGNATURE, _TRAIN_SIGNATURE = "__saved_model_init_op", "__saved_model_train_op"


def signatures_of(meta_graph: Any) -> dict[str, SignatureDef]:
    signatures = {
        name: SignatureDef(given.method_name, _tensors(given.inputs), _tensors(given.outputs))
        for name, given in sorted(meta_graph.signature_def.items())
        if name not in (INIT_SIGNATURE, _TRAIN_SIGNATURE)
    }
    if not signatures:
        raise ModelError("it has no signature; save it with `tf.saved_model.save(model, folder, signatures=function)`")
    return signatures


def _tensors(infos: Mapping[str, Any]) -> dict[str, SignatureTensor]:
    def tensor(info: Any) -> SignatureTensor:
        shape = shape_of(info.tensor_shape) if info.HasField("tensor_shape") else None
        return SignatureTensor(info.name, info.dtype, shape)

    return {key: tensor(info) for key, info in sorted(infos.items())}


def read_signatures(file: Path) -> list[dict[str, SignatureDef]]:
    """A model's signatures, grouped by what they compute, so that a server need only load one of each group.

    Keras 3 exports each model twice, as `serve` and `serving_default`, and an Estimator its default head too.
    """
    meta_graph, groups = serving_meta_graph(file), dict[bytes, dict[str, SignatureDef]]()
    signatures, digests = signatures_of(meta_graph), _Digests(meta_graph.graph_def)
    for name, signature in signatures.items():
        defaults = sorted((k, each.SerializeToString()) for k, each in meta_graph.signature_def[name].defaults.items())
        digest = _digest(digests.of_signature(signature), defaults) if len(signatures) > 1 else b""
        groups.setdefault(digest, {})[name] = signature
    return list(groups.values())


class _Digests:
    """Hashes what a tensor computes, leaving out the names that differ between two copies of a function."""

    def __init__(self, graph: Any) -> None:
        self._nodes = {node.name: node for node in graph.node}
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._known: dict[str, bytes] = {}

    def of_signature(self, signature: SignatureDef) -> bytes:
        fed = {tensor_name(each.name): (key, each.dtype, each.shape) for key, each in signature.inputs.items()}
        results = self._of_tensors(self._nodes, [each.name for each in signature.outputs.values()], fed, depth=0)
        return _digest(list(fed.values()), list(signature.outputs), results)

    def _of_function(self, name: str, depth: int) -> bytes:
        check_nesting(depth)
        if name not in self._known and (function := self._functions.get(name)):
            fed = {argument.name: at for at, argument in enumerate(function.signature.input_arg)}
            nodes = {node.name: node for node in function.node_def}
            results = [function.ret[result.name] for result in function.signature.output_arg]
            # Every node counts, since one that no result needs may be a check.
            self._known[name] = self._of_tensors(nodes, [*results, *nodes], fed, depth)
        return self._known.get(name, name.encode())

    def _of_tensors(self, nodes: Mapping[str, Any], names: Sequence[str], fed: Mapping[str, Any], depth: int) -> bytes:
        done: dict[str, bytes] = {}

        def tensor(name: str) -> object:
            maker, *path = tensor_name(name.removeprefix("^")).split(":")
            return name[:1] == "^", fed.get(tensor_name(name.removeprefix("^")), (done.get(maker, maker), path))

        for node in needed_nodes(nodes, names, fed):
            calls = {key: self._of_function(name, depth + 1) for key, name in sorted(functions_of(node).items())}
            attributes = [
                (key, hashlib.sha256(value.SerializeToString()).digest())
                for key, value in sorted(node.attr.items())
                if not (key.startswith("_") or value.HasField("func") or value.list.func)
            ]
            # Copies share the nodes of the main graph, such as its variables, but for the call that each starts with.
            own = "" if depth or node.op.endswith("PartitionedCall") else node.name
            done[node.name] = _digest(node.op, own, attributes, calls, list(map(tensor, node.input)))
        return _digest(list(map(tensor, names)))


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
