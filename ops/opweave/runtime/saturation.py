"""Whether this CPU's products of uint8 and int8 saturate.

Without VNNI, x86 adds each two such products in 16 bits. Trying it is surer than reading CPU flags, since it is
onnxruntime that picks the instructions.
"""

from functools import cache

import numpy as np
import onnxruntime as ort

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.protos import model_proto


@cache
def signed_weights_saturate() -> bool:
    x, weights, y = Value(np.dtype(np.uint8), name="x"), Value(np.dtype(np.int8), name="weights"), Value(name="y")
    model, _ = model_proto(Graph([x, weights], [y], [Node("", "MatMulInteger", [x, weights], [y])]), {"": 21})
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    (sums,) = session.run(None, {"x": np.full((8, 64), 255, np.uint8), "weights": np.full((64, 16), 127, np.int8)})
    return bool((sums != 64 * 255 * 127).any())
