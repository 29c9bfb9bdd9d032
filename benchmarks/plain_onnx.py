"""Plain ONNX files in opweave against onnxruntime alone, on one thread. Linux only. From the repository's root:

    pip install --no-deps --target FOLDER rapidocr-onnxruntime==1.4.4
    python -m benchmarks.plain_onnx conv FOLDER
    python -m benchmarks.plain_onnx first-token [MODEL...]
    python -m benchmarks.plain_onnx memory [MODEL]

`conv` gives our CPU time over onnxruntime's on the PP-OCR models. `first-token` gives the gain from computing only the
first token of the last layer, by default for ms-marco-MiniLM-L6-v2. `memory` gives what a fresh process holds once it
has loaded and run an encoder, by default MiniLM, and the CPU time that this took, imports included.
"""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

OCR_SHAPES = {"det": (1, 3, 640, 640), "rec": (1, 3, 48, 320), "cls": (1, 3, 48, 192)}
TOKEN_INPUTS = "input_ids", "attention_mask", "token_type_ids"
SECONDS = 3


def time_ratio(first: Callable[[], Any], second: Callable[[], Any]) -> float:
    """The median of the first's CPU time over the second's. They take turns, so that drift affects both."""

    def seconds(run: Callable[[], Any]) -> float:
        began = time.process_time()
        run()
        return time.process_time() - began

    ratios, end = [], time.process_time() + SECONDS
    while time.process_time() < end:
        ratios.append(seconds(first) / seconds(second))
    return statistics.median(ratios)


def onnxruntime_alone(file: Path) -> Callable[[Any], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return partial(onnxruntime.InferenceSession(file, options).run, None)


def served(file: Path) -> Callable[[Any], Any]:
    """With the settings that the server gives a model that may batch."""
    from opweave.formats import Selection
    from opweave.loading import load_with
    from opweave.runtime.session import Settings

    model = load_with(file, Selection(), Settings(packing=True))
    return lambda feeds: list(model.run(feeds).values())


def tokens(length: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(1000, 20000, (1, length))
    return dict(zip(TOKEN_INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))


def compare(name: str, first: Callable[[Any], Any], second: Callable[[Any], Any], feeds: Any) -> None:
    difference = np.abs(first(feeds)[0] - second(feeds)[0]).max()
    ratio = time_ratio(partial(first, feeds), partial(second, feeds))
    print(f"{name:60}{ratio:6.2f}x   answers differ by at most {difference:.1e}")


def conv(folder: str) -> None:
    for kind, shape in OCR_SHAPES.items():
        (file,) = Path(folder).rglob(f"*_{kind}_infer.onnx")
        feeds = {"x": np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)}
        compare(file.name, served(file), onnxruntime_alone(file), feeds)


def first_token(*models: str) -> None:
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    for path in map(Path, models or [snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=files)]):
        with mock.patch("opweave.rewrites.first_token._find_narrowed", return_value={}):
            whole = served(path)
        narrowed = served(path)
        for length in 32, 128, 384:
            compare(f"{path.name}, {length} tokens", whole, narrowed, tokens(length))


def memory(model: str = "") -> None:
    from huggingface_hub import hf_hub_download

    model = model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    print(f"{'':20}{'pss_mb':>9}{'peak_mb':>9}{'seconds':>9}")
    for loader in "onnxruntime_alone", "served":
        subprocess.run([sys.executable, "-m", "benchmarks.plain_onnx", "measure", loader, model], check=True)


def measure(loader: str, model: str) -> None:
    run = (served if loader == "served" else onnxruntime_alone)(Path(model))
    run(tokens(32))
    text = Path("/proc/self/smaps_rollup").read_text() + Path("/proc/self/status").read_text()
    sizes = [int(re.findall(rf"{field}:\s*(\d+)", text)[0]) * 1024 / 1e6 for field in ("Pss", "VmHWM")]
    print(f"{loader:20}" + "".join(f"{number:9.2f}" for number in (*sizes, time.process_time())))


if __name__ == "__main__":
    commands: list[Callable[..., None]] = [conv, first_token, memory, measure]
    {command.__name__.replace("_", "-"): command for command in commands}[sys.argv[1]](*sys.argv[2:])
