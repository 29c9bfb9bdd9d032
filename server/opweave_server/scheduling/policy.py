"""What a model's config asks of its scheduler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

DEFAULT_MAX_BATCH_SIZE = 32
DEFAULT_QUEUE_SIZE = 1024


@dataclass(frozen=True)
class QueuePolicy:
    """How many requests may wait at one priority level, and for how long."""

    most_requests: int = DEFAULT_QUEUE_SIZE
    timeout: float = 0
    """Seconds in the queue, or 0 for no limit."""
    takes_request_timeout: bool = True
    delays: bool = False
    """Whether a request past its timeout goes behind the others, instead of being refused."""


@dataclass(frozen=True)
class Policy:
    """The limits on one model's batches and queues. The defaults are those of a model with no config."""

    most_rows: int = DEFAULT_MAX_BATCH_SIZE
    most_running: int | None = None
    preferred_rows: Sequence[int] = ()
    delay: float = 0
    """How many seconds a request may wait for a fuller batch."""
    priority_levels: int = 0
    default_level: int = 0
    default_queue: QueuePolicy = field(default_factory=QueuePolicy)
    queues: Mapping[int, QueuePolicy] = field(default_factory=dict)

    @property
    def shapes_queues(self) -> bool:
        """Whether the config says which requests may wait, which is otherwise left to their expected delay."""
        return bool(self.priority_levels) or self.default_queue != QueuePolicy()

    @property
    def most_waiting(self) -> int:
        """The bound over all priority levels."""
        usual_levels = max(1, self.priority_levels) - len(self.queues)
        return usual_levels * self.default_queue.most_requests + sum(q.most_requests for q in self.queues.values())

    @property
    def shapes_batches(self) -> bool:
        """Whether the config chooses the size of batches, which is otherwise left to measured cost."""
        return bool(self.delay or self.preferred_rows)
