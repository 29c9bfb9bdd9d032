"""Which models a path holds."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, starmap
from pathlib import Path

from opweave import ModelError
from opweave.formats import hub_model_file, identify, is_model_file, is_named_by_its_folder, member_names, model_files
from opweave_server.backends.version import Fingerprint
from opweave_server.config.source import CONFIG_FILE
from opweave_server.config.spec import Download, VersionPolicy
from opweave_server.protocol.errors import encodable


@dataclass(frozen=True)
class ModelLocation:
    """Where a model's files are."""

    name: str
    versions: Mapping[int, Path]
    """Each is a model file, or the folder that holds one."""
    folder: Path | None = None
    """Where its config and labels are. A bare file has none."""
    problem: str = ""
    """Why it cannot be loaded, where finding it already shows that."""
    uploaded: bool = False
    zero_padded: Sequence[Path] = ()
    """Its version folders whose names have leading zeros."""
    policy: VersionPolicy | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """This and `policy` come from TF Serving's list of models, and override the model's own config."""
    download: Download = field(default_factory=Download)
    member: str = ""
    """Which model it is, where its file is a bundle of several."""


Place = Path | ModelLocation


def discover(paths: Sequence[Place | tuple[str, Place]]) -> dict[str, ModelLocation]:
    """List the models in these files and folders. Each place may come with a name for its model."""
    models: dict[str, ModelLocation] = {}
    named = (path if isinstance(path, tuple) else ("", path) for path in paths)
    for location in chain.from_iterable(starmap(_named, named)):
        if location.name != (name := encodable(location.name)):
            location = replace(location, name=name, problem="its name is not UTF-8, so no client could ask for it")
        if other := models.get(location.name):
            places = [str(each.folder or each.versions[1]) for each in (other, location)]
            location = replace(location, problem=f"two models have this name: {' and '.join(places)}")
        models[location.name] = location
    return models


def _named(name: str, place: Place) -> list[ModelLocation]:
    """A repository, or a folder of several files, keeps its own names."""
    models = (
        [place]
        if isinstance(place, ModelLocation)
        else [each for location in _models_in(place) for each in _unbundled(location)]
    )
    is_one_model = len(models) == 1 and models[0].folder in (None, place)
    return [replace(models[0], name=name)] if name and is_one_model else models


@lru_cache
def _member_names(bundle: Path, _changed: int, _size: int) -> list[str]:
    """The models in a bundle. They are cached, so that polling does not unpack the bundle each time."""
    return member_names(bundle)


def _unbundled(location: ModelLocation) -> list[ModelLocation]:
    """A bare MediaPipe bundle of several models is served as NAME_MEMBER for each."""
    if location.folder or location.versions[1].suffix.lower() != ".task":
        return [location]
    try:
        status = location.versions[1].stat()
        names = _member_names(location.versions[1], status.st_mtime_ns, status.st_size)
    except (ModelError, OSError):
        # Loading it reports the cause.
        return [location]
    members = [replace(location, name=f"{location.name}_{name}", member=name) for name in names]
    return members if len(members) > 1 else [location]


def _models_in(path: Path) -> Iterator[ModelLocation]:
    try:
        if not path.is_dir():
            path.stat()
            yield ModelLocation(_name(path.parent) if is_named_by_its_folder(path) else path.stem, {1: path})
        elif (path / CONFIG_FILE).exists() or _version_folders(path) or _is_one_export(path):
            yield model_folder(path)
        else:
            yield from filter(None, map(_model_at, _visible(path)))
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error


def _is_one_export(folder: Path) -> bool:
    files = model_files(folder)
    return bool(hub_model_file(folder)) or (len(files) == 1 and is_named_by_its_folder(files[0]))


def _name(folder: Path) -> str:
    # Not `resolve`: a model is named after the link that points to it.
    return Path(os.path.abspath(folder)).name  # noqa: PTH100


def _model_at(path: Path) -> ModelLocation | None:
    if not path.is_dir():
        return ModelLocation(path.stem, {1: path}) if is_model_file(path) else None
    location = model_folder(path)
    return location if location.versions or location.problem or (path / CONFIG_FILE).exists() else None


def model_folder(folder: Path, name: str = "") -> ModelLocation:
    """`NAME/1/model.onnx`, or `NAME/model.onnx` as version 1."""
    name = name or _name(folder)
    try:
        folders = _version_folders(folder)
        # Of 7 and 007, the shorter name counts.
        versions = {int(path.name): path for path in sorted(folders, key=lambda path: -len(path.name))}
        padded = [path for path in folders if path.name != str(int(path.name))]
        return ModelLocation(name, versions or ({1: folder} if model_files(folder) else {}), folder, zero_padded=padded)
    except OSError as error:
        return ModelLocation(name, {}, folder, f"cannot read {error.filename}: {error.strerror}")


def _version_folders(folder: Path) -> list[Path]:
    def is_version(path: Path) -> bool:
        return bool(re.fullmatch(r"[0-9]+", path.name)) and path.is_dir()

    # A numbered folder with versions of its own is a model with a number for a name.
    return [path for path in _visible(folder) if is_version(path) and not any(map(is_version, _visible(path)))]


def _visible(folder: Path) -> list[Path]:
    """Kubernetes keeps the real files of a volume in hidden folders, behind links."""
    # A folder may be listed and yet not entered, which Python 3.14's `is_dir` would pass over in silence.
    os.stat(f"{folder}/.")  # noqa: PTH116
    return sorted(
        p for p in folder.iterdir() if not p.name.startswith(".") and p.name not in ("lost+found", "__pycache__")
    )


def fingerprint(location: ModelLocation, version: int | None = None) -> Fingerprint:
    """Changes whenever a file of the model does; with a version, whenever a file that this version uses does."""
    if not location.folder:
        return _bare_file_states(location.versions[1])
    others = [path for number, path in location.versions.items() if version not in (None, number)]
    files = tuple(_file_states(location.folder, others, depth=8))
    # A change to the list of models picks other versions, and is no reason to load one of them again.
    is_listed = version is None and (location.policy or location.labels)
    return (*files, (repr((location.policy, location.labels)), 0, 0, 0)) if is_listed else files


_listings: dict[Path, tuple[list[Path], Fingerprint]] = {}
"""For each bare file: its model's files, and their states when they were listed."""


def _bare_file_states(file: Path) -> Fingerprint:
    def states(paths: Sequence[Path]) -> Fingerprint:
        return tuple(state for path in paths for state in _file_states(path, (), depth=8))

    # Listing may parse the whole model, so it is only repeated when one of its files or their folder has changed.
    folder = tuple((str(path), 0, path.stat().st_mtime_ns, 0) for path in [file.parent] if path.is_dir())
    paths, listed_at = _listings.get(file, ([file], ()))
    before = states(paths)
    if folder + before == listed_at:
        return before
    paths = [file]
    # If the file is damaged or half written, loading will say so.
    with suppress(ModelError, OSError):
        paths = list(identify(file).files(file))
    _listings[file] = paths, folder + before
    return states(paths)


def program_files(files: Fingerprint) -> Fingerprint:
    return tuple(file for file in files if file[0].endswith((".py", CONFIG_FILE)))


def _file_states(path: Path, skipped: Sequence[Path], depth: int) -> Iterator[tuple[str, int, int, int]]:
    try:
        if not path.is_dir():
            status = path.stat()
            yield str(path), status.st_size, status.st_mtime_ns, status.st_ino
        elif depth and path not in skipped:
            # A folder counts too, because an empty one may be an ensemble's version.
            if path.name.isdecimal():
                yield str(path), 0, 0, 0
            for child in _visible(path):
                yield from _file_states(child, skipped, depth - 1)
    except OSError:
        # It vanished or is unreadable. Loading will say which.
        yield str(path), -1, -1, -1
