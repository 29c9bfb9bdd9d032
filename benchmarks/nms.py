"""The C non-maximum suppression beside its NumPy twin and onnxruntime's op, on one thread.

python -m benchmarks.nms
"""

import timeit
from functools import partial

import numpy as np
import onnxruntime as ort

from opweave.kernels.detection.nms import suppress_in_c, suppress_in_numpy
from tests.support.models import parse

GRAPH = "g (float[1, n, 4] b, float[1, 1, n] s, int64 k, float t) => (y) { y = NonMaxSuppression(b, s, k, t) }"


def main() -> None:
    session, rng = ort.InferenceSession(parse(GRAPH).SerializeToString()), np.random.default_rng(0)
    print(f"{'boxes':>8}{'limit':>8}{'C, ms':>10}{'NumPy / C':>12}{'onnxruntime / C':>18}")
    for count, limit in (1_000, 100), (10_000, 300), (100_000, 1_000):
        corners = rng.uniform(0, 600, (count, 2))
        boxes = np.hstack([corners, corners + rng.uniform(20, 200, (count, 2))]).astype(np.float32)
        scores = rng.random(count, np.float32)
        feeds = {"b": boxes[None], "s": scores[None, None], "k": np.array(limit), "t": np.array(0.5, np.float32)}
        calls = [partial(kernel, boxes, scores, limit, 0.5, -np.inf) for kernel in (suppress_in_c, suppress_in_numpy)]
        ours, twin, runtime = (
            min(timeit.repeat(call, number=1, repeat=5)) for call in (*calls, partial(session.run, ["y"], feeds))
        )
        print(f"{count:8}{limit:8}{ours * 1e3:10.3f}{twin / ours:12.1f}{runtime / ours:18.1f}")


if __name__ == "__main__":
    main()
