"""The `opweave` command. Each subcommand is a module here, imported only when it is used."""

import gc
import os
from importlib import import_module
from typing import Any

import click

# Before NumPy is imported: its own threads would compete with the workers that --threads counts.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

_COMMANDS = ["serve", "inspect", "run", "convert", "ops", "tritonserver", "tensorflow_model_server"]


class _Commands(click.Group):
    """Imports a subcommand's module only when that subcommand is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # Imports make many objects and hardly any garbage, so collecting meanwhile would only delay the start.
        gc.disable()
        try:
            command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        finally:
            gc.freeze()
            gc.enable()
        return command

    def invoke(self, ctx: click.Context) -> Any:
        from opweave import Error

        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from error


@click.group(
    "opweave", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="opweave")
def main() -> None:
    """Serve models over HTTP and gRPC, batched, straight from the files that their frameworks saved.

    \b
      opweave serve model.onnx
      opweave serve hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
      opweave inspect model.onnx
    """
