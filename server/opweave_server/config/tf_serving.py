"""Reads TF Serving's `--model_config_file`, which lists the models to serve."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format

from opweave import ModelError
from opweave.errors import one_line
from opweave_server.config.source import read_text
from opweave_server.config.spec import VersionPolicy
from opweave_server.protocol.messages import Message, message_class


@dataclass(frozen=True)
class ListedModel:
    """One model of TF Serving's list, or the one that its flags name."""

    name: str
    base_path: str
    """The folder of its versions, on disk or in an object store."""
    policy: VersionPolicy | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


def read_model_list(file: Path) -> list[ListedModel]:
    try:
        message = text_format.Parse(read_text(file), message_class("ModelServerConfig", "tensorflow.serving")())
    except text_format.ParseError as error:
        raise ModelError(f"{file}:{one_line(error).replace(' : ', ': ', 1)}") from None
    if not message.HasField("model_config_list"):
        raise ModelError(f"{file} has no model_config_list")
    models: dict[str, ListedModel] = {}
    for config in message.model_config_list.config:
        if not (config.name and config.base_path):
            raise ModelError(f"{file}: each config needs a name and a base_path")
        if config.name in models:
            raise ModelError(f"{file} lists the model '{config.name}' twice")
        labels = {label: str(version) for label, version in sorted(config.version_labels.items())}
        models[config.name] = ListedModel(config.name, config.base_path, _policy(config.model_version_policy), labels)
    return list(models.values())


def _policy(given: Message) -> VersionPolicy | None:
    match given.WhichOneof("policy_choice"):
        case "latest":
            return VersionPolicy(given.latest.num_versions or 1)
        case "all":
            return VersionPolicy(None)
        case "specific":
            return VersionPolicy(specific=frozenset(given.specific.versions))
    return None
