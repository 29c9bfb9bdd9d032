"""One child process that hosts a `model.py`, as the server sees it. `python_host` is the other end."""

import asyncio
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_FINALIZE_SECONDS = 10
# -P keeps the working directory off sys.path. -B writes no bytecode into the model's folder, which is watched for
# changes, and where cached bytecode could outlive a quick edit.
_COMMAND = [sys.executable, "-u", "-P", "-B", "-m", "opweave_server.workers.python_host"]


class Child:
    """Starts the process and carries its messages. Only the event loop calls it."""

    def __init__(self, setup: Mapping[str, Any], on_message: Callable[..., None]) -> None:
        """`on_message` runs on the event loop. Its last call is `("ended", exit status)`."""
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the server, which then drains it.
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._link = Connection(ours.detach())
        # A large message fills the socket, so the event loop does not write it itself.
        self._writer = ThreadPoolExecutor(1, "opweave-python")
        self._writer.submit(self._link.send, setup)
        threading.Thread(target=self._read, args=[asyncio.get_running_loop(), on_message], daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def _read(self, loop: asyncio.AbstractEventLoop, on_message: Callable[..., None]) -> None:
        with suppress(EOFError, OSError):
            while True:
                loop.call_soon_threadsafe(on_message, *self._link.recv())
        self._writer.submit(self._link.close)
        loop.call_soon_threadsafe(on_message, "ended", self._reap())

    def send(self, *message: Any) -> None:
        """A message to a process that has died is dropped: `on_message` hears of the death."""
        self._writer.submit(self._link.send, message)

    async def stop(self) -> None:
        """Let the model finalise, and kill it if that takes too long."""
        self.send("stop")
        await asyncio.to_thread(self._reap)

    def kill(self) -> None:
        self._process.kill()

    def _reap(self) -> int:
        try:
            return self._process.wait(_FINALIZE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()
