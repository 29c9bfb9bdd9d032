"""TFLite's control flow and variables.

The reader has already turned each write to a variable or a table into a new value, and has inlined CALL_ONCE.
"""

from opweave.builder import control
from opweave.builder.binding import Site
from opweave.dialects.tflite.options import tflite
from opweave.graph.ir import Value


@tflite.lowering(quantized="stored")
def IF(condition: Value, *arguments: Value, then_branch: control.Body, else_branch: control.Body) -> list[Value]:
    return control.branch(condition, lambda: then_branch(*arguments), lambda: else_branch(*arguments))


@tflite.lowering(quantized="stored")
def WHILE(*initial: Value, cond: control.Body, body: control.Body, site: Site) -> list[Value]:
    return control.while_loop(site.builder, initial, cond, body)


@tflite.lowering(quantized="stored")
def STABLEHLO_COMPOSITE(*arguments: Value, decomposition: control.Body) -> list[Value]:
    """Whatever its name, a composite means its decomposition."""
    return list(decomposition(*arguments))


@tflite.lowering(aliases=["ASSIGN_VARIABLE"], quantized="stored")
def READ_VARIABLE(value: Value | None = None) -> Value:
    if value is None:
        raise ValueError("its variable has no value yet; one that only another signature sets cannot be read")
    return value


@tflite.lowering(quantized="stored")
def HASHTABLE_IMPORT(keys: Value, values: Value) -> list[Value]:
    return [keys, values]


@tflite.lowering(aliases=["HASHTABLE", "CALL_ONCE"])
def VAR_HANDLE() -> list[Value]:
    """Only an op that takes a handle as a tensor keeps one of these in the graph."""
    raise ValueError("its handle is used as a tensor")
