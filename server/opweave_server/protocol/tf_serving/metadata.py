"""A model's signatures, as TF Serving describes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from opweave.graph import DEFAULT_SIGNATURE, SignatureDef, SignatureTensor
from opweave_server.protocol.signature import Signature, TensorInfo
from opweave_server.protocol.tf_serving.tensors import TYPE_CODES, type_name


def signature_def_map(signature: Signature) -> dict[str, Any]:
    """A SignatureDefMap in protobuf's JSON form. A SavedModel's are as its file has them."""
    declared = {name: each.declared for name, each in signature.named.items()}
    if not declared:
        own = SignatureDef("tensorflow/serving/predict", _tensors(signature.inputs), _tensors(signature.outputs))
        declared = dict.fromkeys(filter(None, [DEFAULT_SIGNATURE, signature.file_signature]), own)
    return {
        "signature_def": {
            name: {"inputs": _described(each.inputs), "outputs": _described(each.outputs), "method_name": each.method}
            for name, each in declared.items()
        }
    }


def _tensors(infos: Sequence[TensorInfo]) -> dict[str, SignatureTensor]:
    return {info.name: SignatureTensor(info.name, TYPE_CODES[info.datatype], info.shape) for info in infos}


def _described(tensors: Mapping[str, SignatureTensor]) -> dict[str, Any]:
    def described(tensor: SignatureTensor) -> dict[str, Any]:
        sizes = [{"size": str(-1 if size is None else size), "name": ""} for size in tensor.shape or ()]
        shape = {"dim": sizes, "unknown_rank": tensor.shape is None}
        return {"dtype": type_name(tensor.dtype), "tensor_shape": shape, "name": tensor.name}

    return {key: described(tensor) for key, tensor in tensors.items()}
