"""Lets a model load, unload and ask about the server's other models."""

from collections.abc import Mapping

from opweave_server.workers.python_host.errors import TritonModelException
from opweave_server.workers.python_host.link import link


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """`config` is JSON. Each key of `files` is `file:` and a path inside the model's folder."""
    if not isinstance(config, str) or not isinstance(files, Mapping | None):
        raise TritonModelException("load_model takes its config as JSON text, and its files as a dictionary")
    contents = {}
    for key, content in (files or {}).items():
        if not (str(key).startswith("file:") and isinstance(content, bytes)):
            raise TritonModelException(f"the file {key!r} needs a name that starts with 'file:', and bytes")
        contents[key.removeprefix("file:")] = content
    link.ask("load_model", str(model_name), config or None, contents)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    link.ask("unload_model", str(model_name), bool(unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = str(model_version)
    if version and not version.isdecimal():
        raise TritonModelException(f"the model version is {version!r}, not a whole number")
    return bool(link.ask("is_model_ready", str(model_name), version and str(int(version))))
