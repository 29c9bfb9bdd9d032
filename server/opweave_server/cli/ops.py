"""`opweave ops`."""

import json

import click

from opweave.builder import all_ops
from opweave_server.cli.common import echo_table, plugin_option, warn_if_no_c


@click.command("ops")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@plugin_option
def command(as_json: bool) -> None:
    """List the source ops, and where each runs.

    Every op that onnxruntime has works too, and is not listed.
    """
    rows = [{"domain": domain, "name": name, "runs": op.runs} for (domain, name), op in all_ops().items()]
    warn_if_no_c()
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        echo_table([("Domain", "Op", "Runs in"), *(tuple(row.values()) for row in rows)])
