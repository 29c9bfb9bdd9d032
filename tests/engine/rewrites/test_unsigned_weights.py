"""No product of 8-bit integers saturates, whatever its form. The sums are worked out by hand."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import opweave
from opweave.formats import ONNX, Selection
from opweave.rewrites.quantized.saturation import make_weights_unsigned
from opweave.runtime.saturation import signed_weights_saturate
from tests.support.models import parse, save_text
from tests.support.saturating import wrong_forms

DEPTH, SIGNS = 64, np.int8([1, -1] * 8)
SUM = DEPTH * 255 * 127
MATRIX = np.tile(SIGNS * 127, (DEPTH, 1))
KERNEL = MATRIX.T[:, :, None, None].copy()
ROWS, IMAGE = np.full((8, DEPTH), 255, np.uint8), np.full((1, DEPTH, 4, 4), 255, np.uint8)
NUMBERS = {
    "one": np.float32(1),
    "ones": np.ones(16, np.float32),
    "step": np.float32(SUM / 100),
    "u0": np.uint8(0),
    "u128": np.uint8(128),
    "s0": np.int8(0),
    "zeros": np.zeros(16, np.int8),
    "lowest": np.int8(-128),
}
SIGNED = "f = Cast <to = 1> (x)  s = QuantizeLinear(f, one, lowest)"
ROUNDED = "q = QuantizeLinear(p, step, u128)  y = DequantizeLinear(q, step, u128)"
AS_REAL = "y = DequantizeLinear(q, step, u128)"
REAL_X = "a = DequantizeLinear(x, one, u0)"
# The nodes from x and w to the sums y. A form with `Conv` in it takes an image.
FORMS = {
    "MatMulInteger": "y = MatMulInteger(x, w)",
    "zero_points": "y = MatMulInteger(x, w, u0, zeros)",
    "moved": "t = Transpose(w)  v = Transpose(t)  y = MatMulInteger(x, v)",
    "ConvInteger": "y = ConvInteger(x, w)",
    "QLinearMatMul": f"q = QLinearMatMul(x, one, u0, w, one, s0, step, u128)  {AS_REAL}",
    "QLinearConv": f"q = QLinearConv(x, one, u0, w, ones, zeros, step, u128)  {AS_REAL}",
    "QGemm": "y = com.microsoft.QGemm(x, one, u0, w, one, s0)",
    "MatMulIntegerToFloat": "y = com.microsoft.MatMulIntegerToFloat(x, w, one, ones)",
    "DynamicQuantizeMatMul": "f = Cast <to = 1> (x)  y = com.microsoft.DynamicQuantizeMatMul(f, w, ones)",
    "dynamic": """f = Cast <to = 1> (x)  q, s, z = DynamicQuantizeLinear(f)  i = MatMulInteger(q, w, z, s0)
        c = Cast <to = 1> (i)  m = Mul(s, one)  y = Mul(c, m)""",
    "QDQ_MatMul": f"{REAL_X}  b = DequantizeLinear(w, one, s0)  p = MatMul(a, b)  {ROUNDED}",
    "QDQ_to_float": f"{REAL_X}  b = DequantizeLinear(w, one)  y = MatMul(a, b)",
    "QDQ_Gemm": f"{REAL_X}  b = DequantizeLinear(w, ones, zeros)  p = Gemm(a, b)  {ROUNDED}",
    "QDQ_Conv": f"{REAL_X}  b = DequantizeLinear <axis = 0> (w, ones)  p = Conv(a, b)  {ROUNDED}",
    "QDQ_signed_Conv": f"""{SIGNED}  a = DequantizeLinear(s, one, lowest)  b = DequantizeLinear(w, one, s0)
        p = Conv(a, b)  q = QuantizeLinear(p, step, s0)  y = DequantizeLinear(q, step, s0)""",
    "trained_Conv": f"""{REAL_X}  f = Cast <to = 1> (w)  k = QuantizeLinear(f, one, s0)
        b = DequantizeLinear(k, one, s0)  p = Conv(a, b)  {ROUNDED}""",
    "float_weights_Conv": f"{REAL_X}  b = Cast <to = 1> (w)  p = Conv(a, b)  {ROUNDED}",
    "signed_MatMulInteger": f"{SIGNED}  y = MatMulInteger(s, w, lowest)",
    "signed_ConvInteger": f"{SIGNED}  y = ConvInteger(s, w, lowest)",
    "signed_QLinearConv": f"""{SIGNED}  q = QLinearConv(s, one, lowest, w, one, s0, step, s0)
        y = DequantizeLinear(q, step, s0)""",
    "signed_QLinearMatMul": f"""{SIGNED}  q = QLinearMatMul(s, one, lowest, w, one, s0, step, s0)
        y = DequantizeLinear(q, step, s0)""",
    "weights_only": "a = Cast <to = 1> (x)  b = DequantizeLinear(w, one, s0)  y = MatMul(a, b)",
    "untyped": "f = Cast <to = 1> (w)  v = com.microsoft.QuantizeLinear(f, one, s0)  y = MatMulInteger(x, v)",
    "body": """m = ReduceMax <keepdims = 0> (x)  c = Cast <to = 9> (m)  y = If(c) <
        then_branch = t () => (int32[8, 16] a) { a = MatMulInteger(x, w) },
        else_branch = e () => (int32[8, 16] b) { b = MatMulInteger(x, w, u128) }>""",
}


def save_form(folder, name, fed, lowered=False):
    """`fed` names those of x and w that arrive at run time."""
    x, w = (IMAGE, KERNEL) if "Conv" in name else (ROWS, MATRIX)
    arrays = {"x": x, "w": w}
    nodes = FORMS[name] + "  unused = mir.abs(one)" * lowered
    model = parse(f"g () => (y) {{ {nodes} }}", **NUMBERS, **{key: arrays[key] for key in arrays if key not in fed})
    for key in fed:
        code = helper.np_dtype_to_tensor_dtype(arrays[key].dtype)
        model.graph.input.append(helper.make_tensor_value_info(key, code, arrays[key].shape))
    onnx.save(model, folder / f"{name}-{fed}.onnx")
    want = SUM * np.int64(SIGNS[:, None, None] if "Conv" in name else SIGNS)
    np.savez(folder / f"{name}-{fed}.npz", y=want, **{key: arrays[key] for key in fed})


@pytest.mark.parametrize("lowered", [False, True], ids=["plain", "lowered"])
@pytest.mark.parametrize("name", FORMS)
def test_sums_are_exact(tmp_path, name, lowered):
    for fed in "x", "xw", "":
        save_form(tmp_path, name, fed, lowered)
    assert list(wrong_forms(tmp_path)) == []


@pytest.mark.skipif(
    signed_weights_saturate()
    or (os.environ.get("CI") != "true" and not (shutil.which("valgrind") and platform.machine() == "x86_64")),
    reason="needs valgrind on x86-64, and adds nothing on a CPU that saturates by itself",
)
def test_sums_are_exact_without_vnni(tmp_path):
    """valgrind presents such a CPU. If onnxruntime stops saturating there, `make_weights_unsigned` can go."""
    for name in FORMS.keys() - {"untyped"}:
        save_form(tmp_path, name, "x")
        save_form(tmp_path, name, "xw")
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-m", "tests.support.saturating", tmp_path]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3]) == "True\n"


def test_an_lstm_and_attention_with_quantised_weights(tmp_path):
    """Each equals the same op with uint8 weights that stand for the same numbers."""
    text = """g (float[2, 1, 64] x) => (h, y) {
        h = com.microsoft.DynamicQuantizeLSTM <hidden_size = 4> (x, w, r, "", "", "", "", "", tiny, z, tiny, z)
        q = QuantizeLinear(x, step, u0)
        y = com.microsoft.QAttention <num_heads = 1> (q, three, bias, step, tiny, "", u0, z)
    }"""
    numbers = {"tiny": np.float32([1e-4]), "step": np.float32(1 / 255), "u0": np.uint8(0), "bias": np.zeros(48, "f")}
    signed = {"w": MATRIX[None], "r": np.ones((1, 4, 16), np.int8), "three": np.tile(MATRIX, 3), "z": np.int8([0])}
    unsigned = {name: np.uint8(array + np.int16(128)) for name, array in signed.items()}
    got, want = (
        opweave.load(save_text(tmp_path / "m.onnx", text, **numbers, **weights)).run({"x": np.ones((2, 1, 64), "f")})
        for weights in (signed, unsigned)
    )
    assert want["y"].ravel() == pytest.approx(np.tile(SIGNS, 2) * 64 * 127e-4)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-5)


@pytest.mark.parametrize(("largest", "dtype"), [(64, np.int8), (65, np.uint8)])
def test_weights_of_seven_bits_keep_the_faster_kernel(tmp_path, largest, dtype):
    text = "g (uint8[8, 64] x) => (y) { y = MatMulInteger(x, w) }"
    file = save_text(tmp_path / "m.onnx", text, w=np.tile(SIGNS * largest, (DEPTH, 1)))
    make_weights_unsigned(graph := ONNX.read(file, Selection()).graph)
    assert graph.nodes[0].inputs[1].dtype == dtype
    assert (opweave.load(file).run({"x": ROWS})["y"] == np.int64(SIGNS) * largest * 255 * DEPTH).all()
