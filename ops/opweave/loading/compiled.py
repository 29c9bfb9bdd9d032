"""A lowered model as plain data, and the Model that is started from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opweave.errors import ModelError
from opweave.model import Model, Report
from opweave.runtime.executor import Executor
from opweave.runtime.plan import Plan
from opweave.runtime.session import Settings


@dataclass(frozen=True)
class Compiled:
    """All that the cache of plans stores of a model."""

    plan: Plan
    report: Report
    """Its outputs are in the order of the plan's, which may have other names."""

    def start(self, file: Path, settings: Settings) -> Model:
        try:
            executor = Executor(self.plan, settings)
        except ModelError as error:
            raise ModelError(f"{file.name}: {error}") from error
        names = dict(zip((spec.name for spec in self.report.outputs), self.plan.outputs, strict=True))
        return Model(_Outputs(executor, names), self.report)


@dataclass(frozen=True)
class _Outputs:
    """A plan's results under the file's names, as arrays that the caller may keep and change."""

    executor: Executor
    names: Mapping[str, str]

    def __call__(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Sequence[Any]:
        results = list(self.executor.run([self.names[name] for name in outputs], feeds))
        taken = set(map(id, feeds.values()))
        for index, result in enumerate(results):
            # Constants, and a kernel's views of its inputs, are read-only.
            if isinstance(result, np.ndarray) and (id(result) in taken or not result.flags.writeable):
                results[index] = result.copy()
            taken.add(id(result))
        return results
