"""Segments, scatters, unique, top-k and partitions against TensorFlow's ops of the same meaning, on one thread.

    python benchmarks/segments.py --tensorflow PYTHON

PYTHON is an interpreter that has TensorFlow, which is timed as a compiled function on tensors that it already holds.
Times are the least CPU time of several runs. The last two columns compare ten million elements with one million;
memory is the peak of what NumPy allocates, so it leaves out onnxruntime's arena.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ELEMENTS = 1_000_000
REDUCTIONS = ("sum", "prod", "max", "min", "mean")


class Case(NamedTuple):
    name: str
    op: str
    iargs: list[int]
    inputs: list[np.ndarray]
    outputs: list[str]
    tensorflow: Callable[..., Any]


def cases(elements: int, tf: Any = None) -> Iterator[Case]:
    random, one = np.random.default_rng(0), ["float32"]
    values = random.random(elements, np.float32) + np.float32(0.5)

    def math(name: str, *more: int) -> Callable[..., Any]:
        return lambda *inputs: getattr(tf.math, name)(*inputs, *more)

    def in_place(name: str) -> Callable[..., Any]:
        def scatter(x: Any, ids: Any, updates: Any) -> Any:
            # TensorFlow only multiplies and divides into a variable.
            target.assign(x)
            return getattr(target, name)(tf.IndexedSlices(updates, ids)).value()

        target = tf and tf.Variable(0.0, shape=tf.TensorShape(None))
        return scatter

    def scattered(name: str) -> Callable[..., Any]:
        return lambda x, ids, updates: getattr(tf, f"tensor_scatter_nd_{name}")(x, tf.reshape(ids, [-1, 1]), updates)

    for width in 1, 32:
        data = values if width == 1 else values.reshape(-1, width)
        count, tag = len(data) // 100, f" [n, {width}]"
        ids, base = random.integers(count, size=len(data), dtype=np.int32), data[:count]
        for name in (f"segment_{reduction}" for reduction in REDUCTIONS):
            yield Case(name + tag, name, [], [data, np.sort(ids)], one, math(name))
        for name in (f"unsorted_segment_{reduction}" for reduction in (*REDUCTIONS, "sqrt_n")):
            yield Case(name + tag, name, [count], [data, ids], one, math(name, count))
        for ours, theirs in ("add", "add"), ("sub", "sub"), ("max", "max"), ("min", "min"), ("upd", "update"):
            yield Case(f"scatter_{ours}{tag}", f"scatter_{ours}", [], [base, ids, data], one, scattered(theirs))
        for name in "scatter_mul", "scatter_div":
            yield Case(name + tag, name, [], [base, ids, data], one, in_place(name))
        for name in "add", "sub", "update":
            yield Case(
                f"scatter_nd_{name}{tag}", f"scatter_nd_{name}", [], [base, ids[:, None], data], one, scattered(name)
            )
        inputs = [ids[:, None], data, np.array(base.shape, np.int32)]
        yield Case("scatter_nd" + tag, "scatter_nd", [], inputs, one, lambda *x: tf.scatter_nd(*x))
        inputs = [data, ids % 8]
        yield Case(
            "dynamic_partition" + tag, "dynamic_partition", [8], inputs, one * 8, lambda *x: tf.dynamic_partition(*x, 8)
        )
        inputs = [*np.array_split(random.permutation(len(data)).astype(np.int32), 2), *np.array_split(data, 2)]
        yield Case(
            "dynamic_stitch" + tag, "dynamic_stitch", [], inputs, one, lambda *x: tf.dynamic_stitch(x[:2], x[2:])
        )
    repeated = random.integers(elements // 100, size=elements, dtype=np.int32)
    for tag, x in (" repeated", repeated), (" distinct", values):
        types = [x.dtype.name, "int64", "int64"]
        yield Case("unique" + tag, "unique", [], [x], types[:2], lambda x: tf.unique(x))
        yield Case("unique_with_counts" + tag, "unique_with_counts", [], [x], types, lambda x: tf.unique_with_counts(x))
    for tag, x, k in (" 100 of n", values, 100), (" 10 of each 1000", values.reshape(-1, 1000), 10):
        yield Case("top_k" + tag, "top_k", [k], [x], ["float32", "int64"], math("top_k", k))
    inputs = [values.reshape(-1, 1000), repeated[: elements // 1000] % 1000]
    yield Case("in_top_k", "in_top_k", [5], inputs, ["bool"], lambda x, targets: tf.math.in_top_k(targets, x, 5))


def seconds(run: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        began = time.process_time()
        run()
        times.append(time.process_time() - began)
    return min(times[1:])


def time_tensorflow() -> dict[str, float]:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    return {
        case.name: seconds(partial(tf.function(case.tensorflow, autograph=False), *map(tf.constant, case.inputs)), 7)
        for case in cases(ELEMENTS, tf)
    }


def measure(case: Case, repeats: int) -> tuple[float, int]:
    """Our seconds and peak bytes."""
    from onnx import helper

    import opweave

    def declared(name: str, dtype: Any, shape: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    feeds = {f"x{index}": array for index, array in enumerate(case.inputs)}
    outputs = [declared(f"y{index}", dtype, None) for index, dtype in enumerate(case.outputs)]
    attributes = {"iargs": case.iargs} if case.iargs else {}
    node = helper.make_node(case.op, feeds, [output.name for output in outputs], domain="nd4j", **attributes)
    graph = helper.make_graph([node], case.op, [declared(name, x.dtype, x.shape) for name, x in feeds.items()], outputs)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("nd4j", 1)]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        file.write_bytes(helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString())
        run = partial(opweave.load(file, threads=1).run, feeds)
    least = seconds(run, repeats)
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return least, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensorflow", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--time-tensorflow", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "OMP_NUM_THREADS": "1"}
    if options.time_tensorflow:
        print(json.dumps(time_tensorflow()))
        return
    theirs = json.loads(subprocess.check_output([options.tensorflow, __file__, "--time-tensorflow"]))
    ratios, growths = [], []
    print(f"{'':34}{'ms':>8}{'TF ms':>8}{'ratio':>8}{'10x time':>10}{'10x memory':>12}")
    for case, larger in zip(cases(ELEMENTS), cases(10 * ELEMENTS), strict=True):
        (ours, peak), (longer, higher) = measure(case, 7), measure(larger, 2)
        ratios.append(ours / theirs[case.name])
        growths.append(longer / ours)
        times = f"{ours * 1e3:8.2f}{theirs[case.name] * 1e3:8.2f}{ratios[-1]:8.2f}"
        print(f"{case.name:34}{times}{growths[-1]:10.1f}{higher / peak:12.1f}", flush=True)
    print(f"against TensorFlow: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    print(f"ten times the input: median {statistics.median(growths):.1f} times the time, worst {max(growths):.1f}")


if __name__ == "__main__":
    main()
