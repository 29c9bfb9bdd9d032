"""A loaded model: its tensors, and the checks in front of its plan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opweave.analysis.traits import Traits
from opweave.errors import InputError, ModelError, quoted
from opweave.graph.ir import Runs
from opweave.graph.types import Array, TensorSpec, format_dtype, format_shape
from opweave.runtime.session import Run

_MOST_LISTED = 200
"""How many names an error lists, and how many characters of each."""


class Placement(NamedTuple):
    """A kind of op in a model, and where it runs."""

    domain: str
    op: str
    runs: Runs | None
    """None for an op that nothing defines."""

    def __str__(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op


@dataclass(frozen=True)
class Variable:
    """An output that the caller feeds back as an input of the next run."""

    input: str
    output: str
    initial: Array


@dataclass(frozen=True)
class Report:
    """What loading found out, for `opweave inspect` and the server."""

    format: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    ops: Counter[Placement]
    sessions: int = 0
    traits: Traits = field(default_factory=Traits)
    variables: Sequence[Variable] = ()
    lengths_input: str | None = None
    """A hidden, optional input of a packed encoder: each row's true length. The tokens past it are skipped."""
    int8_products: int = 0
    """How many matrix products `precision: int8` changed."""
    notes: Sequence[str] = ()
    """What a user should be told at load."""
    defaults: Mapping[str, Array] = field(default_factory=dict)
    """The values that a SavedModel's signature gives to inputs that a call leaves out."""


class MissingOpsError(ModelError):
    def __init__(self, file_name: str, report: Report, advice: str = "") -> None:
        missing = ", ".join(sorted(str(placement) for placement in report.ops if placement.runs is None))
        advice = f"{advice} " if advice else "A plugin can add them; "
        super().__init__(f"{file_name} has unknown ops: {missing}. {advice}`opweave ops` lists ours")
        self.report = report


class Model:
    """A loaded model, as `opweave.load` returns it. It checks a call's inputs and runs them."""

    def __init__(self, run: Run, report: Report, overridable: Sequence[TensorSpec] = ()) -> None:
        self.inputs, self.outputs, self.report = list(report.inputs), list(report.outputs), report
        self.overridable = overridable
        """Weights that the file also lists as inputs, so that a run may replace them."""
        self._run = run
        self._accepted = {spec.name: spec for spec in (*report.inputs, *overridable)}
        self._required = frozenset(spec.name for spec in report.inputs if not spec.optional)
        self._output_names = [spec.name for spec in report.outputs]
        self._input_aliases, self._output_aliases = _aliases(report.inputs), _aliases(report.outputs)

    def run(self, inputs: Mapping[str, Any], *, outputs: Sequence[str] | None = None) -> dict[str, Array]:
        """The model's answers by name: all of them, or those in `outputs`. Many threads may call this at once.

        An output that is asked for by an alias is answered under that alias.
        """
        feeds = {}
        for given, value in inputs.items():
            name = self._input_aliases.get(given, given)
            if name in feeds:
                raise InputError(f"input '{name}' is given twice, under two of its names")
            feeds[name] = self._checked(name, value)
        if not self._required <= feeds.keys():
            raise InputError(f"missing input {quoted(sorted(self._required - feeds.keys()))}")
        if not outputs:
            return self.run_checked(feeds, self._output_names)
        names = {asked: self._output_aliases.get(asked, asked) for asked in outputs}
        for name in names.values():
            if name not in self._output_names:
                raise InputError(f"unknown output '{name}'; the model has {quoted(self._output_names)}")
        answers = self.run_checked(feeds, list(dict.fromkeys(names.values())))
        return {asked: answers[name] for asked, name in names.items()}

    def run_checked(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        """`run` for the server, which has already checked the tensors against `inputs` and `outputs`."""
        if self.report.defaults:
            feeds = {**self.report.defaults, **feeds}
        return dict(zip(outputs, self._run(outputs, feeds), strict=True))

    def _checked(self, name: str, value: Any) -> Any:
        spec = self._accepted.get(name)
        if spec is None:
            raise InputError(f"unknown input '{name}'; the model has {quoted([spec.name for spec in self.inputs])}")
        if spec.dtype is None:
            return [_in_native_order(item) for item in value] if isinstance(value, list) else value
        try:
            array = _as_array(value, spec)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"input '{name}' is not a {format_dtype(spec.dtype)} tensor: {error}") from error
        if array.dtype != spec.dtype:
            raise InputError(f"input '{name}' is {array.dtype}, and the model takes {format_dtype(spec.dtype)}")
        if not spec.fits(array.shape):
            shapes = format_shape(array.shape), format_shape(spec.dims)
            raise InputError(f"input '{name}' has shape {shapes[0]}, and the model takes {shapes[1]}")
        return array


def _aliases(specs: Sequence[TensorSpec]) -> dict[str, str]:
    return {alias: spec.name for spec in specs for alias in spec.aliases}


def _as_array(value: Any, spec: TensorSpec) -> Array:
    """Arrays keep their type. Python numbers and lists take the model's, if they are of its kind."""
    assert spec.dtype is not None
    if spec.labels and isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = rows_by_name(spec.name, spec.labels, value)
    array = np.asarray(value)
    if spec.dtype.kind == "O" and array.dtype.kind in "OSTU":
        array = np.asarray(value, object)
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise TypeError("its elements must be str or bytes")
    elif isinstance(value, np.ndarray | np.generic):
        array = _in_native_order(array)
    elif array.size == 0 or array.dtype.kind in {"f": "fiu", "i": "iu", "u": "iu"}.get(spec.dtype.kind, ""):
        array = np.asarray(value, spec.dtype)
    return array


def rows_by_name(name: str, features: Sequence[str], rows: Sequence[Any]) -> list[list[Any]]:
    """Rows that are keyed by an input's feature names, as lists in the model's order. None becomes NaN."""
    known = set(features)
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"row {index} of input '{name}' is not an object of features, as the first row is")
        if row.keys() != known:
            faults = {"lacks": [f for f in features if f not in row], "has unknown": [f for f in row if f not in known]}
            cause = " and ".join(f"{verb} {_some(names)}" for verb, names in faults.items() if names)
            raise InputError(f"row {index} of input '{name}' {cause}; the model's features are {_some(features)}")
    return [[np.nan if row[feature] is None else row[feature] for feature in features] for row in rows]


def _some(names: Sequence[Any]) -> str:
    listed = quoted([str(name)[:_MOST_LISTED] for name in names[:_MOST_LISTED]])
    return listed + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)


def _in_native_order(value: Any) -> Any:
    """onnxruntime reads an array's bytes whatever their order."""
    swapped = isinstance(value, np.ndarray) and not value.dtype.isnative
    return value.astype(value.dtype.newbyteorder()) if swapped else value
