"""The log, and its settings as the protocol names them."""

import json
import logging
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from opweave_server.observe.log_writer import LogWriter
from opweave_server.observe.stderr import StderrRelay

log = logging.getLogger("opweave")
_DATE_FORMATS = {"default": "%Y-%m-%d %H:%M:%S", "ISO8601": "%Y-%m-%dT%H:%M:%S%z"}
_SWITCHES = {logging.INFO: "log_info", logging.WARNING: "log_warning", logging.DEBUG: "log_verbose_level"}


class LogSettings:
    """Sets up the log, and applies the changes that clients ask for."""

    def __init__(self, file: str = "", as_json: bool = False) -> None:
        """With `as_json`, whatever else is written to standard error goes through the log too."""
        self._as_json = as_json
        self.values: dict[str, Any] = {
            "log_file": file,
            "log_info": True,
            "log_warning": True,
            "log_error": True,
            "log_verbose_level": 0,
            "log_format": "default",
        }
        self._handler = LogWriter(Path(file).open("a", encoding="utf-8") if file else sys.stderr)  # noqa: SIM115
        self._handler.addFilter(lambda record: bool(self.values[_SWITCHES.get(record.levelno, "log_error")]))
        logging.getLogger().addHandler(self._handler)
        self.update({})
        if as_json:
            logging.captureWarnings(True)
            self._handler.stream = StderrRelay().original

    def flush(self) -> None:
        """Let the lines so far come before what is printed next."""
        self._handler.flush()

    def update(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Apply all of the changes or, with a ValueError, none. Returns the settings."""
        for key, value in changes.items():
            if key not in self.values or type(value) is not type(self.values[key]):
                raise ValueError(f"{key!r} is not a log setting that takes {value!r}")
            if key == "log_file" and value != self.values[key]:
                raise ValueError("log_file can only be set on the command line")
            if (key == "log_format" and value not in _DATE_FORMATS) or (key == "log_verbose_level" and value < 0):
                raise ValueError(f"{key} cannot be {value!r}")
        self.values.update(changes)
        log.setLevel(logging.DEBUG if self.values["log_verbose_level"] else logging.INFO)
        text = _TextFormatter("%(asctime)s %(levelname)s %(message)s", _DATE_FORMATS[self.values["log_format"]])
        self._handler.setFormatter(_JsonFormatter() if self._as_json else text)
        return self.values


def log_event(message: str, fields: Mapping[str, str | float]) -> None:
    """A line whose values a program can read back."""
    log.info(message, extra={"fields": fields})


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = [f"{key}={value!r}" for key, value in getattr(record, "fields", {}).items()]
        return " ".join([printable(super().formatMessage(record)), *pairs])

    def formatException(self, ei: Any) -> str:
        # Indented, so that no line of an error's text can pass for a line of the log.
        return "\n".join(f"  {printable(line)}" for line in super().formatException(ei).split("\n"))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        # All ASCII, so that no reader finds a line break or a control character in it.
        return json.dumps(line)


def printable(text: str) -> str:
    """Names come from clients and from model files, and must neither forge a line nor drive the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
