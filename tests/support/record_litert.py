"""Records LiteRT's answers to the variants, in an environment with ai-edge-litert and circle-schema:

python -m tests.support.record_litert
"""

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.support.tflite_variants import VARIANTS

KERNELS = {
    "reference": OpResolverType.BUILTIN_REF,
    "optimised": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}


def answers(variant):
    content, feeds = variant.build()
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=KERNELS[variant.kernels])
    interpreter.allocate_tensors()
    for tensor in interpreter.get_input_details():
        interpreter.set_tensor(tensor["index"], feeds[tensor["name"]])
    interpreter.invoke()
    return {tensor["name"]: interpreter.get_tensor(tensor["index"]) for tensor in interpreter.get_output_details()}


if __name__ == "__main__":
    recorded = {f"{key}/{name}": array for key, variant in VARIANTS.items() for name, array in answers(variant).items()}
    np.savez_compressed(Path(__file__).parents[1] / "cases/tflite/variants.npz", **recorded)
