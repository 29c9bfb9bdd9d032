"""Without VNNI, x86 adds each two products of uint8 and int8 in 16 bits. valgrind presents such a CPU."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

from opweave.exporting import convert
from opweave.formats import Selection
from tests.support.tflite import Op, Subgraph, Tensor, const, save

DEPTH = 64
SCRIPT = """
import sys, numpy as np, opweave, onnxruntime as ort
from opweave.runtime.saturation import signed_weights_saturate
folder = sys.argv[1]
feeds = {"x": np.full((1, 3, 3, 64), 127, np.int8)}
answers = opweave.load(folder + "/model.tflite", threads=1).run(feeds)
session = ort.InferenceSession(folder + "/plain.onnx")
plain = {"plain " + o.name: a for o, a in zip(session.get_outputs(), session.run(None, feeds))}
np.savez(folder + "/answers.npz", saturates=signed_weights_saturate(), **answers, **plain)
"""


@pytest.mark.skipif(
    os.environ.get("CI") != "true" and not (shutil.which("valgrind") and platform.machine() == "x86_64"),
    reason="needs valgrind on x86-64",
)
def test_extreme_weights_do_not_saturate_on_avx2(tmp_path):
    x = Tensor(np.int8, (1, 3, 3, DEPTH), scale=1, zero_point=-128, name="x")
    signs, step = np.int8([127, -127] * 8), {"padding": 1, "strideH": 1, "strideW": 1}
    matrix = const(np.tile(signs[:, None], DEPTH), scale=1)
    per_channel = const(np.tile(signs[:, None, None, None], (3, 3, DEPTH)), scale=[1] * 16)
    depthwise = const(np.tile(signs, (1, 3, 3, DEPTH // 16)), scale=1)

    def layer(name, inputs, terms, **options):
        # Each sum is of `terms` products of 255 and 127, which this scale makes 100 steps.
        return Op(name, inputs, [Tensor(np.int8, scale=terms * 255 * 127 / 100, name=name)], options)

    ops = [
        layer("CONV_2D", [x, per_channel], 9 * DEPTH, **step),
        layer("DEPTHWISE_CONV_2D", [x, depthwise], 9, **step),
        layer("FULLY_CONNECTED", [x, matrix], DEPTH),
        layer("BATCH_MATMUL", [x, matrix], DEPTH, adjointRhs=True),
        layer("TRANSPOSE_CONV", [const([1, 9, 9, 16]), per_channel, x], DEPTH, strideH=3, strideW=3),
    ]
    save(tmp_path / "model.tflite", Subgraph([x], [op.outputs[0] for op in ops], ops))
    convert(tmp_path / "model.tflite", tmp_path / "plain.onnx", Selection())
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", SCRIPT, tmp_path], check=True)

    answers = np.load(tmp_path / "answers.npz")
    assert answers["saturates"], "this is not the code path that saturates"
    for name in [prefix + op.name for op in ops for prefix in ("", "plain ")]:
        assert answers[name].size and (answers[name].reshape(-1, 2) == [100, -100]).all(), name
