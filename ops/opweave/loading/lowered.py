"""A model with source ops: from the cache of plans, or else lowered and compiled."""

from dataclasses import replace
from pathlib import Path

from opweave.formats import Format, Selection
from opweave.loading.cache import CacheEntry
from opweave.model import Model
from opweave.runtime.session import Settings


def load_lowered(file: Path, file_format: Format, selection: Selection, settings: Settings) -> Model:
    entry = CacheEntry(settings.plan_cache, file, file_format, selection, settings) if settings.plan_cache else None
    if compiled := entry and entry.read():
        return compiled.start(file, settings)
    # Imported only now: it needs the `onnx` package, which a cached plan runs without.
    from opweave.loading.lowering import compile_file

    compiled_or_model = compile_file(file, file_format, selection, settings)
    if isinstance(compiled_or_model, Model):
        model, obstacle = compiled_or_model, "it is compiled for the ranks that each call brings"
    else:
        model = compiled_or_model.start(file, settings)
        obstacle = entry.write(compiled_or_model) if entry else ""
    if entry and obstacle:
        model.report = replace(model.report, notes=[*model.report.notes, f"its plan is not cached: {obstacle}"])
    return model
