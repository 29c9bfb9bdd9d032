"""One engine's process in the engine benchmark. It answers each line of JSON, a method and its arguments, with one."""

import importlib
import json
import os
import statistics
import sys
import time
import traceback
from pathlib import Path

import numpy as np


def open_opweave(opweave, path):
    return opweave.load(path, threads=1).run


def open_litert(litert, path):
    model = litert.Interpreter(path, num_threads=1)  # XNNPACK is on by default
    model.allocate_tensors()
    ins, outs = (
        {t["name"]: t["index"] for t in side} for side in (model.get_input_details(), model.get_output_details())
    )

    def run(feeds):
        for name, value in feeds.items():
            model.set_tensor(ins[name], value)
        model.invoke()
        return {name: model.get_tensor(index) for name, index in outs.items()}

    return run


def open_paddle(paddle, path):
    config = paddle.Config(path, str(Path(path).with_suffix(".pdiparams")))
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(1)
    config.disable_glog_info()
    model = paddle.create_predictor(config)
    outs = model.get_output_names()

    def run(feeds):
        for name, value in feeds.items():
            model.get_input_handle(name).copy_from_cpu(value)
        model.run()
        return {name: model.get_output_handle(name).copy_to_cpu() for name in outs}

    return run


def open_openvino(openvino, path):
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: {
        name: value for port, value in request.infer(feeds, share_inputs=True).items() for name in port.names
    }


ENGINES = {
    "opweave": ("opweave", open_opweave),
    "litert": ("ai_edge_litert.interpreter", open_litert),
    "paddle": ("paddle.inference", open_paddle),
    "openvino": ("openvino", open_openvino),
}


def picture(shape):
    """Seeded lines of dark marks on a light ground. On plain noise the text detector answers zero everywhere."""
    axis, rng = shape.index(3), np.random.default_rng(0)
    height, width = (n for n in shape[1:] if n != 3)
    y, x = np.ogrid[:height, :width]
    ink = (rng.random((height, width)) < 0.45)[y // 3, x // 3] & (abs(y % 48 - 24) < 12) & (x % 24 < 19)
    return (np.expand_dims(0.9 - 0.8 * ink, (0, axis)) + rng.uniform(-0.1, 0.1, shape)).astype(np.float32)


class Worker:
    """Holds the engine's models, checks their answers and times them."""

    def __init__(self, engine):
        self.replies, self.models = os.fdopen(os.dup(1), "w"), {}
        os.dup2(2, 1)  # whatever the engine prints goes to its log
        self.module, self.open = importlib.import_module(ENGINES[engine][0]), ENGINES[engine][1]

    def serve(self):
        for method, arguments in map(json.loads, sys.stdin):
            try:
                reply = getattr(self, method)(**arguments)
            except Exception as error:
                traceback.print_exc()
                reply = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:240]}
            print(json.dumps(reply), file=self.replies, flush=True)

    def ready(self):
        return {}

    def load(self, name, path, io, of_peak, drawn=None):
        """Load a model and check it against `io`. The first peer, which is given the shapes to draw, writes it."""
        stored = {"in:" + key: picture(shape) for key, shape in drawn.items()} if drawn else dict(np.load(io))
        feeds, expected = (
            {k.removeprefix(p): v for k, v in stored.items() if k.startswith(p)} for p in ("in:", "out:")
        )
        began = time.perf_counter()
        run = self.open(self.module, path)
        first, load_s, worst = run(feeds), time.perf_counter() - began, 0.0
        if drawn:
            np.savez(io, **stored, **{"out:" + key: value for key, value in first.items()})
        for answer in first, run(feeds):  # an engine may take another path once it is warm
            for key, want in expected.items():
                if (got := answer.get(key)) is None:
                    raise ValueError(f"no output {key}; got {sorted(answer)}")
                if (got.dtype, got.shape) != (want.dtype, want.shape):
                    raise ValueError(f"{key} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
                gap, size = abs(got.astype(float) - want), abs(want.astype(float))
                if not (gap <= of_peak * size.max()).all():
                    raise ValueError(f"{key} is off by up to {gap.max():.3g}")
                worst = max(worst, gap.max())
        self.models[name] = run, feeds
        return {"load_s": load_s, "max_diff": worst}

    def measure(self, name, seconds):
        """Median CPU time of a call. The first one refills the caches after the other engines, and does not count."""
        (run, feeds), times, end = self.models[name], [], time.perf_counter() + seconds
        while len(times) < 2 or time.perf_counter() < end:
            before = time.process_time()
            run(feeds)
            times.append(time.process_time() - before)
        return {"ms": statistics.median(times[1:]) * 1e3}


if __name__ == "__main__":
    Worker(sys.argv[1]).serve()
