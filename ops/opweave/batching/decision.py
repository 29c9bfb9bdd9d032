"""Decides whether a model batches: from the proof and the user's word, with a comparison that can only say no."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opweave.analysis.proof import Proof
from opweave.batching import trial_data
from opweave.batching.joining import SequenceMerger, has_companions
from opweave.batching.merging import Merger, Padding, Run, Tensors
from opweave.errors import Error
from opweave.graph.companions import companions
from opweave.graph.types import Array, TensorSpec

RTOL, ATOL = 1e-4, 1e-5
# A convolutional net may need more than the smallest of these. None is a number of rows that the trial uses.
_FREE_SIZES = (9, 32, 64)
_ROWS = (1, 2, 1)
_OVERRIDE = "if its rows are independent, set the parameter `batching` to `on`"


@dataclass(frozen=True)
class Candidate:
    """A loaded model, with all that deciding on its batches needs."""

    run: Run
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    proof: Proof
    samples: Tensors | None = None
    lengths_input: str | None = None
    exact: bool = False
    """Whether answers must agree to the bit, because other data could make a small difference a large one."""
    defaulted: Sequence[str] = ()
    """The inputs that have a default, which is the same for any number of rows."""

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    @property
    def uniform(self) -> bool:
        """Whether only the first axis is free, and every input is always given."""
        return all(spec.shape is not None and None not in spec.shape[1:] and not spec.optional for spec in self.inputs)


@dataclass(frozen=True)
class Decision:
    """How a model's requests are joined, if they are, and why. It holds nothing of the model, and can be pickled."""

    merger: Merger | None
    reason: str

    def __str__(self) -> str:
        return f"{'yes' if self.merger else 'no'}: {self.reason}"


def obstacle(candidate: Candidate) -> str | None:
    """What in the model's declared shapes rules batching out."""
    if not candidate.inputs:
        return "it has no inputs"
    if candidate.defaulted:
        return f"input '{candidate.defaulted[0]}' has a default"
    for kind, specs in ("input", candidate.inputs), ("output", candidate.outputs):
        for spec in specs:
            if spec.shape is not None and spec.shape[:1] != (None,):
                return f"{kind} '{spec.name}' has no free first axis"
    return None


def has_row_axis(candidate: Candidate) -> bool:
    """Whether the shapes alone suggest that the first axis counts samples."""
    return obstacle(candidate) is None and all(len(spec.shape or ()) > 1 for spec in candidate.inputs)


def is_fixed_at_one_row(candidate: Candidate, asked: bool, file_format: str) -> bool:
    """Whether the model was exported for one row, so that freeing its first axis is worth a try.

    An input that is a lone number is more often a setting than a row. It counts if the user `asked` for batching,
    and in a SavedModel, since TF Serving takes any number of them there.
    """
    shapes, specs = [spec.shape or () for spec in candidate.inputs], [*candidate.inputs, *candidate.outputs]
    if not shapes or has_companions(specs) or any(spec.dtype is None for spec in specs):
        return False
    has_rows = file_format == "savedmodel" or (any if asked else all)(len(shape) > 1 for shape in shapes)
    one_row = has_rows and all(shape[:1] == (1,) for shape in shapes)
    return one_row and all(spec.shape is None or spec.shape[:1] in ((1,), (None,)) for spec in candidate.outputs)


def decide(candidate: Candidate, trusted: bool = False, original: Run | None = None) -> Decision:
    """`trusted` is the user's word that rows are independent where that is unknown.

    For a model whose first axis was freed, `original` runs it as the file has it, on one row.
    """
    proof = candidate.proof
    if proof.levels:
        return _decide_sequences(candidate)
    if reason := obstacle(candidate):
        return Decision(None, reason)
    if proof.stop and (proof.stop.mixes or not trusted):
        return Decision(None, proof.stop.reason if proof.stop.mixes else f"{proof.stop.reason}; {_OVERRIDE}")
    reason = f"its config says so, although {proof.stop.reason}" if proof.stop else "its rows are proved independent"
    names = [spec.name for spec in candidate.inputs]
    floats = [spec.name for spec in candidate.inputs if not spec.optional and np.dtype(spec.dtype).kind == "f"]
    # The proof took an optional input for the weight that it replaces.
    weights = [spec.name for spec in candidate.inputs if spec.optional and not trusted]
    joined = partial(Merger, names, candidate.uniform, bounded=floats if proof.bounded else (), weights=weights)
    merger = joined(() if proof.stop else proof.equal)
    alone = replace(candidate, run=original) if original else candidate
    requests, answers = _accepted(alone, merger, _trial_requests(candidate, (1, 1, 1) if original else _ROWS))
    if difference := _compare(candidate, merger, requests, answers):
        return Decision(None, difference)
    if proof.padding is None:
        return Decision(merger, f"{reason}; equal lengths only, as {proof.unpadded}" if proof.unpadded else reason)
    outputs = dict(zip(candidate.output_names, proof.padding.outputs, strict=True))
    padding = Padding(proof.padding.mask, proof.padding.inputs, outputs, candidate.lengths_input)
    padded = joined(proof.equal, padding)
    if candidate.uniform:
        return Decision(merger, reason)
    cuts = zip(requests, [(5, 0), (0, 0), (2, 2)], strict=False)
    shorter = [trial_data.shortened(request, padding, *cut) for request, cut in cuts]
    if difference := _compare(candidate, padded, *_accepted(alone, padded, iter([shorter]))):
        return Decision(merger, f"{reason}; equal lengths only, as once padded, {difference}")
    return Decision(
        padded, f"{reason}, also when padded along '{padding.mask}'{' and packed' * bool(candidate.lengths_input)}"
    )


def _decide_sequences(candidate: Candidate) -> Decision:
    """The user's word does not help here, since only the proof says how to cut the answers."""
    proof, outputs, counts = candidate.proof, companions(candidate.output_names), {}
    if proof.stop:
        return Decision(None, proof.stop.reason)
    found = dict(zip(candidate.output_names, proof.counts, strict=True))
    for name, levels in outputs.items():
        if (count := found[levels[0] if levels else name]) is None:
            return Decision(None, f"output '{name}' does not follow the sequences or the rows of an input")
        counts[name] = count
    merger = SequenceMerger(proof.levels, outputs, counts, proof.equal)
    candidates = (merger.trial_requests(candidate.inputs, size) for size in _FREE_SIZES)
    if difference := _compare(candidate, merger, *_accepted(candidate, merger, candidates)):
        return Decision(None, difference)
    return Decision(merger, "its sequences are proved independent")


def _trial_requests(candidate: Candidate, rows: Sequence[int]) -> Iterator[list[Tensors]]:
    """Sets of unlike requests, from the model's own samples first."""
    if candidate.samples:
        yield trial_data.unlike_rows(candidate.samples, rows)
    specs = [spec for spec in candidate.inputs if not spec.optional]
    if all(spec.shape is not None for spec in specs):
        for size in _FREE_SIZES[: 1 if candidate.uniform else None]:
            yield [trial_data.generate_inputs(specs, count, size, seed) for seed, count in enumerate(rows, 1)]


def _accepted(
    candidate: Candidate, merger: Merger, candidates: Iterator[list[Tensors]]
) -> tuple[list[Tensors], list[Tensors]]:
    """The first requests that would share a batch and that the model accepts, with its answers to each alone."""
    for requests in candidates:
        groups = {merger.classify(request)[0] for request in requests}
        if len(groups) == 1 and None not in groups:
            try:
                return requests, [candidate.run(request, candidate.output_names) for request in requests]
            except Error:
                continue
    return [], []


def _compare(candidate: Candidate, merger: Merger, requests: Sequence[Tensors], alone: Sequence[Tensors]) -> str | None:
    """How a batch of the requests differs from their answers alone, if it does."""
    try:
        together = merger.run(candidate.run, requests, candidate.output_names) if requests else []
    except (Error, ValueError, IndexError, TypeError) as error:
        return f"a trial batch fails: {error}"
    tolerances = (0, 0) if candidate.exact else (RTOL, ATOL)
    for solo, batched in zip(alone, together, strict=True):
        for name in solo:
            if not agree(batched[name], solo[name], *tolerances):
                return f"output '{name}' differs between a trial batch and its rows alone"
    return None


def agree(got: Array, want: Array, rtol: float = RTOL, atol: float = ATOL) -> bool:
    if got.shape != want.shape:
        return False
    if want.dtype.kind in "biuO":
        return bool((got == want).all())
    got, want = (array.astype(np.complex128 if want.dtype.kind == "c" else np.float64) for array in (got, want))
    # The tolerance is for values at unit scale. It follows the scale of the output, down to a hundredth.
    scale = np.abs(want[np.isfinite(want)]).max(initial=0.01)
    return np.allclose(got, want, rtol, atol * scale, equal_nan=True)
