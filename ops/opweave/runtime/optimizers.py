"""The optimisers and defaults of onnxruntime that we turn off, each with its fault as of version 1.32.

tests/engine/rewrites/test_workarounds.py fails when such a fault is gone.
"""

from opweave.graph.ir import Graph, Value
from opweave.runtime.saturation import signed_weights_saturate

# Its kernel takes four times as long as the Add and LayerNormalization that it replaces.
SLOWER_ON_CPU = ("SkipLayerNormFusion",)
# A lowered model must round where its source framework does, and nowhere else.
LOWERED_CONFIG = {
    # By default a float product with quantised weights would quantise the floats as well.
    "session.qdq_matmulnbits_accuracy_level": "1",
    # It would merge two roundings into one at a scale of its own.
    "session.disable_double_qdq_remover": "1",
}
# onnxruntime may fold these away, or move them out from between a Transpose and a MatMul.
_TRANSPARENT = ("Identity", "Cast", "Mul", "Div", "Dropout", "Transpose")


def unsafe_optimizers(graph: Graph, lowered: bool) -> list[str]:
    """The optimisers that would give this graph wrong answers."""
    unsafe = []
    if _may_multiply_transposed_by_vector(graph):
        # If the right operand is a vector, the fused kernel reads the left one as if it had been reshaped instead.
        unsafe.append("MatmulTransposeFusion")
    if lowered or any(node.bodies for node in graph.nodes):
        # It aborts the process on a tensor that a body reads. In a lowered graph, `keep_integers` does its work.
        unsafe.append("QDQPropagationTransformer")
    if lowered or (any(node.op == "DequantizeLinear" for node in graph.walk()) and signed_weights_saturate()):
        # It rounds the float weights of a layer that lies between quantised tensors, to int8, which may saturate.
        unsafe.append("WeightBiasQuantization")
    return unsafe


def _may_multiply_transposed_by_vector(graph: Graph) -> bool:
    transposed: set[Value] = set()
    for node in graph.walk():
        right = node.inputs[-1] if node.op == "MatMul" and transposed.intersection(node.inputs[:1]) else None
        if right and len(right.shape or ()) < 2:
            return True
        perm = node.attributes.get("perm")
        moves_last_axis = node.op == "Transpose" and not (isinstance(perm, list) and perm[-1:] == [len(perm) - 1])
        if moves_last_axis or (node.op in _TRANSPARENT and transposed.intersection(node.inputs)):
            transposed.update(node.results)
    return False
