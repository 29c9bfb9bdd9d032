"""Makes one version ready for traffic: finds what kind of model it is, loads it, warms it, and checks it."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from opweave import ModelError
from opweave.formats import model_files
from opweave_server.backends import warmup
from opweave_server.backends.engine.signatures import load_with_signatures
from opweave_server.backends.ensemble.loading import load_ensemble
from opweave_server.backends.python.loading import load_python_model
from opweave_server.backends.samples import SAMPLES_FILE
from opweave_server.backends.version import Load, LoadRequest, Version
from opweave_server.config.audit import audit
from opweave_server.observe.logs import log
from opweave_server.repository.sources.disk import ModelLocation

_PYTHON_FILE = "model.py"
# Triton keeps a model that has external data in a folder of this name.
_ONNX_FOLDER = "model.onnx"


async def load_version(
    request: LoadRequest,
    location: ModelLocation,
    acquire: Callable[[str, str], Awaitable[Version]],
    admit: Callable[[Load], Awaitable[Version]],
    on_program: Callable[[], None],
) -> Version:
    """`on_program` is called before a model's own code runs."""
    config, place = request.config, location.versions.get(request.number)
    path = None if config.is_ensemble or place is None else _model_path(request, place)
    is_python = path is not None and path.suffix.lower() == ".py"
    if is_python and location.uploaded:
        raise ModelError("a Python model never comes from an uploaded file")
    if is_python and not request.resources.allow_python:
        raise ModelError(f"{path} is code, and only runs with --allow-python")
    for warning in audit(config, request.name, is_python, request.resources.engine.providers):
        log.warning("%s", warning)
    if path is None:
        version = await load_ensemble(request, acquire)
    elif is_python:
        on_program()
        version = await admit(lambda: load_python_model(request, path))
    else:
        # Only this step waits for memory. An ensemble's steps, and models that a warm-up calls, make their own room.
        version = await admit(lambda: load_with_signatures(request, path))
    try:
        await warmup.warm_up(version.pipeline, config)
        # A bare file's folder is not its own, so an io.npz there may be about another model.
        if place and place != location.folder and (place / SAMPLES_FILE).is_file():
            await warmup.verify(version.pipeline, config, place / SAMPLES_FILE)
    except Exception:
        await version.pipeline.close()
        raise
    return version


def _model_path(request: LoadRequest, place: Path) -> Path:
    """A version's model file, or the folder in which the engine will find it."""
    config, path = request.config, place
    if place.is_dir() and (name := config.model_filename):
        if Path(name).name != name or name == ".." or not (place / name).exists():
            raise config.error("default_model_filename", f"there is no '{name}' in {place}")
        path = place / name
    elif place.is_dir() and (config.backend == "python" or not model_files(place)):
        names = [_PYTHON_FILE] if config.backend == "python" else [_PYTHON_FILE, _ONNX_FOLDER]
        path = next((place / name for name in names if (place / name).exists()), place)
        if path == place and config.backend == "python":
            raise config.error("backend", f"it is python, and there is no {_PYTHON_FILE} in {place}")
    return path
