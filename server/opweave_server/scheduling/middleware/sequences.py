"""Sequences: requests with one id run in order, with control inputs, and with state that the server holds."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opweave import Array
from opweave.graph import DType
from opweave.model import Variable
from opweave_server.protocol.errors import BadRequest, Unavailable, shown
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import RequestedOutput, TensorInfo
from opweave_server.scheduling.pipeline import Answers, Layer, Stage

MOST_SEQUENCES = 65536
# States outlive their requests, so they must leave room for the requests that would end them.
_MOST_STATE_SHARE = 3 / 4
SequenceId = int | str


@dataclass(frozen=True)
class Control:
    """An input through which the server tells the model where a request stands in its sequence."""

    name: str
    kind: str
    """START, END, READY or CORRID."""
    dtype: DType
    rank: int
    false_true: Sequence[float] = (0, 1)


@dataclass(frozen=True)
class SequencePolicy:
    """How one model's sequences run, from its `sequence_batching` or from the variables in its file."""

    idle_seconds: float
    controls: Sequence[Control] = ()
    states: Sequence[Variable] = ()
    slots: int = MOST_SEQUENCES
    """How many sequences run at once. The others wait, which matters for a model that keeps state of its own."""
    required: bool = True
    """If not, a request with no sequence id is a whole sequence by itself."""
    iterative: bool = False
    """Whether each request is a whole sequence, which the model runs in steps by rescheduling it."""


@dataclass(eq=False)
class _Sequence:
    """One open sequence, with its state and its waiting requests."""

    id: SequenceId | None
    waiting: deque[Request] = field(default_factory=deque)
    state: Mapping[str, Array] = field(default_factory=dict)
    held: int = 0
    """The bytes of its state, which count against `--max-memory`."""
    slot: int | None = None
    ended: bool = False
    running: bool = False
    lost: str = ""
    """Why its state is not what its client believes, until it is started again."""
    timer: asyncio.TimerHandle | None = None


class Sequences(Layer):
    """Lets one step of each sequence through at a time, and carries the state from each step to the next."""

    keeps_order = is_stateful = True

    def __init__(self, inner: Stage, policy: SequencePolicy) -> None:
        super().__init__(inner)
        self.predecessors: list[Sequences] = []
        """The stages of the versions that this one replaced. A sequence ends on the version that it began on."""
        self._policy = policy
        self._state_outputs = [
            RequestedOutput(TensorInfo(state.output, "", None), state.output) for state in policy.states
        ]
        self._open: dict[SequenceId, _Sequence] = {}
        self._running: dict[Request, tuple[_Sequence, Sequence[RequestedOutput]]] = {}
        self._backlog: deque[_Sequence] = deque()
        self._free_slots: list[int] = []
        self._used_slots = 0
        self._ending = False
        self._new_ids = itertools.count(1)

    @property
    def is_in_use(self) -> bool:
        return bool(self._open)

    def start(self, request: Request) -> None:
        if self._policy.iterative and not request.parameters.get("sequence_id"):
            request.parameters = {**request.parameters, "sequence_id": self._unused_id(), "sequence_start": True}
        key = self._id_of(request)
        starts, ends = _flags(request)
        sequence = None if key is None else self._open.get(key)
        if not starts and (sequence is None or sequence.ended):
            self.predecessors = [each for each in self.predecessors if each.is_in_use]
            if holder := next((each for each in self.predecessors if key in each._open), None):
                return self.pipeline.hand_over(request, holder.pipeline)
            raise BadRequest(
                f"inference request for sequence {shown(key)} to model '{self.pipeline.signature.name}' must specify "
                "the START flag on the first request of the sequence; it may have been idle for too long"
            )
        sequence = sequence or self._begin(key)
        sequence.ended = ends or self._ending or self._policy.iterative
        sequence.waiting.append(request)
        self.depth += 1
        return self._continue(sequence)

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        if (lost := self._running[request][0].lost) and not _flags(request)[0]:
            return self.fail(request, BadRequest(f"{lost}; START it again"))
        if answers and self._policy.states and not _flags(request)[1]:
            try:
                self._keep_state(self._running[request][0], answers)
            except Unavailable as error:
                return self.fail(request, error)
        sequence, request.wanted = self._running.pop(request)
        sequence.lost = ""
        super().succeed(request, answers, started, computed)
        sequence.running = False
        return self._continue(sequence)

    def _keep_state(self, sequence: _Sequence, answers: Answers) -> None:
        new = {state.input: answers[state.output] for state in self._policy.states if state.output in answers}
        size, memory = sum([array.nbytes for array in {**sequence.state, **new}.values()]), self.pipeline.memory
        if size > sequence.held and memory.in_sequences + size - sequence.held > memory.limit * _MOST_STATE_SHARE:
            raise Unavailable("the states of open sequences hold all the memory that they may (--max-memory)")
        self._hold(sequence, size)
        # Copied, because a view would keep its whole batch alive.
        sequence.state = {**sequence.state, **{name: array.copy() for name, array in new.items()}}

    def _hold(self, sequence: _Sequence, size: int) -> None:
        memory, growth, sequence.held = self.pipeline.memory, size - sequence.held, size
        memory.held += growth
        memory.in_sequences += growth

    def lose_state(self, is_lost: Callable[[int], bool]) -> None:
        for sequence in self._open.values():
            if sequence.slot is not None and is_lost(sequence.slot):
                sequence.lost = "the sequence lost its state with the model's process"

    def fail(self, request: Request, error: Exception) -> None:
        sequence, _ = self._running.pop(request)
        # A client that has gone never learns that its step failed, and would go on as if it had run.
        if request.abandoned and not sequence.lost:
            sequence.lost = "a step of the sequence failed after its client had gone"
        super().fail(request, error)
        sequence.running = False
        self._continue(sequence)

    def _unused_id(self) -> SequenceId:
        as_text = any(control.kind == "CORRID" and control.dtype.kind == "O" for control in self._policy.controls)
        return next(key for number in self._new_ids if (key := str(number) if as_text else number) not in self._open)

    def _id_of(self, request: Request) -> SequenceId | None:
        key, name = request.parameters.get("sequence_id", 0), self.pipeline.signature.name
        if type(key) not in (int, str):
            raise BadRequest(f"the parameter sequence_id is {shown(key)}, not an integer or a string")
        if not key and self._policy.required:
            raise BadRequest(f"inference request to model '{name}' must specify a non-zero or non-empty correlation ID")
        if self._policy.required and self.pipeline.signature.batched and request.first_size() != 1:
            raise BadRequest(f"inference request to model '{name}' must have a batch size of 1, as part of a sequence")
        for control in self._policy.controls:
            if control.kind == "CORRID" and not _holds(control.dtype, key):
                raise BadRequest(f"the sequence_id {shown(key)} does not fit the type of input '{control.name}'")
        return key or None

    def _begin(self, key: SequenceId | None) -> _Sequence:
        if len(self._open) >= MOST_SEQUENCES:
            raise Unavailable(f"{MOST_SEQUENCES} sequences are open, which is the limit")
        sequence = _Sequence(key)
        if key is not None:
            self._open[key] = sequence
        # An open sequence counts as work in flight, so that its version is neither evicted nor dropped under it.
        self.pipeline.in_flight += 1
        if self._free_slots:
            sequence.slot = self._free_slots.pop()
        elif self._used_slots < self._policy.slots:
            sequence.slot, self._used_slots = self._used_slots, self._used_slots + 1
        else:
            self._backlog.append(sequence)
        return sequence

    def _continue(self, sequence: _Sequence) -> None:
        if sequence.running or sequence.slot is None:
            return
        if sequence.timer:
            sequence.timer.cancel()
        if sequence.waiting:
            self._run(sequence, sequence.waiting.popleft())
        elif sequence.ended:
            self._close(sequence)
        else:
            sequence.timer = asyncio.get_running_loop().call_later(self._policy.idle_seconds, self._close, sequence)

    def _run(self, sequence: _Sequence, request: Request) -> None:
        starts, ends = _flags(request)
        if starts:
            sequence.state = {state.input: state.initial for state in self._policy.states}
        signals = {"START": starts, "END": ends, "READY": True}
        for control in self._policy.controls:
            value = sequence.id if control.kind == "CORRID" else control.false_true[signals[control.kind]]
            request.inputs[control.name] = np.full((1,) * control.rank, value, control.dtype)
        request.inputs.update(sequence.state)
        sequence.running, request.slot = True, sequence.slot
        self.depth -= 1
        self._running[request] = sequence, request.wanted
        request.wanted = [*request.wanted, *self._state_outputs]
        super().start(request)
        # Dropping one request would leave those after it with the wrong state.
        request.on_abandon = None

    def _close(self, sequence: _Sequence) -> None:
        assert sequence.slot is not None
        self._hold(sequence, 0)
        if sequence.id is not None:
            del self._open[sequence.id]
        if self._backlog:
            successor = self._backlog.popleft()
            successor.slot = sequence.slot
            self._continue(successor)
        else:
            self._free_slots.append(sequence.slot)
        self.pipeline.release()

    def end_all(self) -> None:
        """Close each sequence after the requests that it has, because no more will be let in."""
        self._ending = True
        for sequence in list(self._open.values()):
            sequence.ended = True
            self._continue(sequence)


def _flags(request: Request) -> tuple[bool, bool]:
    if not request.parameters.get("sequence_id"):
        return True, True
    starts, ends = (request.parameters.get(key, False) for key in ("sequence_start", "sequence_end"))
    if not (isinstance(starts, bool) and isinstance(ends, bool)):
        raise BadRequest("the parameters sequence_start and sequence_end must be true or false")
    return starts, ends


def _holds(dtype: DType, key: SequenceId) -> bool:
    return (
        dtype.kind == "O"
        if isinstance(key, str)
        else dtype.kind in "iu" and np.iinfo(dtype).min <= key <= np.iinfo(dtype).max
    )
