"""`opweave convert`."""

from pathlib import Path

import click

from opweave import Error
from opweave_server.cli.common import locate, model_options


@click.command("convert")
@model_options
@click.argument("target", metavar="OUTPUT.onnx", type=click.Path(path_type=Path, dir_okay=False))
def command(
    model: str, outputs: list[str] | None, signature: str | None, parameters: dict[str, str], target: Path
) -> None:
    """Save a model as plain ONNX, for onnxruntime alone.

    This works if every op lowers to ONNX. Otherwise it names the ops that do not, and writes nothing.
    """
    from opweave.exporting import convert

    located = locate(model, outputs, signature, parameters)
    try:
        convert(located.path, target, located.selection)
    except OSError as error:
        raise Error(f"{error.filename}: {error.strerror}") from error
    click.echo(f"Wrote {target}")
