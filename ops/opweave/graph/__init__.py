"""The graph type and tensor types, and their ONNX forms.

The names below are what the server may use. The engine itself imports the modules.
"""

from opweave.graph.limits import MOST_UNSTORED_ELEMENTS
from opweave.graph.signatures import DEFAULT_SIGNATURE, SignatureDef, SignatureTensor, default_signature
from opweave.graph.types import DType, Quantization, format_dtype, format_shape, refined_shape, shapes_agree

__all__ = [
    "DEFAULT_SIGNATURE",
    "MOST_UNSTORED_ELEMENTS",
    "DType",
    "Quantization",
    "SignatureDef",
    "SignatureTensor",
    "default_signature",
    "format_dtype",
    "format_shape",
    "refined_shape",
    "shapes_agree",
]
