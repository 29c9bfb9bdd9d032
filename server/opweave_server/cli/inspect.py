"""`opweave inspect`."""

import json
from dataclasses import replace
from typing import Any

import click
import numpy as np

from opweave import TensorSpec
from opweave.batching import Decision
from opweave.graph import format_dtype, format_shape
from opweave.model import MissingOpsError, Report
from opweave.runtime import Settings
from opweave_server.backends.engine.batching_check import load_and_check
from opweave_server.backends.engine.hosting import seen_by_clients
from opweave_server.cli.common import echo_table, locate, model_options, warn_if_no_c
from opweave_server.config.task import find_task


@click.command("inspect")
@model_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    model: str, outputs: list[str] | None, signature: str | None, parameters: dict[str, str], as_json: bool
) -> None:
    """Show a model's tensors, where its ops run, and if it batches.

    MODEL is a file, a model's folder or an hf:// address. Ops that nothing defines are listed as missing.
    """
    located = locate(model, outputs, signature, parameters)
    try:
        checked = load_and_check(located.config, located.path, Settings())
        takes, gives = seen_by_clients(located.config, checked)
        report, decision = replace(checked.model.report, inputs=takes, outputs=gives), checked.decision
        task = find_task(located.config, located.path, takes, gives)
    except MissingOpsError as error:
        report, decision, task = error.report, Decision(None, "it cannot be loaded: " + str(error)), None
    warn_if_no_c()
    if as_json:
        click.echo(json.dumps(_as_json(report, decision) | {"task": task and task.describe()}, indent=2))
        return
    notes = [("Task", task.describe())] if task else []
    notes += [("Note", note) for note in report.notes]
    echo_table([("Format", report.format), ("Sessions", report.sessions), ("Batching", decision), *notes])
    for title, specs in ("Inputs", report.inputs), ("Outputs", report.outputs):
        click.echo(f"\n{title}")
        echo_table([(s.name, format_dtype(s.dtype), format_shape(s.dims), _remarks(s)) for s in specs], indent="  ")
    click.echo("\nOps")
    echo_table([(op, count, op.runs or "MISSING") for op, count in report.ops.most_common()], indent="  ")


def _remarks(spec: TensorSpec) -> str:
    quantized = ""
    if quantization := spec.quantization:
        quantized = f"scale {quantization.scale.squeeze()!s}, zero point {quantization.zero_point.squeeze()}"
    labelled = f"{len(spec.labels)} labels" if spec.labels else ""
    return ", ".join(filter(None, ["optional" * spec.optional, quantized, labelled]))


def _as_json(report: Report, decision: Decision) -> dict[str, Any]:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        quantization = {key: np.asarray(getattr(spec, key)).tolist() for key in ("scale", "zero_point")}
        return {
            "name": spec.name,
            "dtype": format_dtype(spec.dtype),
            "shape": spec.shape,
            "optional": spec.optional,
        } | quantization

    return {
        "format": report.format,
        "inputs": list(map(tensor, report.inputs)),
        "outputs": list(map(tensor, report.outputs)),
        "ops": [{"domain": p.domain, "name": p.op, "count": n, "runs": p.runs} for p, n in report.ops.most_common()],
        "missing": sorted(str(placement) for placement in report.ops if placement.runs is None),
        "sessions": report.sessions,
        "batching": {"batches": decision.merger is not None, "reason": decision.reason},
        "notes": list(report.notes),
    }
