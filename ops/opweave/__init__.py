"""Load a model file and run it. docs/reference/python.md describes everything that is exported here."""

import os

# onnxruntime reads this once, as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from opweave.builder.op import multi_op, op
from opweave.builder.registry import Dialect, like, tensor
from opweave.errors import EngineError, Error, InputError, ModelError
from opweave.graph.ir import Value
from opweave.graph.types import Array, TensorSpec
from opweave.loading import load
from opweave.model import Model

__all__ = [
    "Array",
    "Dialect",
    "EngineError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "TensorSpec",
    "Value",
    "like",
    "load",
    "multi_op",
    "op",
    "tensor",
]
