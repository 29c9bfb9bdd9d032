"""Imports a `model.py` the way that Triton does."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

_API_FOLDER = Path(__file__).with_name("api")


def import_model(file: Path) -> ModuleType:
    os.environ["OPWEAVE_MODEL_DIR"] = str(file.parent)
    # Libraries that parse the command line as they are imported must not see ours.
    sys.argv = [""]
    # The API is imported first, because some models keep a copy of Triton's own beside them for their editor.
    sys.path.append(str(_API_FOLDER))
    for name in "triton_python_backend_utils", "c_python_backend_utils":
        importlib.import_module(name)
    # Installed packages come first, then the version's folder, then the model's.
    sys.path[-1:-1] = [str(file.parent), str(file.parent.parent)]
    name = file.stem
    if _is_package(file.parent):
        # A name such as `1.model` is what makes relative imports work.
        name = f"{importlib.import_module(file.parent.name).__name__}.{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_package(folder: Path) -> bool:
    """A version's folder always is. A model without one may be in a folder called `json`, or `bert.v2`."""
    spec = importlib.util.find_spec(folder.name) if folder.name and "." not in folder.name else None
    return spec is not None and str(folder) in (spec.submodule_search_locations or ())
