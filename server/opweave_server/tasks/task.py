"""What the text and picture tasks share: how a model carries its task, and how a request reaches it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, TypeAlias

from opweave import Array
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import RequestedOutput, Signature, TensorInfo
from opweave_server.scheduling.internal_request import InternalRequest, Listener
from opweave_server.scheduling.middleware.jobs import Job, Jobs, MakeJob
from opweave_server.scheduling.pipeline import Stage
from opweave_server.scheduling.policy import Policy
from opweave_server.workers.pool import Workers


class Task:
    """What one loaded model does with text or pictures. It holds no state of any request, so threads may share it."""

    name: str
    """Hugging Face's name for it, such as `text-classification`."""
    unlisted_inputs: Sequence[TensorInfo] = ()
    """What a v1 or v2 request may send in place of all the model's inputs. The first is the one that it must send.

    Metadata cannot mark an input as optional, so clients that send all that it lists would send both kinds.
    """
    unlisted_outputs: Sequence[TensorInfo] = ()
    """What such a request may ask for besides the model's outputs."""
    default_outputs: Sequence[TensorInfo] = ()
    """What such a request gets if it names no outputs, where that is not all the model's."""
    labels: Mapping[str, Sequence[str]] = {}
    """By output, for the classification extension. The labels of a config or of the model file come first."""

    def describe(self) -> str:
        """One line for the start-up table, `inspect` and the page: the task, and the steps around the model."""
        raise NotImplementedError

    def call(self, inputs: Any, parameters: Mapping[str, Any]) -> Job[Any]:
        """The task in Hugging Face's form. `inputs` is JSON, or a file's bytes. The result is JSON, arrays allowed."""
        raise NotImplementedError

    def translate(self, request: Request) -> MakeJob | None:
        """The job of a v1 or v2 request, whose result is the tensors that it wants. None runs the request as it is."""
        return None

    def is_light(self, request: Request) -> bool:
        """Whether the steps around the model take so little time for this request that they need no thread."""
        return False


class UnknownTask(Task):
    """Stands in where a model's files leave a step open. The model takes tensors, and task requests learn why not."""

    name = "unknown"

    def __init__(self, reason: str, unlisted_inputs: Sequence[TensorInfo] = ()) -> None:
        """`reason` names the parameter to set, or the file to mend. A v1 or v2 request with these inputs gets it."""
        self.reason, self.unlisted_inputs = reason, unlisted_inputs

    def translate(self, request: Request) -> MakeJob | None:
        if any(info.name in request.inputs for info in self.unlisted_inputs):
            raise BadRequest(f"the model only takes tensors: {self.reason}")
        return None

    def describe(self) -> str:
        return f"tensors only: {self.reason}"


Plan: TypeAlias = Callable[[Task], Job[Any]]
"""Makes a request's job, once the model's task is known. It may run in a worker thread."""


@dataclass(eq=False, kw_only=True)
class TaskSignature(Signature):
    """The signature of a model that has a task."""

    task: Task

    @classmethod
    def of(cls, signature: Signature, task: Task) -> "TaskSignature":
        outputs = [replace(info, labels=info.labels or task.labels.get(info.name, ())) for info in signature.outputs]
        given: dict[str, Any] = {field.name: getattr(signature, field.name) for field in fields(Signature)}
        given["outputs"] = outputs
        return cls(**given, task=task)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._inputs = {info.name: info for info in self.task.unlisted_inputs} | self._inputs
        self._outputs = {info.name: info for info in self.task.unlisted_outputs} | self._outputs
        self._unlisted = {info.name for info in self.task.unlisted_inputs}

    def unnamed_input(self, holds_strings: bool) -> TensorInfo:
        unlisted = self.task.unlisted_inputs
        return unlisted[0] if holds_strings and unlisted else super().unnamed_input(holds_strings)

    def check_complete(self, inputs: Collection[str]) -> None:
        if self._unlisted.isdisjoint(inputs):
            return super().check_complete(inputs)
        first = self.task.unlisted_inputs[0].name
        if first not in inputs:
            raise BadRequest(f"missing input '{first}' of model '{self.name}'")
        if not self._unlisted.issuperset(inputs):
            raise BadRequest(f"input '{first}' takes the place of all other inputs of model '{self.name}'")
        return None

    def check_together(self, inputs: Mapping[str, Array]) -> None:
        return super().check_together(inputs) if self._unlisted.isdisjoint(inputs) else self.check_complete(inputs)

    def layer(self, inner: Stage, policy: Policy, workers: Workers) -> Stage:
        """The stage that runs the task's jobs. It goes outside the cache."""
        return Jobs(inner, self._job_of, self.task.is_light, policy, workers)

    def _job_of(self, request: Request) -> MakeJob | None:
        if isinstance(request, TaskRequest):
            return partial(request.plan, self.task)
        if self.task.default_outputs and not self._unlisted.isdisjoint(request.inputs):
            binary = request.wanted[0].binary
            if request.wanted is self.all_outputs(binary):
                request.wanted = [RequestedOutput(info, info.name, binary) for info in self.task.default_outputs]
        return self.task.translate(request)


class TaskRequest(InternalRequest):
    """A request for a model's task. Its listener gets the job's result, or a RequestError."""

    def __init__(self, plan: Plan, size: int, listener: Listener) -> None:
        """`size` is the bytes of text or picture that `plan` holds."""
        super().__init__({}, (), {}, listener)
        self.plan, self.size = plan, size

    def decode(self, signature: Signature) -> None:
        task_of(signature)
        self.inputs, self.wanted = {}, ()

    def encode(self, signature: Signature, answers: Any) -> Any:
        return answers


def task_of(signature: Signature) -> Task:
    if not isinstance(signature, TaskSignature):
        raise BadRequest(
            f"model '{signature.name}' only takes tensors: none of its files or parameters describes a text or "
            "picture task. Use /v2/models/NAME/infer"
        )
    if isinstance(signature.task, UnknownTask):
        raise BadRequest(f"model '{signature.name}' only takes tensors: {signature.task.reason}")
    return signature.task
