"""Decides at load whether a model may batch: it must give the same answers batched as alone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

import numpy as np

from opweave.batching import trial_data
from opweave.batching.merging import Merger, Padding, Run, Tensors
from opweave.errors import Error
from opweave.graph.types import Array, TensorSpec

RTOL, ATOL = 1e-4, 1e-5
# A convolutional net may need more than the smallest of these. None is a number of rows that the trial uses.
_FREE_SIZES = (9, 32, 64)
_ROWS = (1, 2, 1)


@dataclass(frozen=True)
class Subject:
    """A model, as far as batching is concerned."""

    run: Run
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    mixes_rows: str | None = None
    samples: Tensors | None = None
    lengths_input: str | None = None
    exact: bool = False
    """Whether answers must agree to the bit, because other data could make a small difference a large one."""
    takes_any_values: bool = False
    """Whether large values are safe to try, and cost it no more time or memory."""

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    @property
    def uniform(self) -> bool:
        """Whether only the first axis is free, and every input is always given."""
        return all(spec.shape is not None and None not in spec.shape[1:] and not spec.optional for spec in self.inputs)

    def merger(self, padding: Padding | None = None) -> Merger:
        return Merger([spec.name for spec in self.inputs], self.uniform, padding)


@dataclass(frozen=True)
class Verdict:
    merger: Merger | None
    reason: str
    example: Tensors | None = None
    """One row that the model is known to accept."""
    row_seconds: float = 0
    """About how long that row takes."""

    def __str__(self) -> str:
        return f"{'yes' if self.merger else 'no'}: {self.reason}"


class Unequal(Exception):
    """Why a batch cannot be trusted."""


def obstacle(subject: Subject) -> str | None:
    """What in the model's shapes rules batching out."""
    if not subject.inputs:
        return "it has no inputs"
    for kind, specs in ("input", subject.inputs), ("output", subject.outputs):
        for spec in specs:
            if spec.shape is not None and spec.shape[:1] != (None,):
                return f"{kind} '{spec.name}' has no free first axis"
    return None


def judge(subject: Subject, trusted: bool = False) -> Verdict:
    """A `trusted` model batches whatever the trial shows. It is still padded only if that gives equal answers."""
    if reason := obstacle(subject):
        return Verdict(None, reason)
    try:
        if subject.mixes_rows:
            raise Unequal(f"{subject.mixes_rows} mixes rows")
        requests, answers = _solo_runs(subject)
        began = perf_counter()
        compare(subject, subject.merger(), requests, answers)
        seconds = perf_counter() - began
        compare_larger_integers(subject, subject.merger(), requests)
        _compare_beside_outliers(subject, requests[0], answers[0])
    except Unequal as unequal:
        return Verdict(subject.merger(), "its config says so") if trusted else Verdict(None, str(unequal))
    verdict = partial(Verdict, example=requests[0], row_seconds=seconds / sum(_ROWS))
    padding = _padding(subject)
    if padding is None:
        return verdict(subject.merger(), "batched and solo answers agree")
    shorter = [
        trial_data.shortened(r, padding, *cut) for r, cut in zip(requests, [(5, 0), (0, 0), (2, 2)], strict=True)
    ]
    try:
        padding = _tried(subject, padding, shorter)
    except Unequal as unequal:
        return verdict(subject.merger(), f"equal lengths only: once padded, {unequal}")
    packed = " and packed" if padding.lengths_input else ""
    return verdict(subject.merger(padding), f"batched and solo answers agree, padded along '{padding.mask}'{packed}")


def _tried(subject: Subject, padding: Padding, requests: Sequence[Tensors]) -> Padding:
    """The padding, packed if that too gives the solo answers."""
    alone = each_alone(subject, requests)
    if subject.lengths_input:
        packed = replace(padding, lengths_input=subject.lengths_input)
        with suppress(Unequal):
            compare(subject, subject.merger(packed), requests, alone)
            return packed
    compare(subject, subject.merger(padding), requests, alone)
    return padding


def _solo_runs(subject: Subject) -> tuple[list[Tensors], list[Tensors]]:
    """Unlike requests that the model accepts, and its answers to each."""
    own = trial_data.unlike_rows(subject.samples) if subject.samples else []
    candidates: list[Callable[[], list[Tensors]]] = [lambda: own] if own else []
    required = [spec for spec in subject.inputs if not spec.optional]
    if all(spec.shape is not None for spec in required):
        candidates += [partial(_generated, required, size) for size in _FREE_SIZES[: 1 if subject.uniform else None]]
    failure = Unequal("an input has no fixed rank, and there is no io.npz to try it on")
    for candidate in candidates:
        requests = candidate()
        try:
            answers = each_alone(subject, requests)
        except Unequal as unequal:
            failure = unequal
            continue
        if rows_differ(answers):
            return requests, answers
        failure = Unequal("its answers to the trial rows are all alike, which shows nothing; an io.npz would help")
    raise failure


def _generated(specs: Sequence[TensorSpec], size: int) -> list[Tensors]:
    # A few integers of 0 and 1 can come out alike by chance, so further seeds are tried.
    for first_seed in range(1, 30, len(_ROWS)):
        requests: list[Tensors] = [trial_data.generate(specs, n, size, first_seed + i) for i, n in enumerate(_ROWS)]
        if any(not agree(requests[0][name], requests[-1][name]) for name in requests[0]):
            break
    return requests


def compare_larger_integers(subject: Subject, merger: Merger, requests: Sequence[Tensors]) -> None:
    """Rows of 0 and 1 all have the same largest value, which hides a maximum that is taken over the batch."""
    names = [
        s.name for s in subject.inputs if s.dtype is not None and s.dtype.kind in "iu" and not trial_data.is_mask(s)
    ]
    if not any(name in requests[-1] and requests[-1][name].max(initial=0) == 1 for name in names):
        return
    larger = [*requests[:-1], {name: array * 2 if name in names else array for name, array in requests[-1].items()}]
    try:
        alone = each_alone(subject, larger)
    except Unequal:
        # Such integers are indices that 2 is too large for.
        return
    compare(subject, merger, larger, alone)


def _compare_beside_outliers(subject: Subject, request: Tensors, alone: Tensors) -> None:
    """A request's answer must not change with its neighbours, however unlike it they are."""
    for outlier in trial_data.outliers(subject.inputs, request) if subject.takes_any_values else ():
        try:
            _, beside, _ = subject.merger().run(subject.run, [outlier, request, outlier], subject.output_names)
        except (Error, ValueError):
            # The model refuses such values, so they could never change an answer.
            continue
        _compare_answers(subject, alone, beside)


def each_alone(subject: Subject, requests: Sequence[Tensors]) -> list[Tensors]:
    try:
        return [subject.run(inputs, subject.output_names) for inputs in requests]
    except Error as error:
        raise Unequal(f"it rejects the trial data ({error}); an io.npz would help") from error


def rows_differ(answers: Sequence[Tensors]) -> bool:
    for name in answers[0]:
        rows = [row for answer in answers for row in np.atleast_1d(answer[name])[:, None]]
        if not all(agree(row, rows[0]) for row in rows):
            return True
    return False


def compare(subject: Subject, merger: Merger, requests: Sequence[Tensors], alone: Sequence[Tensors]) -> None:
    try:
        together = merger.run(subject.run, requests, subject.output_names)
    except (Error, ValueError, IndexError, TypeError) as error:
        raise Unequal(f"a batch fails: {error}") from error
    for solo, batched in zip(alone, together, strict=True):
        _compare_answers(subject, solo, batched)


def _compare_answers(subject: Subject, solo: Tensors, batched: Tensors) -> None:
    tolerances = (0, 0) if subject.exact else (RTOL, ATOL)
    for name in solo:
        if not agree(batched[name], solo[name], *tolerances):
            raise Unequal(f"output '{name}' differs between a batch and its rows alone")


def agree(got: Array, want: Array, rtol: float = RTOL, atol: float = ATOL) -> bool:
    if got.shape != want.shape:
        return False
    if want.dtype.kind in "biuO":
        return bool((got == want).all())
    got, want = got.astype(np.float64), want.astype(np.float64)
    # The tolerance is for values at unit scale. It follows the scale of the output, down to a hundredth.
    scale = np.abs(want[np.isfinite(want)]).max(initial=0.01)
    return np.allclose(got, want, rtol, atol * scale, equal_nan=True)


def _padding(subject: Subject) -> Padding | None:
    mask = next((spec for spec in subject.inputs if trial_data.is_mask(spec)), None)
    if mask is None or mask.dims is None or not isinstance(symbol := mask.dims[1], str):
        return None
    if any(spec.optional or spec.dtype == object for spec in subject.inputs):
        return None

    def axes(specs: Sequence[TensorSpec]) -> dict[str, tuple[int, ...]]:
        return {s.name: tuple(axis for axis, dim in enumerate(s.dims or ()) if axis and dim == symbol) for s in specs}

    return Padding(mask.name, axes(subject.inputs), axes(subject.outputs))
