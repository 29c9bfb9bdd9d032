"""Measures at load how far `precision: int8` takes a model from its float32 answers."""

from collections.abc import Iterator

import numpy as np

from opweave import Array, Error, Model
from opweave.batching import Candidate, Tensors, generate_inputs, is_mask
from opweave_server.config.spec import ModelSpec

_ROWS, _FREE_SIZE = 4, 32
_TOKEN_IDS = 5000


def precision_of(config: ModelSpec) -> str:
    return config.choice("precision", ["float32", "int8"], "float32")


def describe_error(candidate: Candidate, exact: Model) -> str:
    for origin, inputs in _inputs(candidate):
        try:
            wanted, got = (run(inputs, candidate.output_names) for run in (exact.run_checked, candidate.run))
        except Error:
            continue
        errors = [f"'{name}' {_difference(got[name], want)}" for name, want in wanted.items() if _has_numbers(want)]
        return f"int8 against float32, on {origin}: {'; '.join(errors) or 'no output has numbers to compare'}"
    return "the error of int8 is unknown, as the model takes no generated data; an io.npz would help"


def _inputs(candidate: Candidate) -> Iterator[tuple[str, Tensors]]:
    """Inputs to try, the most telling first."""
    if candidate.samples:
        yield "its sample data", candidate.samples
    specs = [spec for spec in candidate.inputs if not spec.optional]
    if any(spec.shape is None or spec.dtype is None for spec in specs):
        return
    inputs = generate_inputs(specs, _ROWS, _FREE_SIZE, seed=2)
    for spec in specs:
        # Two token ids would show little of a vocabulary. Segment ids and the like refuse more.
        if (ids := inputs[spec.name]).dtype in (np.int32, np.int64) and not is_mask(spec):
            varied = np.random.default_rng(0).integers(0, _TOKEN_IDS, ids.shape, ids.dtype)
            yield "generated data", inputs | {spec.name: varied}
    yield "generated data", inputs


def _has_numbers(answer: object) -> bool:
    return isinstance(answer, np.ndarray) and answer.size > 0 and answer.dtype.kind in "biuf"


@np.errstate(all="ignore")
def _difference(got: Array, want: Array) -> str:
    if got.shape != want.shape:
        return "has another shape"
    if want.dtype.kind != "f":
        return f"is equal in {(got == want).mean():.1%} of its elements"
    got, want = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
    cosine = got @ want / np.linalg.norm(got) / np.linalg.norm(want)
    largest = f"{np.abs(got - want).max():.2g} in values up to {np.abs(want).max():.2g}"
    return f"has a cosine similarity of {cosine:.4f}, and differs by at most {largest}"
