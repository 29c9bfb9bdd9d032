"""Turns what bypasses the log into records: the lines of C libraries, of plugins and of Python models' processes."""

import logging
import os
import sys
import threading

_STDERR = 2
_MOST_LINE_CHARACTERS = 1 << 16
_LAST_LINES_SECONDS = 1


class StderrRelay(logging.NullHandler):
    """Puts a pipe in the place of standard error. It is a handler only so that `logging.shutdown` closes it."""

    def __init__(self) -> None:
        super().__init__()
        self.original = os.fdopen(os.dup(_STDERR), "w", encoding="utf-8")
        """Where the log itself must write from now on."""
        reading, writing = os.pipe()
        os.dup2(writing, _STDERR)
        os.close(writing)
        self._reader = threading.Thread(target=self._relay, args=[reading], daemon=True)
        self._reader.start()

    def _relay(self, reading: int) -> None:
        logger = logging.getLogger("stderr")
        with os.fdopen(reading, encoding="utf-8", errors="backslashreplace") as lines:
            while line := lines.readline(_MOST_LINE_CHARACTERS):
                if line := line.rstrip():
                    # That is how the command line begins its reason for giving up.
                    logger.log(logging.ERROR if line.startswith("Error: ") else logging.WARNING, "%s", line)

    def close(self) -> None:
        sys.stderr.flush()
        os.dup2(self.original.fileno(), _STDERR)
        # The pipe stays open for as long as a child process lives.
        self._reader.join(_LAST_LINES_SECONDS)
        super().close()
