"""Non-maximum suppression: the C kernel against its twin, and both against onnxruntime's own op."""

import os
import sys
import threading

import numpy as np
import pytest

import opweave
from opweave.kernels import HAS_C
from opweave.kernels.detection import nms
from tests.support.models import assert_same, onnxruntime_answers, parse

needs_c = pytest.mark.skipif(not HAS_C and not os.environ.get("CI"), reason="installed without a compiler")


def scene(count, dtype=np.float32, seed=0):
    """Boxes on a coarse grid, so that ties, flipped corners and empty boxes all occur."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 40, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(-8, 9, (count, 2))]) / 3
    return boxes.astype(dtype), (rng.integers(-5, 50, count) / 50).astype(dtype)


@needs_c
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 65, 1000])
def test_c_equals_numpy(dtype, count):
    boxes, scores = scene(count, dtype)
    if count > 32:
        boxes[:4] = [[np.nan, 0, 5, 5], [0, 0, 5, np.nan], [0, 0, np.inf, 5], [-np.inf, 1, np.inf, 1]]
        scores[:7] = [2, 2, 2, 2, np.nan, np.inf, -np.inf]
    for limit in 0, min(5, count), count:
        for thresholds in (0.5, -np.inf), (0, 0.2), (0.1, 0), (1, -1):
            arguments = (boxes, scores, limit, *thresholds)
            assert_same(nms.suppress_in_c(*arguments), nms.suppress_in_numpy(*arguments))


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_onnxruntime(load_text, seed):
    boxes, scores = scene(400, seed=seed)
    reference = parse("""g (float[1, n, 4] b, float[1, 1, n] s) => (y)
        <int64 limit = {150}, float iou = {0.31}, float least = {0.1}>
        { y = NonMaxSuppression(b, s, limit, iou, least) }""")
    want = onnxruntime_answers(reference, {"b": boxes[None], "s": scores[None, None]})["y"][:, 2]
    model = load_text("""g (float[n, 4] b, float[n] s) => (y) {
        y = nd4j.non_max_suppression_v3 <iargs = [150], targs = [0.31, 0.1]> (b, s)
    }""")
    assert_same(model.run({"b": np.asfortranarray(boxes), "s": scores})["y"], want.astype(np.int32))
    assert_same(nms.suppress_in_numpy(boxes, scores, 150, 0.31, 0.1), want)


@needs_c
def test_the_gil_is_released():
    boxes, scores = scene(20_000)
    picked, entering = np.full(len(scores), -1), threading.Event()
    # With switching off, this thread runs again only when the other one gives up the GIL or ends.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        returned = []

        def call():
            entering.set()
            returned.append(nms._native.non_max_suppression(boxes, scores, 1, -1, picked))

        worker = threading.Thread(target=call)
        worker.start()
        entering.wait()
        ran_meanwhile = not returned
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile and returned == [len(scores)]


@needs_c
def test_the_c_function_checks_its_own_arguments():
    boxes, scores = scene(4)
    picked = np.empty(4, np.int64)
    for wrong in [
        (boxes[:3], scores, picked),
        (boxes[:, :2].copy(), scores, picked),
        (boxes, scores.astype(float), picked),
        (boxes[::-1], scores, picked),
        (boxes, scores, picked.astype(np.int32)),
    ]:
        with pytest.raises(ValueError):
            nms._native.non_max_suppression(*wrong[:2], 0.5, 0, wrong[2])


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"s": [1, 2]}, r"scores \[N\]"), ({"k": -1}, "negative"), ({"t": 1.5}, r"outside \[0, 1\]")],
)
def test_bad_values_name_the_node(load_text, change, cause):
    model = load_text(
        "g (float[n, 4] b, float[m] s, int32 k, float t) => (y) { y = nd4j.non_max_suppression_v3(b, s, k, t) }"
    )
    with pytest.raises(opweave.InputError, match=rf"non_max_suppression_v3 \(node 'y'\): .*{cause}"):
        model.run({"b": [[0, 0, 1, 1]], "s": [1], "k": 1, "t": 0.5} | change)
