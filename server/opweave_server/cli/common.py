"""Options and output that several commands share."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from opweave import Error
from opweave.errors import one_line
from opweave.formats import Selection
from opweave.kernels import HAS_C, NO_C_NOTICE
from opweave_server.config.pbtxt import read_spec
from opweave_server.config.spec import ModelSpec, TensorEntry
from opweave_server.observe.logs import printable
from opweave_server.repository.sources import hub
from opweave_server.repository.sources.disk import ModelLocation, model_folder
from opweave_server.scheduling.admission import DEFAULT_MAX_QUEUE_SECONDS
from opweave_server.scheduling.batcher import DEFAULT_MAX_RUN_SECONDS

Decorator = Callable[[Any], Any]
imported_plugins: list[str] = []
"""The names of the modules that `--plugin` has imported."""


class Size(click.ParamType[int]):
    """Bytes, or a number with a unit such as kB, MB, KiB, MiB or GiB."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        parts = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
        if parts is None:
            self.fail(f"'{value}' is not a size such as 1048576, 64MB or 1GiB", param, ctx)
        return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " "))


def server_option(flag: str, help: str, **settings: Any) -> Decorator:
    """An option that an environment variable can also set: --max-memory is OPWEAVE_MAX_MEMORY."""
    variable = "OPWEAVE_" + flag.removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(flag, help=help, envvar=variable, **settings)


max_run_seconds_option = server_option(
    "--max-run-seconds",
    "Stop a run of a model after this long, by ending its process if need be.",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=DEFAULT_MAX_RUN_SECONDS,
    metavar="S",
)
max_memory_option = server_option(
    "--max-memory",
    "What requests may make the server hold and compute with, beside the models themselves.",
    type=Size(),
    show_default="half of the memory",
)


max_queue_seconds_option = server_option(
    "--max-queue-seconds",
    "Refuse a request that would wait longer than this for its model.",
    type=click.FloatRange(0, min_open=True),
    default=DEFAULT_MAX_QUEUE_SECONDS,
    metavar="S",
)


def comma_separated(ctx: click.Context, param: click.Parameter, value: str | None) -> list[str] | None:
    return [item.strip() for item in value.split(",")] if value else None


def _import_plugins(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> None:
    for plugin in (item for value in values for item in value.split(",")):
        is_file = plugin.endswith(".py")
        sys.path.append(str(Path(plugin).absolute().parent if is_file else Path.cwd()))
        try:
            imported_plugins.append(import_module(Path(plugin).stem if is_file else plugin).__name__)
        except Exception as error:
            raise Error(f"cannot import the plugin {plugin}: {one_line(error)}") from error


plugin_option = click.option(
    "--plugin",
    metavar="MODULE",
    multiple=True,
    envvar="OPWEAVE_PLUGIN",
    expose_value=False,
    callback=_import_plugins,
    help="A module or .py file that defines your own ops. Repeatable.",
)


def key_value_pairs(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    pairs = [value.partition("=") for value in values]
    if wrong := [key for key, equals, _ in pairs if not (key and equals)]:
        raise click.BadParameter(f"'{wrong[0]}' is not KEY=VALUE", ctx, param)
    return {key: value for key, _, value in pairs}


parameter_option = click.option(
    "--parameter",
    "parameters",
    metavar="KEY=VALUE",
    multiple=True,
    envvar="OPWEAVE_PARAMETER",
    callback=key_value_pairs,
    help="Set one of config.pbtxt's parameters, for each model whose config does not. Repeatable.",
)


def model_options(function: Any) -> Any:
    """The arguments of a command that takes one model."""
    decorators: list[Decorator] = [
        click.argument("model"),
        click.option(
            "--outputs", metavar="A,B", callback=comma_separated, help="Answer with these tensors, inner ones too."
        ),
        click.option("--signature", metavar="NAME", help="Use this signature, in formats that have several."),
        parameter_option,
        plugin_option,
    ]
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


@dataclass(frozen=True)
class ModelArgument:
    """The model that a command was given: its file or folder, and its config with the options applied."""

    path: Path
    config: ModelSpec

    @property
    def selection(self) -> Selection:
        outputs = [entry.name for entry in self.config.outputs]
        return Selection(outputs or None, self.config.parameter("signature") or None)


def locate(
    model: str, outputs: Sequence[str] | None, signature: str | None, parameters: Mapping[str, str]
) -> ModelArgument:
    """A file, an hf:// address, or the highest version in a model's folder, with the options laid over its config."""
    location = hub.download(model) if model.startswith(hub.PREFIX) else ModelLocation(model, {1: Path(model)})
    path, folder = location.versions[1], None
    if path.is_dir() and (versions := model_folder(path).versions):
        path, folder = versions[max(versions)], path
    config = replace(read_spec(folder, parameters), download=location.download)
    if outputs:
        config = config if config.text else replace(config, source="--outputs")
        config = replace(config, outputs=tuple(map(TensorEntry, dict.fromkeys(outputs))))
    if signature:
        config = replace(config, parameters={**config.parameters, "signature": signature})
    return ModelArgument(path, config)


def echo_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def warn_if_no_c() -> None:
    if not HAS_C:
        click.echo(f"Note: {NO_C_NOTICE}.", err=True)
