"""How load time and memory grow with the graph. Linux only. From the repository's root:

    python -m benchmarks.graph_size [--nodes 20000] [KIND...]

Each graph is loaded in a fresh process, at a tenth of the size and at the whole. `seconds` is CPU time without imports,
`in_ort` the part of it in which onnxruntime makes sessions, `ours` the rest, and `peak_mb` how far the load raises peak
memory. Each is followed by how many times it grew.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import opweave
from benchmarks.loading import memory

Step = tuple[str, dict[str, Any], list[str]]
"""An op, its attributes, and its inputs after the first."""

CONVOLUTION = {"strides": [1, 1], "padding_before": [0, 0], "padding_after": [0, 0]}
CYCLES: dict[str, list[Step]] = {
    "plain": [("Tanh", {}, []), ("Sub", {}, ["w"])],
    "lowered": [("mir.tanh", {}, []), ("mir.sub", {}, ["w"])],
    "layouts": [("mir.conv2D", CONVOLUTION, ["w"]), ("mir.tanh", {}, [])],
    "kernels": [("nd4j.matrix_inverse", {}, []), *[("mir.tanh", {}, [])] * 9],
}
SHAPE = (1, 4, 4, 4)


def write_graph(file: Path, kind: str, count: int) -> Path:
    """A chain is one run of the cycle's steps. A wide graph has a branch for each cycle, and then sums them."""
    layout, name = kind.split("-")
    cycle, nodes, weights, ends, last = CYCLES[name], [], [], [], "x"
    rng = np.random.default_rng(0)

    def add(op: str, inputs: list[str], **attributes: Any) -> str:
        domain, _, op = op.rpartition(".")
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], domain=domain, **attributes))
        return f"v{len(nodes) - 1}"

    def weight(*shape: int) -> str:
        weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), f"w{len(weights)}"))
        return f"w{len(weights) - 1}"

    while len(nodes) < count:
        last = last if layout == "chain" else add("Mul", ["x", weight(4)])
        for op, attributes, others in cycle:
            last = add(op, [last, *(weight(4, 1, 1, 4) if attributes else weight(4) for _ in others)], **attributes)
        ends.append(last)
    last = last if layout == "chain" else add("Sum", ends)
    edges = [[helper.make_tensor_value_info(edge, 1, SHAPE)] for edge in ("x", last)]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("mir", 1), helper.make_opsetid("nd4j", 1)]
    model = helper.make_model(helper.make_graph(nodes, kind, *edges, weights), ir_version=10, opset_imports=opsets)
    file.write_bytes(model.SerializeToString())
    return file


def measure(warm_up: str, file: str) -> None:
    opweave.load(warm_up, threads=1)
    spent, make = [0.0], onnxruntime.InferenceSession

    def timed(*arguments: Any, **keywords: Any) -> Any:
        return clocked(lambda: make(*arguments, **keywords), spent)

    onnxruntime.InferenceSession = timed
    before, whole = memory("VmRSS"), [0.0]
    model = clocked(lambda: opweave.load(file, threads=1), whole)
    print(whole[0], spent[0], whole[0] - spent[0], memory("VmHWM") - before)
    model.run({"x": np.eye(4, dtype=np.float32) + np.ones(SHAPE, np.float32)})


def clocked(work: Callable[[], Any], total: list[float]) -> Any:
    began = time.process_time()
    result = work()
    total[0] += time.process_time() - began
    return result


def main(kinds: list[str], nodes: int, scratch: Path) -> None:
    print(f"{'graph':16}" + "".join(f"{name:>9}   growth" for name in ("seconds", "in_ort", "ours", "peak_mb")))
    for kind in kinds:
        warm_up, figures = write_graph(scratch / "small.onnx", kind, 20), []
        for count in nodes // 10, nodes:
            command = [
                "-m",
                "benchmarks.graph_size",
                "--measure",
                warm_up,
                write_graph(scratch / "m.onnx", kind, count),
            ]
            figures.append(list(map(float, subprocess.check_output([sys.executable, *command]).split())))
        cells = [f"{whole:9.2f}{whole / tenth:8.1f}x" for tenth, whole in zip(*figures, strict=True)]
        print(f"{kind:16}" + "".join(cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=[f"{way}-{name}" for name in CYCLES for way in ("chain", "wide")])
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure)
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(options.kinds, options.nodes, Path(folder))
