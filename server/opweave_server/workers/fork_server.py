"""The process that all workers are forked from. It has imported the libraries, and never touches a model.

The front sends it `(module, preload)` with the two descriptors of a channel, and it answers `("started", pid)` or
`("failed", cause)`. The new child calls `module.serve(socket, shared_memory)`. When a child ends, the fork server
kills what that child had started and sends `("ended", pid, status)`. When the front has gone, it kills everything.
"""

import ctypes
import gc
import logging
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

MOST_MESSAGE_BYTES = 1 << 16
# From <linux/prctl.h>.
_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
# How long an idle Python model gets to finalise once the front has gone.
_ORPHAN_SECONDS = 1
_libc = ctypes.CDLL(None)


def run(control: socket.socket, scratch: str) -> NoReturn:
    """Be the fork server. `scratch` is the front's folder, which a front that is killed cannot remove itself."""
    _exit_after(_ForkServer(control, scratch).serve)


class _ForkServer:
    def __init__(self, control: socket.socket, scratch: str) -> None:
        self._control, self._scratch = control, scratch
        self._children: set[int] = set()
        self._wakeup = socket.socketpair()

    def serve(self) -> None:
        # In a session of its own, so that Ctrl-C reaches only the front, which then drains the workers.
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        _libc.prctl(_SET_NAME, b"opweave-fork", 0, 0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        # The front's log may need a thread, which a fork does not copy. Plain standard error reaches that log.
        logging.getLogger().handlers.clear()
        logging.captureWarnings(False)
        # Whatever a worker leaves behind becomes our child, even if it left the worker's process group.
        _libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._wakeup[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        with suppress(EOFError, ConnectionError):
            while True:
                ready, _, _ = select.select([self._control, self._wakeup[0]], [], [])
                if self._wakeup[0] in ready:
                    self._wakeup[0].recv(MOST_MESSAGE_BYTES)
                    for pid, status in self._reap():
                        self._send("ended", pid, status)
                if self._control in ready:
                    self._take_request()
        self._end_all()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _send(self, *message: Any) -> None:
        self._control.send(pickle.dumps(message))

    def _take_request(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._control, MOST_MESSAGE_BYTES, 2)
        if not data:
            raise EOFError
        module, preload = pickle.loads(data)
        try:
            for name in module, *preload:
                import_module(name)
            # The collector would otherwise write to every object in each child, and so copy the pages that they share.
            gc.freeze()
            parent = os.getpid()
            if not (pid := os.fork()):
                _exit_after(partial(self._be_worker, parent, module, descriptors))
        except Exception as error:
            self._send("failed", str(error))
        else:
            self._children.add(pid)
            self._send("started", pid)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _be_worker(self, parent: int, module: str, descriptors: Sequence[int]) -> None:
        os.setsid()
        _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        _libc.prctl(_SET_NAME, b"opweave-worker", 0, 0, 0)
        if os.getppid() != parent:
            return
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in (self._control, *self._wakeup):
            each.close()
        # If memory runs out all the same, the kernel should pick a worker rather than the front. /proc may be locked.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        import_module(module).serve(*descriptors)

    def _reap(self) -> list[tuple[int, int]]:
        """The workers that have ended, each with its exit status."""
        ended = []
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if (pid := child[0]) in self._children:
                    self._children.remove(pid)
                    kill_group(pid)
                    ended.append((pid, os.waitstatus_to_exitcode(child[1])))
        return ended

    def _end_all(self) -> None:
        import psutil

        deadline = time.monotonic() + _ORPHAN_SECONDS
        while self._children and time.monotonic() < deadline:
            time.sleep(0.01)
            self._reap()
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)
            self._reap()


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """A forked process must never return into the code of the process that it is a copy of."""
    status = 1
    try:
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _descriptor, _scratch, *sys.path = sys.argv[1:]
    run(socket.socket(fileno=int(_descriptor)), _scratch)
