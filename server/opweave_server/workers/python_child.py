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

from opweave import ModelError

_FINALIZE_SECONDS = 10


class Child:
    def __init__(self, setup: Mapping[str, Any]) -> None:
        """Start the process, and wait until its model is initialised."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-u", "-P", "-m", "opweave_server.workers.python_host", str(theirs.fileno())]
            # In a session of its own, so that Ctrl-C lets the server drain it.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._link = Connection(ours.detach())
        # A large message fills the socket, so the event loop does not write it itself.
        self._writer = ThreadPoolExecutor(1, "opweave-python")
        try:
            self._link.send(setup)
            problem, self.config = self._link.recv()
        except (EOFError, OSError):
            problem = f"its process ended with status {self._process.wait()}"
        if problem:
            self._link.close()
            self._reap()
            raise ModelError(f"{setup['file']}: {problem}")

    @property
    def pid(self) -> int:
        return self._process.pid

    def listen(
        self, loop: asyncio.AbstractEventLoop, on_message: Callable[..., None], on_end: Callable[[int], None]
    ) -> None:
        """Call back on the event loop with each message, and with the exit status once the process is gone."""

        def read() -> None:
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(on_message, *self._link.recv())
            loop.call_soon_threadsafe(on_end, self._reap())

        threading.Thread(target=read, daemon=True).start()

    def send(self, *message: Any) -> None:
        """If the process has died, `on_end` says so."""
        self._writer.submit(self._link.send, message)

    async def stop(self) -> None:
        self.send("stop")
        await asyncio.to_thread(self._reap)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _reap(self) -> int:
        try:
            return self._process.wait(_FINALIZE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()
