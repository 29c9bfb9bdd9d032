"""Whether this CPU's products of uint8 and int8 saturate.

Without VNNI, x86 adds each two such products in 16 bits. Trying it is surer than reading CPU flags, since it is
onnxruntime that picks the instructions.
"""

from functools import cache

import numpy as np
import onnxruntime as ort

from opweave.runtime.outline import OutlineModel
from opweave.runtime.pool import session_options

_UINT8_CODE, _INT8_CODE = 2, 3


@cache
def signed_weights_saturate() -> bool:
    model = OutlineModel(ir_version=10)
    model.opset_import.add(version=21)
    model.graph.node.add(op_type="MatMulInteger", input=["x", "weights"], output=["sums"])
    model.graph.output.add(name="sums")
    for name, code in ("x", _UINT8_CODE), ("weights", _INT8_CODE):
        model.graph.input.add(name=name).type.tensor_type.elem_type = code
    session = ort.InferenceSession(model.SerializeToString(), session_options(1), ["CPUExecutionProvider"])
    (sums,) = session.run(None, {"x": np.full((8, 64), 255, np.uint8), "weights": np.full((64, 16), 127, np.int8)})
    return bool((sums != 64 * 255 * 127).any())
