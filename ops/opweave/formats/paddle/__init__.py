"""Paddle's and Paddle-Lite's formats."""

from collections.abc import Iterator
from pathlib import Path

LITE_PROGRAM, LITE_WEIGHTS = "__model__.nb", "param.nb"


def joined_weights_names(file: Path) -> list[str]:
    """The names that a file with all of a program's weights may have, in order of preference."""
    return [f"{file.stem}.pdiparams", "params", "__params__", f"{file.stem}.params"]


def find_joined_weights(file: Path) -> Path | None:
    beside = {path.name.lower(): path for path in file.parent.iterdir()}
    return next((beside[name.lower()] for name in joined_weights_names(file) if name.lower() in beside), None)


def companions(file: Path) -> Iterator[str]:
    if file.name.lower() == LITE_PROGRAM:
        yield LITE_WEIGHTS
    if file.suffix.lower() == ".nb":
        return
    for name in joined_weights_names(file):
        yield name
        if joined := find_joined_weights(file):
            if joined.name != name:
                yield joined.name
            return
    yield from _named_in(file.read_bytes(), file.parent, file.parent)


def _named_in(program: bytes, root: Path, folder: Path) -> Iterator[str]:
    """Paddle may keep each weight in a file of its name, which can hold slashes.

    Searching the program's bytes for each file's name is much faster than parsing it, and misses none.
    """
    for path in sorted(folder.iterdir()):
        name = path.relative_to(root)
        if path.is_dir() and bytes(name) + b"/" in program:
            yield from _named_in(program, root, path)
        elif path.is_file() and bytes(name) in program:
            yield name.as_posix()
