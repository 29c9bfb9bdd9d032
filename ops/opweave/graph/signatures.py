"""The signatures that a SavedModel declares, with all that TF Serving's metadata says of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opweave.graph.types import Shape

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class SignatureTensor:
    name: str
    """The tensor in TensorFlow's graph, such as `StatefulPartitionedCall:0`. Empty for a sparse or ragged one."""
    dtype: int
    """TensorFlow's number for the type."""
    shape: Shape | None


@dataclass(frozen=True)
class SignatureDef:
    """One entry point of a model. Clients name its inputs and outputs by their keys."""

    method: str
    """Such as `tensorflow/serving/predict`, `tensorflow/serving/classify` or `tensorflow/serving/regress`."""
    inputs: Mapping[str, SignatureTensor]
    outputs: Mapping[str, SignatureTensor]


def default_signature(names: Sequence[str]) -> str | None:
    """The one that a caller gets who names none."""
    return names[0] if len(names) == 1 else DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in names else None
