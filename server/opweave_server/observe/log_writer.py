"""Writes the log from a thread, so that a reader who has stopped reading stops nothing else."""

import logging
import queue
import threading
from contextlib import suppress
from typing import TextIO

MOST_WAITING_CHARACTERS = 8 << 20
_LAST_LINES_SECONDS = 2


class LogWriter(logging.Handler):
    """Keeps lines until they can be written. Past a bound it drops them, and then says how many it dropped."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream
        self._lines = queue.SimpleQueue[str | threading.Event]()
        # Each count has one writer, so neither needs a lock of its own.
        self._queued = self._written = self._dropped = 0
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued - self._written > MOST_WAITING_CHARACTERS:
            self._dropped += 1
            return
        self._report_dropped()
        try:
            self._put(record)
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        """Wait a little for the lines so far."""
        if self._thread:
            self._report_dropped()
            self._lines.put(done := threading.Event())
            done.wait(_LAST_LINES_SECONDS)

    def _report_dropped(self) -> None:
        if self._dropped:
            message, self._dropped = f"{self._dropped} lines were dropped, because the log was not being read", 0
            self._put(logging.LogRecord("opweave", logging.WARNING, "", 0, message, None, None))

    def _put(self, record: logging.LogRecord) -> None:
        line = self.format(record) + "\n"
        self._queued += len(line)
        self._lines.put(line)
        if not self._thread:
            # Not sooner, because the server forks as it starts, and a fork must not meet a running thread.
            self._thread = threading.Thread(target=self._write, name="log", daemon=True)
            self._thread.start()

    def _write(self) -> None:
        while True:
            if isinstance(line := self._lines.get(), threading.Event):
                line.set()
                continue
            # A full disk or a closed pipe leaves nowhere to report it.
            with suppress(OSError, ValueError):
                self.stream.write(line)
                self.stream.flush()
            self._written += len(line)
