"""From ovxlib's description of a tensor to a Value."""

import math
from typing import Any

import numpy as np

from opweave.formats.acuity.expressions import Fields
from opweave.graph.ir import Value
from opweave.graph.types import DType, Quantization

_DTYPES = {f"VSI_NN_TYPE_{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"VSI_NN_TYPE_FLOAT{bits}": f"float{bits}" for bits in (16, 32, 64)} | {"VSI_NN_TYPE_BOOL8": "bool"}
_MOST_AXES = 8


def described(attr: Fields, type_name: Any, virtual: bool) -> Value:
    """A tensor's type and quantisation as a Value. A virtual tensor, which is an intermediate one, has no shape."""
    if type_name not in _DTYPES:
        raise ValueError(f"tensors of the type {type_name} are not supported")
    dtype, rank = np.dtype(_DTYPES[type_name]), attr.get("dim_num", 0)
    if attr["dtype"].get("fmt", 0) not in (0, "VSI_NN_DIM_FMT_NCHW", "VSI_NN_DIM_FMT_NA"):
        raise ValueError(f"the layout {attr['dtype']['fmt']} is not supported")
    shape = None if virtual else tuple(attr["size"].get(axis, 0) for axis in range(min(rank, _MOST_AXES)))[::-1]
    if shape is not None and not (0 < rank <= _MOST_AXES and all(isinstance(n, int) and n > 0 for n in shape)):
        raise ValueError(f"a tensor has {rank} axes of the sizes {list(shape[::-1])}")
    return Value(dtype, shape, quantization=_quantization(attr["dtype"], dtype, shape) if dtype.kind in "iu" else None)


def _quantization(fields: Fields, dtype: DType, shape: tuple[int, ...] | None) -> Quantization | None:
    kind = str(fields.get("qnt_type") or "NONE").removeprefix("VSI_NN_QNT_TYPE_")
    if kind == "NONE":
        return None
    if kind == "DFP":
        return Quantization.of(2.0 ** -fields.get("fl", 0), 0, dtype)
    if kind in ("AFFINE_ASYMMETRIC", "AFFINE_SYMMETRIC"):
        return Quantization.of(fields.get("scale", 0), fields.get("zero_point", 0), dtype)
    if kind not in ("AFFINE_PERCHANNEL_SYMMETRIC", "AFFINE_PERCHANNEL_ASYMMETRIC") or shape is None:
        raise ValueError(f"the quantisation {kind} is not supported{' for a virtual tensor' * (shape is None)}")
    axis = 0 if len(shape) == 1 else fields.get("channel_dim", 0)
    if not 0 <= axis < len(shape):
        raise ValueError(f"channel_dim is {axis}, and the tensor has {len(shape)} axes")
    count = shape[-1 - axis]
    scales = fields.get("scales") or []
    zeros = (kind.endswith("_ASYMMETRIC") and fields.get("zero_points")) or [0] * len(scales)
    if min(len(scales), len(zeros)) < count or fields.get("scale_dim", count) != count:
        raise ValueError(f"a tensor has {count} channels, and {fields.get('scale_dim', len(scales))} scales")
    along = [count if each == axis else 1 for each in range(len(shape))][::-1]
    return Quantization.of(np.reshape(scales[:count], along), np.reshape(zeros[:count], along), dtype)


def filled(tensor: Value, data: memoryview) -> Value:
    assert tensor.dtype is not None and tensor.shape is not None
    shape = [tensor.size(axis) for axis in range(tensor.rank)]
    if len(data) < (needed := math.prod(shape) * tensor.dtype.itemsize):
        raise ValueError(f"the tensor {tensor} needs {needed} bytes, and is given {len(data)}")
    stored = np.frombuffer(data[:needed], np.uint8 if tensor.dtype == bool else tensor.dtype).reshape(shape)
    # The offsets need not be aligned.
    tensor.const = np.require(stored, tensor.dtype, "A")
    return tensor
