"""The executor: a list of steps, each an onnxruntime session or a kernel. It knows no op by name."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opweave.errors import EngineError, Error, InputError, one_line
from opweave.graph.ir import Node, Value
from opweave.graph.types import format_shape, shapes_agree
from opweave.kernels.control import Body
from opweave.runtime import cancel
from opweave.runtime.plan import KernelStep, Plan, SessionStep
from opweave.runtime.profile import Place, Profiler
from opweave.runtime.session import Run, Session, Settings

# What a kernel, or NumPy inside it, raises for values that it cannot take. Any other exception is the kernel's fault.
_REJECTIONS = (ValueError, IndexError, ArithmeticError)


class Executor:
    """Steps over named values. A run keeps its values to itself, so many may go on at once."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._constants, kept = plan.constants, set(plan.outputs)
        last_use = {name: step for step in plan.steps for name in (*step.writes, *step.reads) if name not in kept}
        self._steps = [
            (
                _started(step, settings),
                step.reads,
                step.writes,
                {n for n in (*step.reads, *step.writes) if last_use.get(n) is step},
            )
            for step in plan.steps
        ]

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Sequence[Any]:
        values = {**self._constants, **feeds}
        for run, reads, writes, finished in self._steps:
            results = run(writes, {name: values.get(name) for name in reads})
            values.update(zip(writes, results, strict=True))
            for name in finished:
                values.pop(name, None)
        return [values[name] for name in outputs]


def _started(step: SessionStep | KernelStep, settings: Settings) -> Run:
    if isinstance(step, SessionStep):
        return Session(step.source, settings).run
    return KernelCall(
        step.node, {name: Executor(body, settings) for name, body in step.bodies.items()}, settings.profiler
    )


class KernelCall:
    """Runs one kernel node: guards its inputs, checks its results, and puts the node's name to its errors."""

    def __init__(self, node: Node, bodies: Mapping[str, Executor], profiler: Profiler | None) -> None:
        assert node.kernel
        self._function, self._label, self._outputs = node.kernel.function, node.label, node.outputs
        self._inputs = [value and value.name for value in node.inputs]
        self._attributes = {name: value for name, value in node.attributes.items() if name not in bodies}
        self._bodies = [
            (name, plan, [value.name for value in node.bodies[name].inputs], node.bodies[name].outputs)
            for name, plan in bodies.items()
        ]
        # The steps inside a body time themselves.
        self._profiler, self._place = None if bodies else profiler, Place(node.op, node.kernel.runs, node.label)

    def __call__(self, _outputs: Sequence[str], feeds: Mapping[str, Any]) -> Sequence[Any]:
        began = time.perf_counter()
        inputs = [name and _read_only(feeds[name]) for name in self._inputs]
        bodies = {
            name: Body(partial(_run_body, plan, parameters, [value.name for value in results], feeds), results)
            for name, plan, parameters, results in self._bodies
        }
        try:
            # Like onnxruntime, a kernel gives NaN and infinity without a warning.
            with np.errstate(all="ignore"):
                returned = self._function(*inputs, **self._attributes, **bodies)
            results = self._checked(returned if isinstance(returned, list | tuple) else [returned])
        except Error:
            raise
        except Exception as error:
            # NumPy also raises ValueError at a kernel that writes to its input.
            rejected = isinstance(error, _REJECTIONS) and "read-only" not in str(error)
            raise (InputError if rejected else EngineError)(f"{self._label}: {one_line(error)}") from error
        if self._profiler:
            self._profiler.record(self._place, time.perf_counter() - began)
        return results

    def _checked(self, results: Sequence[Any]) -> list[Any]:
        if self._outputs and len(results) != len(self._outputs):
            raise TypeError(f"its kernel gave {len(results)} results, and declares {len(self._outputs)}")
        return [_as_declared(result, value) for result, value in zip(results, self._outputs, strict=False) if value]


def _as_declared(result: Any, declared: Value) -> Any:
    if declared.dtype is None:
        return result
    array = np.asarray(result)
    if array.dtype != declared.dtype or not (declared.shape is None or shapes_agree(declared.shape, array.shape)):
        raise TypeError(f"its kernel gave {array.dtype}{format_shape(array.shape)}, and declares {declared}")
    return array


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value


def _run_body(
    plan: Executor, parameters: list[str], results: list[str], outer: Mapping[str, Any], *arguments: Any
) -> Any:
    cancel.check()
    return plan.run(results, {**outer, **dict(zip(parameters, arguments, strict=True))})
