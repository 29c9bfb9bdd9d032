"""TF Serving does not hold a request against its signature, so its clients send a flat list where that has [n, 1]."""

from opweave import Array
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature, TensorInfo


def shape_taken(request: Request, signature: Signature, info: TensorInfo, shape: list[int]) -> list[int]:
    """A SavedModel takes such a list as its one column."""
    if signature.named and len(shape) == 1 and info.shape and info.shape[1:] == (1,):
        request.is_flat = True
        return [*shape, 1]
    return shape


def as_answered(request: Request, array: Array) -> Array:
    return array[:, 0] if request.is_flat and array.shape[1:] == (1,) else array
