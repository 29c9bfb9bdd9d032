"""An ensemble: each step is a request to another model, and so is batched with that model's other requests."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from opweave import Array
from opweave_server.config.spec import Step
from opweave_server.protocol.errors import RequestError
from opweave_server.protocol.request import Request
from opweave_server.scheduling.internal_request import InternalRequest, Route, fitted
from opweave_server.scheduling.pipeline import Answers, Stage


class Ensemble(Stage):
    """The last stage of an ensemble's pipeline. It sends each step as soon as the step's inputs exist."""

    def __init__(self, steps: Sequence[Step], route: Route) -> None:
        """`steps` are in an order in which they can run."""
        self.steps, self.route = steps, route

    def start(self, request: Request) -> None:
        if self.pipeline.signature.batched:
            request.rows = request.first_size()
        _Run(self, request).begin()


@dataclass
class _Branch:
    """The tensors so far. Each reply of a decoupled step opens a branch, in which the later steps run again."""

    tensors: ChainMap[str, Array | None]
    done: set[Step | None] = field(default_factory=set)
    """The steps that were sent, and None once the branch has replied."""
    children: list["_Branch"] = field(default_factory=list)

    def walk(self) -> Iterator["_Branch"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def claims(self, step: Step | None, names: Sequence[str]) -> bool:
        """Whether these tensors are all here, and at least one is this branch's own. True only once for a step."""
        own = len(self.tensors.maps) == 1 or not self.tensors.maps[0].keys().isdisjoint(names)
        if step in self.done or not own or any(name not in self.tensors for name in names):
            return False
        self.done.add(step)
        return True


class _Run:
    """One request's way through the steps."""

    def __init__(self, ensemble: Ensemble, request: Request) -> None:
        self._ensemble, self._request, self._signature = ensemble, request, ensemble.pipeline.signature
        self._outputs = [wanted.tensor.name for wanted in request.wanted]
        self._needed = set(self._outputs)
        self._steps: list[Step] = []
        for step in reversed(ensemble.steps):
            if not self._needed.isdisjoint(step.outputs.values()):
                self._steps.insert(0, step)
                self._needed.update(step.inputs.values())
        # An optional input that was left out is None, so that no step waits for it.
        self._root = _Branch(ChainMap({info.name: request.inputs.get(info.name) for info in self._signature.inputs}))
        self._under_way: set[Request] = set()
        self._advancing = 0
        self._error: Exception | None = None
        self._started = perf_counter()

    def begin(self) -> None:
        self._request.on_abandon = lambda _: self._call_off()
        self._advance(self._root, None, {})

    def _heard(
        self, branch: _Branch, step: Step, call: InternalRequest, outcome: Answers | RequestError | None, last: bool
    ) -> None:
        if last:
            self._under_way.discard(call)
        if isinstance(outcome, RequestError):
            self._error = self._error or outcome.within(f"in ensemble '{self._signature.name}', step '{step.model}': ")
        elif outcome is not None and (not last or call.emitted):
            branch.children.append(_Branch(branch.tensors.new_child()))
            branch = branch.children[-1]
        self._advance(branch, step, outcome if isinstance(outcome, Mapping) else None)

    def _advance(self, branch: _Branch, step: Step | None, answers: Answers | None) -> None:
        # A step may answer before its request has even been routed, so this can be entered again meanwhile.
        self._advancing += 1
        try:
            if answers is not None and not (self._error or self._request.abandoned):
                branch.tensors.update(
                    {tensor: answers.get(name) for name, tensor in step.outputs.items()} if step else {}
                )
                for each in list(branch.walk()):
                    self._send_ready_steps(each)
                    if self._signature.decoupled and each.claims(None, self._outputs):
                        self._ensemble.outer.emit(self._request, self._answers(each))
        except Exception as error:
            self._error = error
        if self._error:
            self._call_off()
        self._advancing -= 1
        if not (self._under_way or self._advancing):
            self._end()

    def _send_ready_steps(self, branch: _Branch) -> None:
        for step in self._steps:
            if not self._error and branch.claims(step, list(step.inputs.values())):
                inputs = {name: a for name, tensor in step.inputs.items() if (a := branch.tensors[tensor]) is not None}
                outputs = [name for name, tensor in step.outputs.items() if tensor in self._needed]
                call = InternalRequest(inputs, outputs, self._request.parameters, partial(self._heard, branch, step))
                call.id, call.origin = self._request.id, self._request
                self._under_way.add(call)
                self._ensemble.route(step.model, step.version, call)

    def _call_off(self) -> None:
        for call in list(self._under_way):
            if not call.abandoned:
                call.abandon()

    def _answers(self, branch: _Branch) -> Answers:
        answers = {}
        for wanted in self._request.wanted:
            info, array = wanted.tensor, branch.tensors.get(wanted.tensor.name)
            if array is not None:
                answers[info.name] = fitted(array, info)
        return answers

    def _end(self) -> None:
        ensemble, request, ended = self._ensemble, self._request, perf_counter()
        request.on_abandon = None
        try:
            if self._error:
                raise self._error
            answers = None if self._signature.decoupled else self._answers(self._root)
        except Exception as error:
            return ensemble.outer.fail(request, error)
        ensemble.pipeline.stats.record_batch(request.rows, ended - self._started)
        return ensemble.outer.succeed(request, answers, self._started, ended)
