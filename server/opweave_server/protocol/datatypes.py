"""The protocol's 14 datatypes."""

from functools import cache

import numpy as np

from opweave.graph import DType

_NUMPY_NAMES = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": "object",
    "BF16": "bfloat16",
}
_DATATYPES = {name: datatype for datatype, name in _NUMPY_NAMES.items()}


@cache
def dtype_of(datatype: str) -> DType:
    if datatype == "BF16":
        # Importing it teaches NumPy the name. It is slow to import, so only models with the type do.
        import ml_dtypes  # noqa: F401
    return np.dtype(_NUMPY_NAMES[datatype])


@cache
def datatype_of(dtype: DType | None) -> str | None:
    """The protocol's name of a NumPy type, or None if the protocol cannot carry it."""
    return None if dtype is None else _DATATYPES.get(dtype.name)
