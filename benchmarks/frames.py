"""A 1920x1080 frame to a normalised float32 [3, 224, 224], on one thread. From the repository's root:

    python -m benchmarks.frames

Ours is a whole `model.run` of a PRE_PROCESS op. The other side is OpenCV's `cvtColor` and `resize`, into buffers that
it keeps, and in-place NumPy. It resizes as the op does: NV12 to the nearest pixel, and RGB bilinearly.
Times are the median CPU time of alternating rounds. `peak_kb` is the most that NumPy held during one of our runs.
"""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

import opweave
from tests.support.ovx import Op, Tensor, save_onnx

WIDTH, HEIGHT, SIDE = 1920, 1080, 224
MEAN, SCALE = np.float32([123.675, 116.28, 103.53]), 1 / np.float32([58.395, 57.12, 57.375])


def median_seconds(contenders: Sequence[Callable[[], object]], rounds: int = 31, calls: int = 50) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, taken in zip(contenders, times, strict=True):
            contender()
            started = time.process_time()
            for _ in range(calls):
                contender()
            taken.append((time.process_time() - started) / calls)
    return list(map(statistics.median, times))


def ours(folder: Path, op: str, planes: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
    attributes = {"rect.width": WIDTH, "rect.height": HEIGHT, "output_attr.size": [SIDE, SIDE, 3, 1]}
    for colour, mean, scale in zip("rgb", MEAN.tolist(), SCALE.tolist(), strict=True):
        attributes |= {f"{colour}_mean": mean, f"{colour}_scale": scale}
    inputs, outputs = [Tensor(np.uint8, plane.shape) for plane in planes], [Tensor()]
    model = opweave.load(
        save_onnx(folder / f"{op}.onnx", inputs, outputs, [Op(op, inputs, outputs, attributes)]), threads=1
    )
    feeds = {f"input{index}": plane for index, plane in enumerate(planes)}
    return lambda: model.run(feeds)["output0"]


def with_opencv(frame: np.ndarray, is_nv12: bool) -> Callable[[], np.ndarray]:
    rgb, small = np.empty((HEIGHT, WIDTH, 3), np.uint8), np.empty((SIDE, SIDE, 3), np.uint8)
    result, mean, scale = np.empty((3, SIDE, SIDE), np.float32), MEAN[:, None, None], SCALE[:, None, None]

    def run() -> np.ndarray:
        source = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12, rgb) if is_nv12 else frame
        cv2.resize(source, (SIDE, SIDE), small, interpolation=cv2.INTER_NEAREST if is_nv12 else cv2.INTER_LINEAR)
        np.copyto(result, small.transpose(2, 0, 1))
        np.subtract(result, mean, out=result)
        return np.multiply(result, scale, out=result)

    return run


def peak_bytes(run: Callable[[], object]) -> int:
    tracemalloc.start()
    run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main() -> None:
    cv2.setNumThreads(1)
    rng = np.random.default_rng(0)
    nv12, rgb = (rng.integers(0, 256, shape, np.uint8) for shape in ((HEIGHT * 3 // 2, WIDTH), (HEIGHT, WIDTH, 3)))
    print(f"{'frame':6}{'ours_ms':>9}{'opencv_ms':>11}{'faster':>8}{'target':>8}{'peak_kb':>9}")
    with tempfile.TemporaryDirectory() as folder:
        for name, frame, planes, target in (
            ("NV12", nv12, [nv12[None, None, :HEIGHT], nv12[None, None, HEIGHT:]], 2),
            ("RGB", rgb, [rgb[None]], 1.5),
        ):
            run = ours(Path(folder), f"PRE_PROCESS_{name}", planes)
            own, other = median_seconds([run, with_opencv(frame, name == "NV12")])
            peak = peak_bytes(run) / 1e3
            print(f"{name:6}{own * 1e3:9.3f}{other * 1e3:11.3f}{other / own:8.2f}{target:8.1f}{peak:9.0f}")


if __name__ == "__main__":
    main()
