"""Starts the front's child processes through the fork server, carries their messages, and notices when they end."""

import asyncio
import gc
import os
import pickle
import re
import resource
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from opweave_server.observe.logs import log
from opweave_server.workers import fork_server
from opweave_server.workers.channel import Channel, new_shared_memory

# A process closes its socket a moment before it ends, and its own exit status says more than our SIGKILL would.
_EXIT_SECONDS = 1
_HARD_DATA_LIMIT = resource.getrlimit(resource.RLIMIT_DATA)[1]
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def describe_exit(status: int) -> str:
    """Such as "was ended by SIGSEGV", for a status in the form of `subprocess`."""
    names = {-number: number.name for number in signal.Signals}
    return f"was ended by {names[status]}" if status in names else f"ended with status {status}"


class WorkerDied(Exception):
    """What a run gets in place of its outcome. `was_alone` says that the process was working on nothing else."""

    def __init__(self, status: int, was_alone: bool) -> None:
        super().__init__(describe_exit(status))
        self.was_alone = was_alone
        self.crashed = -status not in _FROM_OUTSIDE
        """Whether it ended by its own doing, rather than by that of an operator or of the OOM killer."""


class Process:
    """One child, as the front sees it. Only the event loop calls it."""

    on_message: Callable[..., None]
    """Its owner sets this before it first sends."""
    on_end: Callable[[int], None] | None = None
    """Gets its exit status, after its last message."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid, self.channel = pid, channel
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()
        """Its exit status."""
        self._is_writing, self._is_open = False, True
        self._memory_limit = 0
        self._descriptor = channel.socket.fileno()
        self._loop.add_reader(self._descriptor, self._read)

    def send(self, *message: Any) -> None:
        """A message to a process that has died is dropped, and `on_end` tells of the death."""
        if self._is_open:
            self.channel.write(message)
            if not self._is_writing:
                self._write()

    def kill(self) -> None:
        if not self.ended.done():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def limit_memory(self, size: int) -> None:
        """Make its allocations fail once `data_bytes` would pass this size."""
        if size == self._memory_limit:
            return
        self._memory_limit = size
        limit = size if _HARD_DATA_LIMIT == resource.RLIM_INFINITY else min(size, _HARD_DATA_LIMIT)
        with suppress(ProcessLookupError):
            resource.prlimit(self.pid, resource.RLIMIT_DATA, (limit, _HARD_DATA_LIMIT))

    def data_bytes(self) -> int:
        """Its private, writable address space, touched or not."""
        return self._status_bytes("VmData")

    def resident_bytes(self) -> int:
        """What it has in memory, other than files and shared memory."""
        return self._status_bytes("RssAnon")

    def _status_bytes(self, field: str) -> int:
        with suppress(FileNotFoundError, ProcessLookupError):
            if found := re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{self.pid}/status").read_text()):
                return int(found[1]) << 10
        return 0

    async def wait(self, seconds: float = 0) -> None:
        """Wait for it to end, and kill it once `seconds` have passed."""
        timer = self._loop.call_later(seconds, self.kill)
        await asyncio.shield(self.ended)
        timer.cancel()

    def on_exit(self, status: int) -> None:
        while self._is_open and self._read():
            pass
        self._close()
        self.ended.set_result(status)
        if self.on_end:
            self.on_end(status)

    def _write(self) -> None:
        try:
            is_done = self.channel.flush()
        except BlockingIOError:
            is_done = False
        except OSError:
            # It has died. What it sent before that is still to be read.
            is_done = True
        if is_done and self._is_writing:
            self._loop.remove_writer(self._descriptor)
        elif not (is_done or self._is_writing):
            self._loop.add_writer(self._descriptor, self._write)
        self._is_writing = not is_done

    def _read(self) -> bool:
        """Returns whether there may be more to read."""
        try:
            message = self.channel.read()
        except BlockingIOError:
            return False
        except Exception as error:
            if not isinstance(error, EOFError | OSError):
                log.error("worker %d sent a message that cannot be read: %r", self.pid, error)
            self._close()
            self._loop.call_later(_EXIT_SECONDS, self.kill)
            return False
        if message:
            self.on_message(*message)
        return True

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self.channel.close()


class Supervisor:
    """The front's end of the fork server. Every worker, of a graph or of a Python model, comes from `spawn`."""

    def __init__(self, scratch: Path, plugins: Sequence[str] = ()) -> None:
        """`scratch` is a folder that goes when the front does. Each worker imports `plugins`."""
        self.scratch, self._plugins = scratch, plugins
        self._control: socket.socket | None = None
        self._pid = 0
        self._processes: dict[int, Process] = {}
        self._turn = asyncio.Lock()
        self._starting: tuple[asyncio.Future[Process], Channel] | None = None

    def fork(self) -> None:
        """Make the fork server as a copy of this process, so that it shares the memory of the imported libraries.

        That is only safe before there is an event loop, a port or a session. A later fork server is a new interpreter.
        """
        sys.stdout.flush()
        # Our own collector must not write to the shared pages either.
        gc.freeze()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            if not (pid := os.fork()):
                self._control.close()
                fork_server.run(theirs, str(self.scratch))
        self._pid = pid

    async def spawn(self, module: str, preload: Sequence[str] = ()) -> Process:
        """Start a child that runs `module.serve`, or raise OSError. The fork server first imports `preload`."""
        spawning = asyncio.ensure_future(self._spawn(module, preload))
        try:
            return await asyncio.shield(spawning)
        except asyncio.CancelledError:
            spawning.add_done_callback(_kill_unwanted)
            raise

    def stop(self) -> None:
        """End every child, wait until they have gone, and remove the scratch folder."""
        for process in self._processes.values():
            process.kill()
        if self._control:
            self._control.close()
            self._control = None
            os.waitpid(self._pid, 0)
        shutil.rmtree(self.scratch, ignore_errors=True)

    async def _spawn(self, module: str, preload: Sequence[str]) -> Process:
        async with self._turn:
            loop, control = asyncio.get_running_loop(), self._control or self._start_interpreter()
            loop.add_reader(control.fileno(), self._read, control)
            ours, theirs = socket.socketpair()
            try:
                with theirs, os.fdopen(new_shared_memory()) as shared:
                    channel = Channel(ours, shared.fileno(), is_front=True)
                    request = pickle.dumps((module, [*self._plugins, *preload]))
                    socket.send_fds(control, [request], [theirs.fileno(), shared.fileno()])
                ours.setblocking(False)
                started: asyncio.Future[Process] = loop.create_future()
                self._starting = started, channel
                return await started
            except OSError:
                ours.close()
                raise
            finally:
                self._starting = None

    def _start_interpreter(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            theirs.set_inheritable(True)
            command = [
                sys.executable,
                "-P",
                "-m",
                fork_server.__name__,
                str(theirs.fileno()),
                str(self.scratch),
                *sys.path,
            ]
            self._pid = os.posix_spawn(sys.executable, command, os.environ)
        self._control = ours
        return ours

    def _read(self, control: socket.socket) -> None:
        try:
            data = control.recv(fork_server.MOST_MESSAGE_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        match pickle.loads(data) if data else None:
            case "started", pid:
                assert self._starting
                self._processes[pid] = Process(pid, self._starting[1])
                self._starting[0].set_result(self._processes[pid])
            case "failed", cause:
                assert self._starting
                self._starting[0].set_exception(OSError(cause))
            case "ended", pid, status:
                self._processes.pop(pid).on_exit(status)
            case _:
                self._on_fork_server_death(control)

    def _on_fork_server_death(self, control: socket.socket) -> None:
        """The kernel has killed its children with it. The next `spawn` replaces it."""
        log.error("the fork server has died, and all workers with it")
        loop = asyncio.get_running_loop()
        loop.remove_reader(control.fileno())
        control.close()
        processes, self._processes, self._control = self._processes, {}, None
        if self._starting and not self._starting[0].done():
            self._starting[0].set_exception(OSError("the fork server has died"))
        for pid, process in processes.items():
            fork_server.kill_group(pid)
            process.on_exit(-signal.SIGKILL)
        loop.run_in_executor(None, _reap, self._pid, list(processes))


def _kill_unwanted(spawning: asyncio.Future[Process]) -> None:
    if not spawning.cancelled() and not spawning.exception():
        spawning.result().kill()


def _reap(pid: int, groups: Sequence[int]) -> None:
    """A front that is PID 1 has inherited the dead fork server's children."""
    os.waitpid(pid, 0)
    for group in groups:
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-group, 0)
