"""The errors that opweave raises."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

COMPILED_FOR_AN_NPU = (
    "is a binary that was compiled for one NPU (NBG). Export the network from Acuity as an ovxlib application, without "
    "--pack-nbg-unify, and load its vnn_NAME.c, with vnn_NAME.h and NAME.export.data beside it"
)


class Error(Exception):
    """Any failure of opweave."""


class ModelError(Error):
    """The model cannot be loaded."""


class UnknownTensorError(ModelError):
    """An output was asked for that the model does not have."""

    def __init__(self, name: str, hint: str = "") -> None:
        super().__init__(f"the model has no tensor '{name}'{hint}")
        self.name = name


class InputError(Error):
    """The inputs are wrong, or a node rejected their values."""


class EngineError(Error):
    """A run failed through no fault of its inputs: memory ran out, or a kernel is faulty."""


@contextmanager
def reading(file: Path | str) -> Iterator[None]:
    """Puts the file's name to the errors of its reader.

    A file can contradict itself in more ways than a reader can test for. Each shows as a wrong type, index or value.
    """
    try:
        yield
    except UnknownTensorError:
        raise
    except ModelError as error:
        if isinstance(file, str) or str(error).startswith((str(file), file.name)):
            raise
        raise ModelError(f"{file.name}: {error}") from error
    except RecursionError:
        raise ModelError(f"{file} is nested too deeply") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise ModelError(f"{file} is truncated or damaged: {one_line(error)}") from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"
