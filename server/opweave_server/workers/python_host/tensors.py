"""Named tensors, Triton's numbers for their types, and the wire form of strings."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave_server.workers.python_host.errors import TritonModelException
from opweave_server.workers.tensors import Packed, pack, unpack

Array = npt.NDArray[Any]

# In the order of Triton's DataType enum, which starts at 1.
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    "TYPE_BOOL": bool,
    **{f"TYPE_{kind.upper()}{n}": np.dtype(f"{kind}{n}").type for kind in ("uint", "int") for n in (8, 16, 32, 64)},
    **{f"TYPE_FP{bits}": np.dtype(f"float{bits}").type for bits in (16, 32, 64)},
    "TYPE_STRING": np.object_,
}
_TYPES = {number: np.dtype(kind).type for number, kind in enumerate(TRITON_STRING_TO_NUMPY.values(), 1)}


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return _TYPES.get(data_type)


def numpy_to_triton_type(data_type: npt.DTypeLike) -> int | None:
    dtype = np.dtype(data_type)
    dtype = np.dtype(object) if dtype.kind == "S" else dtype
    return next((number for number, kind in _TYPES.items() if dtype == kind), None)


def serialize_byte_tensor(input_tensor: Array) -> bytes | tuple[()] | None:
    """Each element after its length. Triton gives `()` for an empty tensor, and None for one of another type."""
    if not input_tensor.size:
        return ()
    if input_tensor.dtype.kind not in "OS":
        return None
    return b"".join(len(item).to_bytes(4, "little") + item for item in _as_bytes(input_tensor))


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    data, start, items = bytes(encoded_tensor), 0, list[bytes]()
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        if end > len(data):
            raise TritonModelException(f"the bytes end in the middle of element {len(items)}")
        items.append(data[start + 4 : end])
        start = end
    return np.array(items, object)


def _as_bytes(array: Array) -> list[bytes]:
    return [bytes(item) if isinstance(item, bytes) else str(item).encode() for item in array.ravel().tolist()]


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


@dataclass
class PreferredMemory:
    """Where a caller would like the outputs of another model. They are always on the CPU."""

    preferred_memory_type: MemoryType
    preferred_device_id: int = 0


class Tensor:
    """A named NumPy array. Strings of any kind become an object array of bytes."""

    def __init__(self, name: str, numpy_array: Array) -> None:
        if not (name and isinstance(name, str)):
            raise TritonModelException(f"a tensor needs a name, not {name!r}")
        array = np.asarray(numpy_array)
        if array.dtype.kind in "OSUT":
            array = np.array(_as_bytes(array), object).reshape(array.shape)
        self._name, self._array = str(name), np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        if self._array.dtype == object:
            raise TritonModelException(f"tensor '{self._name}' holds strings, which DLPack cannot")
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        exporter: Any = tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor)
        return Tensor(name, np.from_dlpack(exporter))


@dataclass
class _Capsule:
    """NumPy only takes an object that makes a DLPack capsule, and models pass the capsule itself."""

    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def checked_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(tensors)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"expected a Tensor, not {type(tensor).__name__}")
    return tensors


def to_tensors(packed: Packed) -> list[Tensor]:
    """Copies, since the model may write to its inputs and the request may have to run again."""
    return [Tensor(name, array.copy()) for name, array in unpack(packed).items()]


def to_packed(tensors: Iterable[Tensor]) -> Packed:
    return pack({tensor.name(): tensor.as_numpy() for tensor in tensors})
