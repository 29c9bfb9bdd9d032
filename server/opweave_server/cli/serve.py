"""`opweave serve`."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import uvloop

from opweave import Error
from opweave.formats import SUFFIXES
from opweave.runtime.cpus import available_cpus
from opweave.runtime.session import resolve_providers
from opweave_server.cli.common import Decorator, Size, comma_separated, echo_table, plugin_option, warn_if_no_c
from opweave_server.repository import hub
from opweave_server.repository.discovery import discover
from opweave_server.repository.repository import Repository
from opweave_server.scheduling.workers import Workers
from opweave_server.server import Address, Server
from opweave_server.service import Service


def _option(flag: str, help: str, **settings: Any) -> Decorator:
    variable = "OPWEAVE_" + flag.removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(flag, help=help, envvar=variable, **settings)


_PORT = {"type": click.IntRange(0, 65535), "metavar": "PORT"}


@click.command("serve", epilog="Every option is also a variable: --http-port is OPWEAVE_HTTP_PORT.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@_option("--host", "The address to listen on; 0.0.0.0 for all.", default="127.0.0.1", metavar="ADDRESS")
@_option("--http-port", "The port for HTTP.", default=8000, **_PORT)
@_option("--grpc-port", "The port for gRPC.", default=8001, **_PORT)
@_option("--metrics-port", "The port for Prometheus's /metrics.", default=8002, **_PORT)
@_option(
    "--threads",
    "Compute threads that all models share.",
    type=click.IntRange(1),
    metavar="N",
    show_default="usable cores",
)
@_option("--providers", "onnxruntime execution providers.", metavar="A,B", callback=comma_separated, show_default="CPU")
@_option("--max-request-bytes", "The largest request, once decompressed.", type=Size(), default="256MiB")
@_option(
    "--drain-seconds", "How long SIGTERM waits for work in flight.", type=click.FloatRange(0), default=30, metavar="S"
)
@plugin_option
def command(
    paths: Sequence[str],
    host: str,
    http_port: int,
    grpc_port: int,
    metrics_port: int,
    threads: int | None,
    providers: list[str] | None,
    max_request_bytes: int,
    drain_seconds: float,
) -> None:
    """Serve models over HTTP and gRPC. No config is needed.

    \b
    Each PATH is one of:
      a model file                          served under its name, less the suffix
      a folder of model files
      a repository                          NAME/1/model.onnx, with an optional NAME/config.pbtxt
      hf://OWNER/REPO[@REVISION]/FILE       downloaded once, and served as REPO
    """
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    models = [hub.download(path) for path in paths if path.startswith(hub.PREFIX)]
    models += discover([Path(path) for path in paths if not path.startswith(hub.PREFIX)]).values()
    if not models:
        raise Error(f"there is no model ({', '.join(SUFFIXES)}) in {', '.join(paths)}")
    repository = Repository(models, Workers(threads or available_cpus()), resolve_providers(providers))
    ports = {"HTTP": http_port, "gRPC": grpc_port, "metrics": metrics_port}
    addresses = {name: Address(host, port) for name, port in ports.items()}
    server = Server(Service(repository, max_request_bytes), addresses, drain_seconds)
    uvloop.run(_serve(server, repository))


async def _serve(server: Server, repository: Repository) -> None:
    status = 0
    try:
        await server.run(lambda: _announce(repository, server.addresses))
    except Error as error:
        click.ClickException(str(error)).show()
        status = 1
    # A load or a run that is still going cannot be interrupted, and an ordinary exit would wait for its thread.
    sys.stdout.flush()
    logging.shutdown()
    os._exit(status)


def _announce(repository: Repository, addresses: Mapping[str, Address]) -> None:
    if not repository.versions():
        raise Error("; ".join(entry.reason for entry in repository.entries.values()))
    rows = [("Model", "Version", "State", "Batching")]
    for name, entry in repository.entries.items():
        rows += [(name, str(n), "ready", f"{'yes' if v.batches else 'no'}: {v.why}") for n, v in entry.serving.items()]
        rows += [] if entry.serving else [(name, "-", "not ready", entry.reason)]
    warn_if_no_c()
    echo_table(rows)
    click.echo()
    forms = {"HTTP": "http://{0}  (API docs: http://{0}/docs)", "gRPC": "{0}", "metrics": "http://{0}/metrics"}
    echo_table((name, forms[name].format(address)) for name, address in addresses.items())
