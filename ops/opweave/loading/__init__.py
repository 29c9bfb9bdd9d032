"""From a path to a Model. A plain ONNX model goes straight to onnxruntime; any other is lowered first."""

import os
from collections.abc import Sequence
from pathlib import Path

from opweave import formats
from opweave.errors import ModelError, one_line
from opweave.loading.plain import load_plain
from opweave.model import Model
from opweave.runtime.cpus import available_cpus
from opweave.runtime.session import Settings, resolve_providers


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
    try:
        file = formats.find_model_file(path)
        file_format = formats.identify(file)
        model = load_plain(file, selection, settings) if file_format is formats.ONNX else None
        if model:
            return model
        # Imported only now: it needs the `onnx` package, which a plain model is served without.
        from opweave.loading.lowered import load_lowered

        return load_lowered(file, file_format, selection, settings)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror or one_line(error)}") from error


def _listed(names: Sequence[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))
