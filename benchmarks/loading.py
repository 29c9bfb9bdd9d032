"""Load time and memory of models, each in a fresh process. Linux only. From the repository's root:

    python -m benchmarks.loading [MODEL...]
    python -m benchmarks.loading --tensorflow PYTHON_WITH_TENSORFLOW

With no model it writes 4 MB TFLite conv nets with float32, float16 and int8 weights. With --tensorflow it saves a dense
and a convolutional Keras model of 100 MB.
`seconds` is the CPU time of a process's first `opweave.load`, with the imports that it triggers. `peak_mb` is how far
loading raises the peak of resident memory once those imports are done, and `ort_mb` is the same for onnxruntime alone
on the converted model. `extra` is their difference over the file's size.
"""

import re
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import onnxruntime

import opweave

MEGABYTE = 1e6
_SAVE_KERAS = """
import sys, keras
dense = [keras.Input([1024]), *(keras.layers.Dense(1024, "relu") for _ in range(24))]
block = lambda: [keras.layers.Conv2D(256, 3, padding="same"), keras.layers.BatchNormalization(), keras.layers.ReLU()]
conv = [keras.Input([16, 16, 256]), *(layer for _ in range(42) for layer in block())]
for name, layers in ("dense", dense), ("conv", conv):
    keras.Sequential(layers).export(f"{sys.argv[1]}/{name}", verbose=False)
"""


def write_net(file: Path, dtype: type) -> Path:
    from tests.support.tflite import Op, Subgraph, Tensor, const, save

    rng, ops, quantized = np.random.default_rng(0), [], dtype is np.int8
    kind = {"dtype": np.int8, "scale": 0.1} if quantized else {}
    first = x = Tensor(shape=(1, 16, 16, 64), **kind)
    for _ in range(round(4 * MEGABYTE / (64 * 9 * 64 * np.dtype(dtype).itemsize))):
        scale = rng.uniform(0.001, 0.002, 64) if quantized else None
        weights = const(rng.uniform(-99, 99, (64, 3, 3, 64)).astype(dtype), scale=scale)
        if dtype is np.float16:
            ops.append(Op("DEQUANTIZE", [weights], [weights := Tensor()]))
        ops.append(Op("CONV_2D", [x, weights], [x := Tensor(**kind)], {"strideH": 1, "strideW": 1}))
    saved: Path = save(file, Subgraph([first], [x], ops))
    return saved


def memory(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / MEGABYTE


def measure(what: str, file: str) -> float:
    if what == "seconds":
        began = time.process_time()
        opweave.load(file, threads=1)
        return time.process_time() - began
    if what == "alone":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        before = memory("VmRSS")
        onnxruntime.InferenceSession(file, options)
        return memory("VmHWM") - before
    unimported = memory("VmRSS")
    for module in "loading.lowered", "loading.lowering", "formats.tflite", "dialects.tflite", "dialects.tf":
        import_module(f"opweave.{module}")
    import_module("onnx.defs").get_all_schemas()
    before = memory("VmRSS")
    if what == "imports":
        return before - unimported
    opweave.load(file, threads=1)
    return memory("VmHWM") - before


def in_fresh_process(what: str, file: Path) -> float:
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.loading", "--measure", what, file]))


def main(models: list[Path], scratch: Path) -> None:
    from opweave.exporting import convert
    from opweave.formats import Selection

    dtypes = np.float32, np.float16, np.int8
    print(f"{'model':40}{'file_mb':>9}{'seconds':>9}{'peak_mb':>9}{'ort_mb':>9}{'extra':>9}")
    for file in models or [write_net(scratch / f"{dtype.__name__}.tflite", dtype) for dtype in dtypes]:
        size, peak = (
            sum(path.stat().st_size for path in (file, *file.rglob("*"))) / MEGABYTE,
            in_fresh_process("peak", file),
        )
        seconds = min(in_fresh_process("seconds", file) for _ in range(3))
        try:
            convert(file, scratch / "plain.onnx", Selection())
            alone = in_fresh_process("alone", scratch / "plain.onnx")
        except opweave.ModelError:
            alone = float("nan")
        print(f"{file.name:40}" + "".join(f"{n:9.2f}" for n in (size, seconds, peak, alone, (peak - alone) / size)))
    print(f"The imports, once for each process, take {in_fresh_process('imports', file):.0f} MB more.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(measure(*sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            models = list(map(Path, sys.argv[1:]))
            if sys.argv[1:2] == ["--tensorflow"]:
                subprocess.run([sys.argv[2], "-c", _SAVE_KERAS, folder], check=True)
                models = sorted(Path(folder).iterdir())
            main(models, Path(folder))
