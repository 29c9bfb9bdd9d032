"""The file formats. Each one recognises its files, lists those that make up a model, and reads them to a graph."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from opweave.errors import ModelError, reading
from opweave.formats import refusals
from opweave.formats.folders import LEADS_OUTSIDE, is_plain_relative, leads_outside
from opweave.formats.json_file import read_json
from opweave.formats.metadata import Metadata, ScoreCalibration, TensorMetadata
from opweave.formats.refusals import explanation_in
from opweave.graph.ir import Graph, Value
from opweave.graph.signatures import SignatureDef
from opweave.graph.types import Array

__all__ = [
    "FORMATS",
    "HUB_MODEL_FILES",
    "LEADS_OUTSIDE",
    "ONNX",
    "Format",
    "Metadata",
    "ScoreCalibration",
    "Selection",
    "SourceModel",
    "State",
    "TensorMetadata",
    "explanation_in",
    "find_model_file",
    "hub_model_file",
    "identify",
    "is_model_file",
    "is_named_by_its_folder",
    "is_plain_relative",
    "leads_outside",
    "member_names",
    "model_files",
    "read_json",
    "supported",
]


@dataclass(frozen=True)
class Selection:
    """The part of a file to load."""

    outputs: Sequence[str] | None = None
    signature: str | None = None
    inputs: Sequence[str] = ()
    """Inputs to keep even if the selected outputs do not need them."""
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
    """What a reader returns: a graph of the file's own ops, and what else the file says about it."""

    graph: Graph
    opsets: Mapping[str, int] = field(default_factory=dict)
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names along a tensor's last axis: an output's classes, or an input's features."""
    input_aliases: Mapping[str, str] = field(default_factory=dict)
    output_aliases: Mapping[str, str] = field(default_factory=dict)
    """Further names, each with the name of its tensor."""
    state: Sequence[State] = ()
    advice: Callable[[Sequence[str]], str] | None = None
    """What to do about the ops of these names, which nothing defines."""
    needs_ranks: bool = False
    """Whether some inputs have no declared rank, although the ops cannot be lowered without one."""
    defaults: Mapping[str, Array] = field(default_factory=dict)
    """The values of the inputs that a call may leave out."""


@dataclass(frozen=True)
class Format:
    """How to recognise a format's files, and where its code is. That code is imported only when a file needs it."""

    name: str
    suffixes: tuple[str, ...]
    start: bytes
    """A regular expression for how such a file begins."""
    reader: str
    """`module:function`, from a file and a Selection to a SourceModel."""
    names: str = ""
    """A regular expression for the names of such files, where a suffix does not tell."""
    companions: str = ""
    """`module:function`, from a file to the names of the other files that the reader may open.

    The names are relative to the file's folder, and need not exist. The function may be a generator that reads a file
    after yielding its name, such as an index of shards: a caller that downloads has fetched it by then.
    """
    default_names: str = ""
    """A regular expression for file names that the framework gives to every model, so that the folder names it."""
    shared_suffixes: tuple[str, ...] = ()
    """Suffixes that other files have too. A file with one of them is a model only if it begins like one."""
    signatures: str = ""
    """`module:function`, from a file to its SignatureDefs by name, in groups that compute the same."""
    metadata: str = ""
    """`module:function`, from a file and the `signature` that picks a model of a bundle, to its Metadata."""

    def read_metadata(self, file: Path, signature: str = "") -> Metadata:
        return _imported(self.metadata)(file, signature) if self.metadata else Metadata()

    def signature_groups(self, file: Path) -> Sequence[Mapping[str, SignatureDef]]:
        with reading(file):
            return _imported(self.signatures)(file) if self.signatures else ()

    def fits_name(self, name: str) -> bool:
        return Path(name).suffix.lower() in self.suffixes or bool(self.names and re.fullmatch(self.names, name))

    def read(self, file: Path, selection: Selection) -> SourceModel:
        read = _imported(self.reader)
        with reading(file):
            source: SourceModel = read(file, selection)
        return source

    def files(self, file: Path) -> Iterator[Path]:
        """The files that make up the model, `file` first. Some are optional, and may not exist.

        A caller that downloads a model must fetch each file before it asks for the next.
        """
        yield file
        seen, companions = {file}, _imported(self.companions) if self.companions else lambda _: ()
        with reading(file):
            for name in companions(file):
                # The reader refuses a name that leads out of the folder, if it needs that file.
                if is_plain_relative(name) and (path := file.parent / name) not in seen:
                    seen.add(path)
                    yield path


def _imported(place: str) -> Any:
    module, function = place.split(":")
    return getattr(import_module(module), function)


# A binary model starts with its IR version, and a text one with its header.
ONNX = Format(
    "onnx",
    (".onnx",),
    rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",
    "opweave.formats.onnx_file:read",
    companions="opweave.formats.onnx_file:companions",
    metadata="opweave.formats.onnx_file:read_metadata",
)
_GRAPH_TEXT = rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*(node|library|versions)\s*:?\s*[{<]"
_SAVED_MODEL_TEXT = rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*(saved_model_schema_version|meta_graphs)\b"
_PIR = rb'(\xef\xbb\xbf)?\s*\{\s*"base_code"'
# What `save_config` writes is no model, and differs from one by its first key.
_XGBOOST = (
    rb'(\xef\xbb\xbf)?\s*\{\s*("version"[^\]]*\],\s*)?"learner"\s*:\s*\{\s*"(?!generic_param)'
    rb"|\{[iUIlL]\x00{0,7}\x07learner"
)
FORMATS = (
    # Before ONNX, whose files start alike.
    Format(
        "savedmodel",
        (),
        # Its schema version, 1, and then a meta graph, whose fields may come in any order.
        rb"\x08\x01\x12[\x80-\xff]{1,4}[\x01-\x7f][\x0a\x12\x1a\x22\x2a\x32\x3a]",
        "opweave.formats.savedmodel.reader:read",
        r"saved_model\.c?pb",
        companions="opweave.formats.savedmodel.files:companions",
        signatures="opweave.formats.savedmodel.signatures:read_signatures",
        default_names=r"saved_model\.c?pb",
    ),
    ONNX,
    Format(
        "onnxtxt",
        (".onnxtxt",),
        rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*<\s*\w+\s*:",
        "opweave.formats.onnx_file:read_text",
        companions="opweave.formats.onnx_file:companions_of_text",
    ),
    Format("ort", (".ort",), rb"(?s).{4}ORTM", "opweave.formats.ort_file:read"),
    Format(
        "tflite",
        (".tflite",),
        rb"(?s).{4}TFL3",
        "opweave.formats.tflite:read",
        metadata="opweave.formats.tflite:read_metadata",
    ),
    Format(
        "task",
        (".task",),
        rb"\x00{2}PK\x03\x04",
        "opweave.formats.tflite.bundle:read",
        metadata="opweave.formats.tflite.bundle:read_metadata",
    ),
    Format(
        "circle",
        (".circle",),
        rb"(?s).{4}CIR0",
        "opweave.formats.tflite:read",
        metadata="opweave.formats.tflite:read_metadata",
    ),
    Format(
        "paddle",
        (".pdmodel",),
        rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10|" + _PIR,
        "opweave.formats.paddle.reader:read",
        r"(?i)__model__|model|(inference|model)\.json",
        companions="opweave.formats.paddle:companions",
        default_names=r"(?i)__model__|model|(inference|model)\.(pdmodel|json)",
        shared_suffixes=(".json",),
    ),
    Format(
        "paddle-lite",
        (".nb",),
        rb"[\x00-\x02]\x00(v\d\.|[0-9a-f]{7})",
        "opweave.formats.paddle.reader:read",
        companions="opweave.formats.paddle:companions",
        default_names=r"(?i)__model__\.nb",
    ),
    Format(
        "acuity",
        (),
        rb"(?s)(\xef\xbb\xbf)?\s*/\*.{0,400}Generated by ACUITY",
        "opweave.formats.acuity.reader:read",
        # Acuity writes helper files beside the network, whose names also start with vnn_.
        r"(?i)vnn_(?!((pre|post)_process(_loop)?|loop|utils|(op|kernel)_.*|.*_(tensor|client_tab))\.c$).+\.c",
        companions="opweave.formats.acuity:companions",
    ),
    Format(
        "savedmodel",
        (),
        _SAVED_MODEL_TEXT,
        "opweave.formats.savedmodel.reader:read",
        r"saved_model\.pbtxt",
        companions="opweave.formats.savedmodel.files:companions",
        signatures="opweave.formats.savedmodel.signatures:read_signatures",
        default_names=r"saved_model\.pbtxt",
    ),
    Format(
        "graphdef",
        (".pb", ".graphdef"),
        rb"\x0a[\x80-\xff]{0,4}[\x01-\x7f]\x0a[\x01-\x7f][\w./-]{1,127}\x12",
        "opweave.formats.graphdef.reader:read",
    ),
    Format("graphdef", (".pbtxt",), _GRAPH_TEXT, "opweave.formats.graphdef.reader:read_text"),
    Format(
        "safetensors",
        (".safetensors",),
        rb'(?s).{4}\x00{4}\{\s*"',
        "opweave.formats.safetensors.reader:read",
        r".+\.safetensors\.index\.json",
        companions="opweave.formats.safetensors:companions",
        default_names=r"model\.safetensors(\.index\.json)?",
    ),
    Format(
        "xgboost",
        (".ubj",),
        _XGBOOST,
        "opweave.formats.trees.xgboost:read",
        shared_suffixes=(".json", ".bst", ".model", ".xgb"),
    ),
    Format(
        "lightgbm",
        (),
        rb"(\xef\xbb\xbf)?tree\r?\nversion=",
        "opweave.formats.trees.lightgbm:read",
        shared_suffixes=(".txt", ".bst", ".model", ".lgb"),
    ),
    # A SameDiff file has no mark of its own.
    Format("samediff", (".fb", ".sdz", ".sdnb"), rb"(?!)", "opweave.formats.samediff:read"),
)
HUB_MODEL_FILES = ("onnx/model.onnx", "model.onnx", "model.safetensors", "model.safetensors.index.json")
"""Where a repository of the Hugging Face hub keeps its model, in order of preference."""


def is_model_file(path: Path | str) -> bool:
    path = Path(path)
    # Configs, label maps, weights and a SavedModel's other files share the suffixes of models.
    if path.name.lower() in ("config.pbtxt", "fingerprint.pb", "keras_metadata.pb", "param.nb") or path.name[:1] == ".":
        return False
    # Safetensors hold only weights. They are a model where `hub_model_file` finds them with their config.
    if ".safetensors" in path.name.lower() and path.is_file():
        return False
    if path.suffix.lower() == ".pbtxt" and path.is_file():
        if path.name == "saved_model.pbtxt":
            return not path.with_suffix(".pb").exists()
        return bool(re.match(_GRAPH_TEXT, refusals.head_of(path)))
    # Paddle 3 may save one program in both of its formats.
    if path.suffix.lower() == ".json" and path.with_suffix(".pdmodel").exists():
        return False
    if (sharing := [known for known in FORMATS if path.suffix.lower() in known.shared_suffixes]) and path.is_file():
        return any(re.match(known.start, refusals.head_of(path)) for known in sharing)
    return any(known.fits_name(path.name) for known in FORMATS)


def is_named_by_its_folder(file: Path) -> bool:
    """Whether the file has a name that its framework gives to every model."""
    return any(known.default_names and re.fullmatch(known.default_names, file.name) for known in FORMATS)


def hub_model_file(folder: Path) -> Path | None:
    """The model in a folder that is laid out as a repository of the Hugging Face hub, or None for any other folder."""
    if not any((folder / name).is_file() for name in ("config.json", "modules.json")):
        return None
    # Beside a model.tflite or a model.py, the hub's files are what that model was made from or what it loads.
    if any(path.suffix == ".py" or (is_model_file(path) and path.suffix != ".onnx") for path in folder.glob("model.*")):
        return None
    return next((folder / name for name in HUB_MODEL_FILES if (folder / name).is_file()), None)


def model_files(folder: Path) -> list[Path]:
    """The main file of each model in a folder."""
    if file := hub_model_file(folder):
        return [file]
    # Triton keeps a SavedModel in a folder of its own.
    candidates = [*folder.iterdir(), *folder.glob("model.savedmodel/saved_model.*")]
    return sorted(path for path in candidates if is_model_file(path) and not path.is_dir())


def find_model_file(path: Path) -> Path:
    """The path itself, or the model in a folder: the only one, or else the one called `model`."""
    if not path.is_dir():
        return path
    files = model_files(path) or [path / name for name in HUB_MODEL_FILES if (path / name).is_file()][:1]
    chosen = [file for file in files if file.stem.lower() == "model"] or files
    if not chosen:
        raise ModelError(explanation_in(path) or f"{path} holds no model file. {supported()}")
    if len(chosen) > 1:
        raise ModelError(f"{path} holds several models, so name one: {', '.join(file.name for file in chosen)}")
    return chosen[0]


def identify(file: Path) -> Format:
    """A file's format, by its content and failing that by its name."""
    head = refusals.head_of(file)
    for known in FORMATS:
        if re.match(known.start, head):
            return known
    if explanation := refusals.explanation(file):
        raise ModelError(explanation)
    if head.startswith(b"PK\x03\x04") and file.suffix.lower() != ".task":
        raise ModelError(f"{file} is a zip archive; unpack it, and serve the model inside")
    for known in FORMATS:
        if known.fits_name(file.name):
            return known
    raise ModelError(f"{file} is not in a format that opweave reads. {supported()}")


def member_names(bundle: Path) -> list[str]:
    """The models in a MediaPipe bundle. Each name is the `signature` that picks that model."""
    with reading(bundle):
        return list(_imported("opweave.formats.tflite.bundle:members")(bundle))


def supported() -> str:
    """A sentence for error messages."""
    suffixes: dict[str, list[str]] = {}
    for known in FORMATS:
        suffixes.setdefault(known.name, []).extend(known.suffixes + known.shared_suffixes[:1])
    listed = (f"{name} ({', '.join(each)})" if each else name for name, each in suffixes.items())
    return f"The formats are {', '.join(listed)}"
