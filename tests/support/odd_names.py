"""Models whose names would be markup, shell syntax, labels or lines of a log, if taken for more than text."""

import os

import onnx

from tests.support.models import parse
from tests.support.server import adder

MODEL = "<img src=x onerror=alert(1)> \"é\"} 1\n'$(touch odd)' \\ #?&%41"
TENSOR = "<b>x</b>\n'; touch odd; '\"\x1b[2J"
BROKEN = "<u>broken"
FORGED = 'a"}\n2030-01-01 00:00:00 ERROR forged \x1b[31m\u2028\x9b'


def write_odd_models(root):
    """MODEL adds 1 to TENSOR. BROKEN fails to load, with markup in its reason. Another's name is not UTF-8."""
    model = parse(adder(1))
    onnx.save(model, root / os.fsdecode(b"latin\xe9.onnx"))
    model.graph.input[0].name = model.graph.node[0].input[0] = TENSOR
    model.graph.output[0].name = model.graph.node[0].output[0] = "<i>y</i>"
    onnx.save(model, root / f"{MODEL}.onnx")
    model.graph.node[0].op_type = "<script>alert(2)</script>"
    onnx.save(model, root / f"{BROKEN}.onnx")
    return root
