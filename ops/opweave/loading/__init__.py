"""From a path to a Model.

Every model is read to a Graph, analysed, rewritten and compiled, and only this package orders those steps.
A plain ONNX file (plain.py) becomes one onnxruntime session. Any other (lowered.py) is first lowered to standard ops
and kernels, and becomes a plan.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opweave import formats
from opweave.errors import ModelError, one_line
from opweave.loading.plain import load_plain
from opweave.model import Model
from opweave.rewrites.quantized.int8 import summary
from opweave.runtime.cpus import available_cpus, trim_heap
from opweave.runtime.session import CPU, Settings, resolve_providers


def load(
    path: str | os.PathLike[str],
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    threads: int | None = None,
    providers: Sequence[str] | None = None,
) -> Model:
    """Load a model file, or the one model file in a folder.

    `outputs` picks the tensors to answer with, inner ones too. `signature` picks one of a file's signatures, in
    formats that have them. `threads` is how many one run may use: by default, as many as this process has cores.
    `providers` are onnxruntime's execution providers.
    """
    if threads is not None and threads < 1:
        raise ModelError(f"threads must be at least 1, not {threads}")
    settings = Settings(threads or available_cpus(), resolve_providers(_listed(providers)))
    return load_with(Path(path), formats.Selection(_listed(outputs), signature), settings)


def load_with(path: Path, selection: formats.Selection, settings: Settings) -> Model:
    int8 = settings.precision == "int8"
    if int8 and not settings.only_cpu:
        raise ModelError(f"precision int8 only runs on {CPU}, and the providers are {', '.join(settings.providers)}")
    try:
        model = _load(formats.find_model_file(path), selection, settings)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror or one_line(error)}") from error
    # onnxruntime frees each matrix once it has repacked it, and the heap would keep that memory.
    trim_heap()
    if int8:
        model.report = replace(model.report, notes=[*model.report.notes, summary(model.report.int8_products)])
    return model


def deferred_modules(path: Path, settings: Settings) -> list[str]:
    """The slow modules that loading this model will probably import, for a process that forks loaders to share."""
    is_plain = formats.find_model_file(path).suffix.lower() == ".onnx"
    return [] if is_plain or settings.plan_cache else ["opweave.loading.lowering"]


def _load(file: Path, selection: formats.Selection, settings: Settings) -> Model:
    file_format = formats.identify(file)
    if model := load_plain(file, selection, settings) if file_format is formats.ONNX else None:
        return model
    # Imported only now, so that a plain model starts without the cache's modules.
    from opweave.loading.lowered import load_lowered

    return load_lowered(file, file_format, selection, settings)


def _listed(names: Sequence[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))
