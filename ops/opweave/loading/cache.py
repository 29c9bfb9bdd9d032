"""The cache of compiled plans: a folder of files, each named after all that its plan was made from."""

import hashlib
import platform
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnxruntime as ort

from opweave.builder.registry import DIALECT_MODULES, find_op
from opweave.errors import one_line
from opweave.formats import Format, Selection
from opweave.formats.folders import leads_outside
from opweave.loading import archive
from opweave.loading.compiled import Compiled
from opweave.model import Report
from opweave.runtime.cpus import float_block
from opweave.runtime.saturation import signed_weights_saturate
from opweave.runtime.session import DOMAINS, Settings


class CacheEntry:
    """One model's place in the cache. Its key covers the model's files, the options, our code and the CPU."""

    def __init__(self, folder: Path, file: Path, file_format: Format, selection: Selection, settings: Settings) -> None:
        self._file, self._format = file, file_format
        self._content = self._digests()
        options = file_format.reader, selection, replace(settings, threads=1, profiler=None, plan_cache=None)
        self._key = hashlib.sha256(repr((self._content, options, _engine())).encode()).hexdigest()
        self._path = folder / f"{self._key}.plan"

    def read(self) -> Compiled | None:
        """The plan, unless it is missing or damaged."""
        # Damage can show as nearly any error of zipfile, json or NumPy, and each has the same cure.
        with suppress(Exception):
            key, compiled = archive.read(self._path)
            if key == self._key and isinstance(compiled, Compiled):
                return compiled
        return None

    def write(self, compiled: Compiled) -> str:
        """Store the plan, or say why that cannot be done."""
        if op := _plugged_in(compiled.report):
            return f"{op} comes from a plugin, which may change unseen"
        if self._digests() != self._content:
            return "its files changed while it was loading"
        partial = self._path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            archive.write(partial, (self._key, compiled))
            partial.replace(self._path)
        except archive.NotDataError as error:
            return str(error)
        except OSError as error:
            return f"cannot write to {self._path.parent}: {error.strerror or one_line(error)}"
        finally:
            with suppress(OSError):
                partial.unlink()
        return ""

    def _digests(self) -> list[tuple[str, str]]:
        file, folder = self._file, self._file.parent
        # The reader refuses a link that leads out, if it needs that file.
        _, *listed = self._format.files(file)
        others = sorted(path for path in listed if path.is_file() and not leads_outside(path, folder, file))
        # The file's name only matters in picking its companions.
        own = file.name if others else "", _digest(file)
        return [own, *((str(path.relative_to(folder)), _digest(path)) for path in others)]


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@cache
def _engine() -> tuple[object, ...]:
    """Our code, which says more than a version number does, and what it runs on."""
    package, code = Path(__file__).parent.parent, hashlib.sha256()
    for file in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".so", ".desc")):
        code.update(file.read_bytes())
    return code.hexdigest(), ort.__version__, platform.machine(), float_block(), signed_weights_saturate()


def _plugged_in(report: Report) -> str:
    for placement in report.ops:
        definition = None if placement.domain in DOMAINS else find_op(placement.domain, placement.op)
        if definition and not (placement.domain in DIALECT_MODULES and archive.is_ours(definition.function)):
            return str(placement)
    return ""
