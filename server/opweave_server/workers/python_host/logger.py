"""A model's log. Its lines go to the standard error that the process shares with the server."""

import logging
from enum import IntEnum

_log = logging.getLogger("opweave")


def configure_log(model_name: str, level: int) -> None:
    """The root logger is left alone, so that the model's own `logging.basicConfig` takes effect."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {model_name.replace('%', '%%')}: %(message)s"))
    _log.addHandler(handler)
    _log.setLevel(level)
    _log.propagate = False


class Logger:
    class LogLevel(IntEnum):
        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = tuple(LogLevel)

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        _log.log(level, message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log.debug(message)

    @staticmethod
    def log_info(message: str) -> None:
        _log.info(message)

    @staticmethod
    def log_warn(message: str) -> None:
        _log.warning(message)

    @staticmethod
    def log_error(message: str) -> None:
        _log.error(message)
