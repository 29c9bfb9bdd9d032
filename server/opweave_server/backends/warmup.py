"""What a version must do before it takes traffic: its config's warm-up, and the answers in its io.npz."""

import asyncio
from pathlib import Path

import numpy as np

from opweave import Array, ModelError
from opweave.batching import agree
from opweave_server.backends.samples import read_samples
from opweave_server.config.data import warmup_inputs
from opweave_server.config.spec import ModelSpec
from opweave_server.protocol.binary import as_bytes
from opweave_server.protocol.errors import RequestError
from opweave_server.scheduling.internal_request import InternalRequest
from opweave_server.scheduling.pipeline import Answers, Pipeline

# Looser than the promise of batching, because these answers may come from another runtime.
_DEFAULT_TOLERANCE = "1e-3"
# Runtimes round differently, so quantised results differ by a step or more.
_LEAST_STEPS = 2


async def warm_up(pipeline: Pipeline, config: ModelSpec) -> None:
    fed = config.server_fed_inputs
    for sample in config.warmups:
        inputs = {name: array for name, array in warmup_inputs(config, sample).items() if name not in fed}
        try:
            for _ in range(sample.count):
                await _ask(pipeline, inputs, config)
        except RequestError as error:
            raise config.error("model_warmup.name", f"'{sample.name}' fails: {error}", sample.name) from None


async def verify(pipeline: Pipeline, config: ModelSpec, file: Path) -> None:
    """Raise unless the model gives the answers that the file holds."""
    samples = await asyncio.to_thread(read_samples, file)
    if not samples.outputs:
        return
    try:
        tolerance = float(config.parameter("io_tolerance", _DEFAULT_TOLERANCE))
    except ValueError:
        raise config.error("parameters.string_value", "io_tolerance is not a number", "io_tolerance") from None
    try:
        tensors = {name: pipeline.signature.wanted(name, {}).tensor for name in samples.outputs}
        answers = await _ask(pipeline, samples.inputs, config)
    except RequestError as error:
        raise ModelError(f"it fails on {file}: {error}") from None
    for name, want in samples.outputs.items():
        got = answers.get(tensors[name].name)
        if got is None or got.shape != want.shape:
            shapes = f"{'absent' if got is None else list(got.shape)}, and {list(want.shape)}"
            raise ModelError(f"its output '{name}' is {shapes} in {file}")
        if not _close(got, want, tolerance, quantized=tensors[name].quantization is not None):
            raise ModelError(f"its output '{name}' differs from the answer in {file}")


def _close(got: Array, want: Array, tolerance: float, quantized: bool) -> bool:
    if "O" in (got.dtype.kind, want.dtype.kind):
        return got.dtype == want.dtype and [*map(as_bytes, got.flat)] == [*map(as_bytes, want.flat)]
    if quantized:
        steps = max(_LEAST_STEPS, tolerance * 256**got.itemsize)
        return bool((np.abs(got.astype(np.float64) - want) <= steps).all())
    return agree(got, want if got.dtype.kind in "biu" else want.astype(np.float64), tolerance, tolerance)


async def _ask(pipeline: Pipeline, inputs: Answers, config: ModelSpec) -> Answers:
    """Run inputs through the whole pipeline, in as many requests as its limit on rows needs."""
    limit = 1 if config.sequences and pipeline.signature.batched else pipeline.signature.most_rows
    rows = max((len(array) for array in inputs.values() if array.ndim), default=0)
    if limit and rows > limit:
        pieces = [{name: array[at : at + limit] for name, array in inputs.items()} for at in range(0, rows, limit)]
        parts = [await _ask(pipeline, piece, config) for piece in pieces]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    outcomes = asyncio.Queue[tuple[Answers | RequestError | None, bool]]()
    text_id = config.sequences and any(control.dtype == object for control in config.sequences.controls)
    parameters = {"sequence_id": "1" if text_id else 1, "sequence_start": True, "sequence_end": True}
    pipeline.submit(
        InternalRequest(inputs, (), parameters, lambda _, outcome, last: outcomes.put_nowait((outcome, last)))
    )
    answers: Answers = {}
    while True:
        outcome, last = await outcomes.get()
        if isinstance(outcome, RequestError):
            raise outcome
        answers = outcome or answers
        if last:
            return answers
