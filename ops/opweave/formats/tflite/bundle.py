"""MediaPipe's `.task` bundles: a zip of TFLite models, which may hold further bundles."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from opweave.errors import ModelError, one_line
from opweave.formats import Selection, SourceModel, tflite
from opweave.formats.flatbuffer import DamageError
from opweave.formats.tflite.metadata import ModelMetadata

MOST_GROWTH = 100
"""How many times its own size a bundle may unpack to."""
_MOST_DEPTH = 3


def read(file: Path, selection: Selection) -> SourceModel:
    content, signature = pick(file, selection.signature)
    return tflite.read_content(content, replace(selection, signature=signature))


def read_metadata(file: Path, signature: str) -> ModelMetadata:
    return ModelMetadata(pick(file, signature)[0])


def pick(file: Path, signature: str | None) -> tuple[bytes, str | None]:
    """The model that `signature` names. In a bundle of one it may be a signature of that model, and is passed on."""
    models = members(file)
    if signature and signature in models:
        return models[signature], None
    if len(models) > 1:
        raise ModelError(f"it holds several models, so pick one with `signature`: {', '.join(models)}")
    return next(iter(models.values())), signature


def members(file: Path) -> dict[str, bytes]:
    """The models by name: a file's stem, after those of the folders and bundles that it lies in if stems repeat."""
    content = file.read_bytes()
    try:
        found = dict(_unpacked(content, (), [MOST_GROWTH * len(content)]))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise DamageError(f"its zip cannot be read: {one_line(error)}") from error
    if not found:
        raise ModelError(f"{file} is a bundle that holds no .tflite model")
    distinct = len({path[-1] for path in found}) == len(found)
    return {path[-1] if distinct else "_".join(path): model for path, model in found.items()}


def _unpacked(content: bytes, outer: tuple[str, ...], allowance: list[int]) -> Iterator[tuple[tuple[str, ...], bytes]]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for entry in archive.infolist():
            name = PurePosixPath(entry.filename)
            is_bundle = name.suffix == ".task" and len(outer) < _MOST_DEPTH
            if not (is_bundle or name.suffix == ".tflite") or name.name.startswith("."):
                continue
            allowance[0] -= entry.file_size
            if allowance[0] < 0:
                raise ModelError(f"it would unpack to more than the limit of {MOST_GROWTH} times its size")
            with archive.open(entry) as member:
                inner, path = member.read(entry.file_size + 1), (*outer, *name.with_suffix("").parts)
            yield from _unpacked(inner, path, allowance) if is_bundle else [(path, inner)]
