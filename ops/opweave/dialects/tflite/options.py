"""What many of TFLite's ops share: the fused activation, and how weights and biases are stored."""

from typing import Annotated

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import cast, op
from opweave.builder.quantization import dequantize
from opweave.builder.registry import Dialect
from opweave.families.activations import capped_relu
from opweave.families.arithmetic import sign_bit
from opweave.families.recurrent import Activation, tanh
from opweave.graph.ir import Value
from opweave.graph.types import Quantization

tflite = Dialect("tflite")

ACTIVATIONS: dict[str, Activation] = {
    "NONE": lambda x: x,
    "RELU": op.Relu,
    "RELU_N1_TO_1": lambda x: op.Clip(x, -1, 1),
    "RELU6": lambda x: capped_relu(x, 6),
    "TANH": tanh,
    "SIGN_BIT": lambda x: cast(sign_bit(x), x.dtype),
}


def _activation(*, fused_activation_function: str = "NONE") -> Activation:
    return ACTIVATIONS[fused_activation_function]


Fused = Annotated[Activation, Group(_activation)]


def weights_for(x: Value, weights: Value) -> Value:
    """Weights as the op reads them. Beside float activations, old files keep symmetric int8 in a uint8 tensor."""
    stored = weights.stored
    if x.stored or not (stored and stored.quantization and stored.dtype == np.uint8):
        return cast(weights, np.float32) if weights.dtype == np.float16 and x.dtype == np.float32 else weights
    signed = cast(stored, np.int8)
    signed.quantization = Quantization.of(stored.quantization.scale, 0, np.int8)
    return dequantize(signed)


def bias_for(x: Value, bias: Value | None) -> Value | None:
    """A quantised op adds its bias's integers to its sums, whatever scale the file gives them."""
    if bias is None or bias.shape == (0,):
        return None
    return bias.stored if x.stored and bias.stored else bias
