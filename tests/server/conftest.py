import numpy as np
import onnx
import pytest

from tests.support.models import annotate, parse, save_text
from tests.support.server import PLUGIN, ROOT, Server

ONNX_TYPES = {
    "FP16": "float16",
    "FP32": "float",
    "FP64": "double",
    "BYTES": "string",
    "BF16": "bfloat16",
    "BOOL": "bool",
}
ONNX_TYPES |= {f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}


@pytest.fixture(params=["http", "grpc"])
def transport(request):
    return request.param


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The samples, an echo model for each datatype, and a few others."""
    root = tmp_path_factory.mktemp("repository")
    for datatype, name in ONNX_TYPES.items():
        save_text(root / f"{datatype}.onnx", f"g ({name}[] x) => ({name}[] y) {{ y = Identity(x) }}")
    save_text(root / "any_bytes.onnxtxt", "g (string[n] x) => (y) { y = test.reversed_view(x) }")
    pair = "g (float[n, 3] a, float[n, 3] b) => (float[n, 3] sum, float[n, 3] gap) { sum = Add(a, b)  gap = Sub(a, b) }"
    save_text(root / "pair/3/model.onnx", pair)
    save_text(root / "pair/2/model.onnx", pair.replace("Add", "Mul"))
    (root / "pair/config.pbtxt").write_text(
        'max_batch_size: 4\noutput [{ name: "sum" label_filename: "labels.txt" }, { name: "gap" }]'
    )
    (root / "pair/labels.txt").write_bytes("\ufeffä\r\nb\r\n".encode())
    save_text(root / "mein modell ü.ONNX", "g (float[1] x) => (float[1] y) { y = Neg(x) }")
    quantized = parse("g (int8[n, 2] x) => (int8[n, 2] y) { y = mir.add(x, x) }")
    annotate(quantized.graph, "x", 0.5, np.int8(-3))
    annotate(quantized.graph, "y", 0.25, np.int8(10))
    onnx.save(quantized, root / "quantized.onnx")
    (root / "broken.onnx").write_bytes((root / "FP32.onnx").read_bytes()[:30])
    with Server(root, ROOT / "models", *PLUGIN, "--max-request-bytes", "16MB") as running:
        yield running
