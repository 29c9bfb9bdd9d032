"""`opweave serve`."""

from pathlib import Path
from typing import Any

import click

from opweave_server.cli.access import access_options, take_access
from opweave_server.cli.common import (
    Size,
    comma_separated,
    max_memory_option,
    max_queue_seconds_option,
    max_run_seconds_option,
    parameter_option,
    plugin_option,
    server_option,
)
from opweave_server.cli.launch import DEFAULT_MAX_REQUEST_BYTES, Launch, launch
from opweave_server.observe.logs import LogSettings
from opweave_server.observe.traces import Tracer
from opweave_server.repository.control import MODES, ControlSettings
from opweave_server.server import Address, Network
from opweave_server.transport.grpc.settings import GrpcSettings

_PORT = {"type": click.IntRange(0, 65535), "metavar": "PORT"}


@click.command("serve", epilog="Every option is also a variable: --http-port is OPWEAVE_HTTP_PORT.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@server_option("--host", "The address to listen on; 0.0.0.0 for all.", default="127.0.0.1", metavar="ADDRESS")
@server_option("--http-port", "The port for HTTP.", default=8000, **_PORT)
@server_option("--grpc-port", "The port for gRPC.", default=8001, **_PORT)
@server_option("--metrics-port", "The port for Prometheus's /metrics.", default=8002, **_PORT)
@server_option(
    "--threads",
    "Compute threads that all models share.",
    type=click.IntRange(1),
    metavar="N",
    show_default="usable cores",
)
@server_option(
    "--providers", "onnxruntime execution providers.", metavar="A,B", callback=comma_separated, show_default="CPU"
)
@server_option(
    "--max-request-bytes", "The largest request, once decompressed.", type=Size(), default=DEFAULT_MAX_REQUEST_BYTES
)
@max_memory_option
@max_queue_seconds_option
@max_run_seconds_option
@server_option(
    "--drain-seconds", "How long SIGTERM waits for work in flight.", type=click.FloatRange(0), default=30, metavar="S"
)
@server_option(
    "--drain-delay", "After SIGTERM, go on answering this long.", type=click.FloatRange(0), default=0, metavar="S"
)
@access_options
@server_option("--model-control", "When models load; see above.", type=click.Choice(MODES), default="none")
@server_option(
    "--poll-seconds", "How often `poll` looks.", type=click.FloatRange(0, min_open=True), default=5, metavar="S"
)
@server_option(
    "--load-model",
    "With `explicit` or `lazy`: load this model at start, or * for all. Repeatable.",
    multiple=True,
    metavar="NAME",
)
@server_option("--memory-budget", "Evict idle models, least recently used first, to stay under this.", type=Size())
@server_option("--allow-python", "Run model.py models.", is_flag=True)
@server_option("--allow-shared-memory", "Let clients pass tensors in system shared memory.", is_flag=True)
@server_option("--plan-cache", "Keep compiled models in this folder, to load them faster.", type=Path, metavar="FOLDER")
@server_option("--log-format", "The form of each line of the log.", type=click.Choice(["text", "json"]), default="text")
@server_option("--log-requests", "Log each inference request.", is_flag=True)
@server_option("--otlp-endpoint", "Send OpenTelemetry traces to this collector, over OTLP/HTTP.", metavar="URL")
@parameter_option
@plugin_option
def command(host: str, model_control: str, poll_seconds: float, load_model: list[str], **flags: Any) -> None:
    """Serve models over HTTP and gRPC. No config is needed.

    \b
    Each PATH is one of:
      a model file                          served under its name, less the suffix
      a folder of model files
      a repository                          NAME/1/model.onnx, with an optional NAME/config.pbtxt
      hf://OWNER/REPO[@REVISION]/FILE       downloaded once, and served as REPO
      s3://BUCKET/PATH, gs://BUCKET/PATH    a repository in an object store

    \b
    --model-control is one of:
      none        all models load at start
      poll        they also follow their files, with no request dropped
      explicit    they load and unload through the API
      lazy        each loads on its first request
    """
    addresses = {name: Address(host, flags.pop(f"{name.lower()}_port")) for name in ("HTTP", "gRPC", "metrics")}
    logs = LogSettings(as_json=flags.pop("log_format") == "json")
    tracer = Tracer(log_requests=flags.pop("log_requests"), otlp_endpoint=flags.pop("otlp_endpoint"))
    control = ControlSettings(model_control, poll_seconds, load_model, waits_for_all=False)
    access, tls, timeouts = take_access(flags)
    network = Network(addresses, tls, timeouts, GrpcSettings(flags.pop("grpc_transport")))
    launch(Launch(network=network, access=access, control=control, logs=logs, tracer=tracer, **flags))
