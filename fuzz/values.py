"""Sound models on damaged values: indices, sizes and boxes that a request chooses. This reaches the C kernels."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

import opweave
from fuzz.model_files import one_op_models, recorded_models
from fuzz.samples import Sample, clean_refusals


@lru_cache(2000)
def _loaded(file: Path) -> opweave.Model:
    return opweave.load(file, threads=1)


def _run(file: Path, feeds: dict, name: str, content: bytes) -> None:
    whole = feeds[name]
    array = np.frombuffer(content.ljust(whole.nbytes, b"\0"), whole.dtype, whole.size).reshape(whole.shape)
    with clean_refusals():
        model = _loaded(file)
        # A loop may rightly run for as long as a request says.
        if not any("while" in placement.op.lower() for placement in model.report.ops):
            model.run(feeds | {name: array})


def _inputs(models: Callable[[Path], Iterator[tuple[Path, dict]]], folder: Path) -> Iterator[Sample]:
    for file, feeds in models(folder):
        for name, array in feeds.items():
            if array.dtype.kind in "iuf" and 0 < array.nbytes <= 4000:
                yield Sample(
                    f"{file.parent.name}/{file.name}: {name}", array.tobytes(), partial(_run, file, feeds, name)
                )


TARGETS = {
    "op-values": partial(_inputs, one_op_models),
    **{f"{name}-values": partial(_inputs, partial(recorded_models, name)) for name in ("tflite", "paddle", "graphdef")},
}
