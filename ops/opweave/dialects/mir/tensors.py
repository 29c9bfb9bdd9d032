"""MIR's edges, constants and changes of representation."""

from opweave.builder import quantization
from opweave.builder.binding import Site
from opweave.builder.registry import Dialect
from opweave.graph.ir import Value
from opweave.graph.types import Array

mir = Dialect("mir")


@mir.lowering(name="input", aliases=["output"], quantized="stored")
def edge(x: Value) -> Value:
    """An ONNX file declares its inputs and outputs, with their types and shapes, so these only mark them."""
    return x


@mir.lowering
def constant(*, value: Array) -> Array:
    return value


@mir.lowering(quantized="stored")
def quantize(x: Value, *, site: Site) -> Value:
    if site.result.quantization is None:
        raise ValueError("its result has no scale and zero point")
    return quantization.quantize(quantization.dequantize(x), site.result.quantization, "away")


@mir.lowering(quantized="stored")
def dequantize(x: Value) -> Value:
    if x.quantization is None:
        raise ValueError("its input has no scale and zero point")
    return quantization.dequantize(x)
