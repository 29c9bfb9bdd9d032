"""Any standard op as onnx's own NumPy implementation has it: the last resort for a type that onnxruntime lacks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from opweave.errors import ModelError
from opweave.graph.ir import Kernel, Node
from opweave.graph.protos import lone_node_graph, model_proto
from opweave.graph.types import Array, DType


class Erf(OpRun):
    """onnx's own Erf works in float32."""

    def _run(self, x: Array) -> tuple[Array]:
        return (np.vectorize(math.erf, [x.dtype])(x),)


def reference_kernel(node: Node, opsets: Mapping[str, int]) -> Kernel:
    model = model_proto(lone_node_graph(node), opsets)[0].SerializeToString()
    try:
        evaluator = ReferenceEvaluator(onnx.load_from_string(model), new_ops=[Erf])
    except NotImplementedError as error:
        raise ModelError(f"{node.label}: there is no kernel for {node.op} on {node.reads()}") from error

    def run(*inputs: Any) -> list[Any]:
        feeds = {f"i{index}": array for index, array in enumerate(inputs) if array is not None}
        results = iter(evaluator.run(None, feeds))
        return [value and _as_type(next(results), value.dtype) for value in node.outputs]

    return Kernel(run)


def _as_type(result: Any, dtype: DType | None) -> Any:
    return result if dtype is None else np.asarray(result, dtype)
