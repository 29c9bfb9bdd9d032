"""A JPEG to its five best labels: through the server, against Pillow and onnxruntime in a plain loop. From the root:

    python -m benchmarks.pictures [MODEL.onnx]

The default model has MobileNetV2's layers and seeded weights. One that is given must take float32 [1, 3, 224, 224].
Each side has one core and one thread, and takes one picture at a time. The server's time is what a client on another
core waits for. Times are the medians of alternating rounds, and the two sides must agree on the scores.
"""

import io
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from PIL import Image

from benchmarks.clients import server_on_its_own_core
from tests.support.models import save_text
from tests.support.pictures import CASES, saved
from tests.support.server import read_reply

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
PROCESSOR = {"image_processor_type": "ConvNextImageProcessor", "size": 224}
PROCESSOR |= {"image_mean": MEAN.tolist(), "image_std": DEVIATION.tolist()}
SIZES = [(640, 480), (1920, 1080), (4000, 3000)]
ROUNDS, CALLS = 9, 10


def save_mobilenet(file: Path) -> None:
    rng, nodes, weights = np.random.default_rng(0), [], {}

    def convolve(depth: int, out: int, side: int = 1, stride: int = 1, groups: int = 1, then: str = "Relu") -> int:
        at = len(nodes)
        weights[f"w{at}"] = rng.standard_normal((out, depth // groups, side, side), np.float32)
        weights[f"w{at}"] *= (1.5 * groups / depth / side**2) ** 0.5
        attributes = f"strides = [{stride}, {stride}], pads = {[side // 2] * 4}, group = {groups}"
        nodes.append(f"c{at} = Conv <{attributes}> (x{at}, w{at})  x{at + 1} = {then}(c{at})")
        return out

    depth = convolve(3, 32, 3, 2)
    for out, count, stride in (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        for block in range(count):
            wide = depth if out == 16 else convolve(depth, 6 * depth)
            depth = convolve(convolve(wide, wide, 3, 1 if block else stride, wide), out, then="Identity")
    weights["classes"] = rng.standard_normal((convolve(depth, 1280), 1000), np.float32) / 8
    head = f"pooled = GlobalAveragePool(x{len(nodes)})  flat = Flatten(pooled)  logits = MatMul(flat, classes)"
    graph = f"g (float[n, 3, 224, 224] x0) => (float[n, 1000] logits) {{ {' '.join(nodes)} {head} }}"
    save_text(file, graph, **weights)


def in_a_loop(model: Path) -> Callable[[bytes], list[float]]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)
    name = session.get_inputs()[0].name

    def classify(jpeg: bytes) -> list[float]:
        picture = Image.open(io.BytesIO(jpeg))
        width = int(256 * picture.width / picture.height)
        left = (width - 224) // 2
        levels = np.asarray(picture.resize((width, 256), Image.Resampling.BICUBIC).crop((left, 16, left + 224, 240)))
        pixels = ((levels / np.float32(255) - MEAN) / DEVIATION).transpose(2, 0, 1)[None]
        logits = session.run(None, {name: pixels})[0][0]
        powers = np.exp(logits - logits.max())
        return (np.sort(powers)[:-6:-1] / powers.sum()).tolist()

    return classify


def main(folder: Path) -> None:
    model = folder / "model.onnx"
    shutil.copy(sys.argv[1], model) if sys.argv[1:] else save_mobilenet(model)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    with server_on_its_own_core(f"m={model}", "--parameter", "image_head=softmax") as server:
        connection = server.connection()

        def served(jpeg: bytes) -> list[float]:
            connection.request("POST", "/models/m", jpeg)
            return [each["score"] for each in read_reply(connection).json]

        sides = [served, in_a_loop(model)]
        print("photo      server_ms  loop_ms  ratio")
        for width, height in SIZES:
            jpeg = saved(Image.open(CASES / "tall.jpg").resize((width, height)), "JPEG", quality=90)
            np.testing.assert_allclose(*(side(jpeg) for side in sides), rtol=0.02)
            times: list[list[float]] = [[], []]
            for _ in range(ROUNDS):
                for side, taken in zip(sides, times, strict=True):
                    started = time.perf_counter()
                    for _ in range(CALLS):
                        side(jpeg)
                    taken.append((time.perf_counter() - started) / CALLS * 1e3)
            ours, theirs = map(statistics.median, times)
            print(f"{f'{width}x{height}':<10} {ours:9.2f} {theirs:8.2f} {ours / theirs:6.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
