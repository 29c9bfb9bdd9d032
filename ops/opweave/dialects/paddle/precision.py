"""Paddle-Lite's integer tensors, whose scales are attributes of the ops that read and write them.

The arithmetic between them is done in float32, as Lite adds its biases and applies its activations.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.builder.quantization import round_half_away
from opweave.graph.ir import Value

_WEIGHTS = ("Filter", "W", "Weight", "Y")


def to_steps(x: Value, largest: float) -> Value:
    return round_half_away(op.Clip(x, -largest, largest))


def to_int8(x: Value, scale: float) -> Value:
    return cast(to_steps(cast(x, np.float32) * float(1 / np.float32(scale)), 127), np.int8)


def real_inputs(given: Sequence[tuple[str, Value]], attributes: Mapping[str, Any]) -> list[tuple[str, Value]]:
    return [(slot, _real(slot, value, attributes)) for slot, value in given]


def _real(slot: str, x: Value, attributes: Mapping[str, Any]) -> Value:
    older = attributes.get("weight_scale" if slot in _WEIGHTS else "input_scale")
    given = attributes.get(f"{slot}0_scale", older)
    if given is None or x.dtype not in (np.int8, np.int16):
        return x
    scales = np.array(given, np.float32).ravel()
    if (scales == scales[0]).all():
        scales = scales[0]
    elif slot == "Filter" and "transpose" in attributes.get("kernel", ""):
        groups = attributes.get("groups", 1)
        scales = scales.reshape(groups, -1, 1, 1).repeat(x.size(0) // groups, axis=0)
    elif slot == "Filter" or len(scales) != x.size(-1) or attributes.get("transpose_Y") or attributes.get("trans_y"):
        scales = scales.reshape(-1, *[1] * (x.rank - 1))
    return cast(x, np.float32) * scales


def stored_result(result: Any, attributes: Mapping[str, Any]) -> Any:
    """Only the name of its kernel says that an op gives integers."""
    if not attributes.get("kernel", "").endswith(("/int8_out", "/int8out")):
        return result
    scales = [attributes[name] for name in ("Output0_scale", "Out0_scale", "output_scale") if name in attributes]
    if not scales:
        raise ValueError("its kernel gives int8, and it has no output scale")
    return to_int8(result, float(np.ravel(scales[0])[0]))
