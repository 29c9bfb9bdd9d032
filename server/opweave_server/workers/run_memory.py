"""The half of `--max-memory` that runs compute with, shared out among the workers."""

from opweave_server.protocol.errors import OutOfMemory, RequestError, Unavailable

# A run gets this much even when nothing is free, so that large runs never stop small ones.
_LEAST_GRANT = 32 << 20


class RunMemory:
    """Each run is granted a part, which the kernel enforces as its worker's RLIMIT_DATA. Only the event loop calls it.

    An allocation past that fails at once, before any page is touched. The run may then try again with all that is free.
    """

    def __init__(self, limit: int, threads: int) -> None:
        self.limit = limit
        self.granted = 0
        """To the runs that are going on."""
        self.kept = 0
        """What workers hold on to between runs, to use it again."""
        self.in_programs = 0
        """What the processes of Python models have grown by."""
        self._share = limit // (2 * threads)

    def grant(self, wanted: int) -> int:
        """An ordinary run's share, or as much of `wanted` as is free. The caller subtracts it from `granted` again."""
        free = self.limit - self.granted - self.kept - self.in_programs
        size = max(min(max(wanted, self._share), free - _LEAST_GRANT), _LEAST_GRANT)
        self.granted += size
        return size

    @property
    def is_mostly_free(self) -> bool:
        return self.granted <= self.limit // 8

    @property
    def keeps_too_much(self) -> bool:
        return self.kept > self.limit // 4

    def refusal(self, allowed: int) -> RequestError:
        """The error for a run that asked for all that was free, and for which `allowed` bytes were too few."""
        if allowed < self.limit // 2 and allowed < self.limit - 2 * _LEAST_GRANT:
            return Unavailable("other runs hold the memory that this request needs (--max-memory)")
        return OutOfMemory(
            f"the model needs more than {allowed} bytes for this request, and runs may take {self.limit} in all "
            "(half of --max-memory)"
        )
