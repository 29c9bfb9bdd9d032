"""One reader a file format: bytes to a graph of source ops, and nothing more."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from opweave.errors import ModelError
from opweave.graph.ir import Graph, Value


@dataclass(frozen=True)
class Selection:
    """The part of a file to load."""

    outputs: Sequence[str] | None = None
    signature: str | None = None
    state: bool = False
    """Whether the variables become further inputs and outputs, for a caller that keeps them between runs."""


@dataclass(frozen=True)
class State:
    """A variable, as the value that a call starts from and the value that it leaves.

    To carry it from call to call, feed `initial` as an input and answer with `final`.
    """

    name: str
    initial: Value
    final: Value


@dataclass(frozen=True)
class SourceModel:
    graph: Graph
    opsets: Mapping[str, int] = field(default_factory=dict)
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Class names, by output."""
    input_aliases: Mapping[str, str] = field(default_factory=dict)
    output_aliases: Mapping[str, str] = field(default_factory=dict)
    """Further names, each with the name of its tensor."""
    state: Sequence[State] = ()
    advice: Callable[[Sequence[str]], str] | None = None
    """What to do about the ops of these names, which nothing defines."""


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    start: bytes
    """A regular expression for how such a file begins."""
    reader: str
    """`module:function`, imported only when a file needs it."""

    def read(self, file: Path, selection: Selection) -> SourceModel:
        module, function = self.reader.split(":")
        source: SourceModel = getattr(import_module(module), function)(file, selection)
        return source


# A binary model starts with its IR version, and a text one with its header.
ONNX = Format("onnx", (".onnx",), rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]", "opweave.formats.onnx_file:read")
FORMATS = (
    ONNX,
    Format(
        "onnxtxt", (".onnxtxt",), rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*<\s*\w+\s*:", "opweave.formats.onnx_file:read_text"
    ),
    Format("tflite", (".tflite",), rb"(?s).{4}TFL3", "opweave.formats.tflite:read"),
    Format("circle", (".circle",), rb"(?s).{4}CIR0", "opweave.formats.tflite:read"),
)
SUFFIXES = tuple(suffix for known in FORMATS for suffix in known.suffixes)
_HEAD_BYTES = 4096
_FOREIGN = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the model itself with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "is a web page, not a model; download the raw file",
    rb"PK\x03\x04|\x80[\x02-\x05]": "is a zip archive or a pickle, such as a PyTorch checkpoint; export it as ONNX",
}


def is_model_file(path: Path | str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES and not Path(path).name.startswith(".")


def model_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_model_file(path) and not path.is_dir())


def find_model_file(path: Path) -> Path:
    """The path itself, or the model in a folder: the only one, or else the one called `model`."""
    if not path.is_dir():
        return path
    files = model_files(path)
    chosen = [file for file in files if file.stem.lower() == "model"] or files
    if not chosen:
        raise ModelError(f"{path} holds no model file ({', '.join(SUFFIXES)})")
    if len(chosen) > 1:
        raise ModelError(f"{path} holds several models, so name one: {', '.join(file.name for file in chosen)}")
    return chosen[0]


def identify(file: Path) -> Format:
    """A file's format, by its content and failing that by its name."""
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    for known in FORMATS:
        if re.match(known.start, head):
            return known
    for start, verdict in _FOREIGN.items():
        if re.match(start, head):
            raise ModelError(f"{file} {verdict}")
    for known in FORMATS:
        if file.suffix.lower() in known.suffixes:
            return known
    raise ModelError(f"{file} is not in a format that opweave reads ({', '.join(SUFFIXES)})")
