"""Tensor types: dtypes, shapes, quantisation, and what a model says of its inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Dim: TypeAlias = int | str | None
"""A size, the name of a free size, or a free size with no name."""
Shape: TypeAlias = tuple[Dim, ...]


@dataclass(frozen=True, eq=False)
class Quantization:
    """An integer q stands for (q - zero_point) * scale.

    Both arrays are scalars, or have the tensor's rank and broadcast against it. `zero_point` has the tensor's dtype.
    """

    scale: Array
    zero_point: Array

    @classmethod
    def of(cls, scale: npt.ArrayLike, zero_point: npt.ArrayLike, dtype: npt.DTypeLike) -> "Quantization":
        scales, zeros = np.broadcast_arrays(np.asarray(scale, np.float32), np.asarray(zero_point).astype(dtype))
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError("a quantisation scale must be positive and finite")
        if not (zeros == zero_point).all():
            raise ValueError(f"the zero point {zero_point!s} does not fit {zeros.dtype}")
        shape = () if scales.size == 1 else scales.shape
        return cls(scales.reshape(shape).copy(), zeros.reshape(shape).copy())

    @property
    def dtype(self) -> DType:
        return self.zero_point.dtype

    @property
    def axes(self) -> list[int]:
        """The axes along which the parameters vary: none for a whole tensor, one for per-channel values."""
        return [axis for axis, size in enumerate(self.scale.shape) if size != 1]


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """One input or output of a model."""

    name: str
    dtype: DType | None
    """None for an ONNX sequence or map. Text has the dtype `object`."""
    dims: Shape | None
    """The shape with the names of its free sizes, or None if even the rank is free."""
    optional: bool = False
    quantization: Quantization | None = None
    labels: tuple[str, ...] = ()
    """The names along the last axis, where the file has them: an output's classes, or an input's features."""
    aliases: tuple[str, ...] = ()
    """Other names that `Model.run` takes for it: those of a TFLite signature."""

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return None if self.dims is None else tuple(dim if isinstance(dim, int) else None for dim in self.dims)

    @property
    def scale(self) -> float | Array | None:
        return _plain(self.quantization.scale) if self.quantization else None

    @property
    def zero_point(self) -> int | Array | None:
        return _plain(self.quantization.zero_point) if self.quantization else None

    def labelled(self, labels: tuple[str, ...]) -> "TensorSpec":
        if self.dims and isinstance(self.dims[-1], int) and self.dims[-1] != len(labels):
            # Some files list their outputs in another order than their metadata does.
            return self
        # The ai.onnx.ml ops infer no shapes, but class scores are a row for each sample.
        return replace(self, labels=labels, dims=(None, len(labels)) if labels and self.dims is None else self.dims)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.dims is None or shapes_agree(self.dims, shape)


def _plain(array: Array) -> Any:
    return array if array.ndim else array.item()


def text_array(items: Sequence[bytes]) -> Array:
    """A file's strings, as text if all are UTF-8, and otherwise as the bytes that they are."""
    try:
        return np.array([item.decode() for item in items], object)
    except UnicodeDecodeError:
        return np.array(items, object)


def shapes_agree(first: Shape, second: Shape) -> bool:
    """Whether one tensor could have both shapes."""
    return len(first) == len(second) and all(
        a == b or not isinstance(a, int) or not isinstance(b, int) for a, b in zip(first, second, strict=True)
    )


def common_shape(first: Shape | None, second: Shape | None) -> Shape | None:
    """What is known of a tensor that has one shape or the other."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def refined_shape(inferred: Shape | None, declared: Shape | None) -> Shape | None:
    """An inferred shape, with its gaps filled from a declared one."""
    if inferred is None:
        return declared
    if declared is None or len(declared) != len(inferred):
        return inferred
    return tuple(b if a is None else a for a, b in zip(inferred, declared, strict=True))


def format_shape(shape: Shape | None) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def format_dtype(dtype: DType | None) -> str:
    return "non-tensor" if dtype is None else "string" if dtype.kind == "O" else dtype.name
