"""`opweave tensorflow_model_server`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from opweave_server.cli.access import FILE, access_options, take_access
from opweave_server.cli.common import (
    Size,
    max_memory_option,
    max_queue_seconds_option,
    max_run_seconds_option,
    parameter_option,
    plugin_option,
    server_option,
)
from opweave_server.cli.launch import DEFAULT_MAX_REQUEST_BYTES, Launch, launch
from opweave_server.config.tf_serving import ListedModel, read_model_list
from opweave_server.observe.logs import LogSettings, log
from opweave_server.repository.control import ControlSettings
from opweave_server.server import Address, Network
from opweave_server.transport.grpc.settings import GrpcSettings

_PORT = click.IntRange(0, 65535)
_DRAIN_SECONDS = 30
_NO_MEANING = (
    *("enable_batching", "batching_parameters_file", "enable_per_model_batching_parameters", "monitoring_config_file"),
    *("tensorflow_session_parallelism", "tensorflow_intra_op_parallelism", "tensorflow_inter_op_parallelism"),
    *("tensorflow_session_config_file", "platform_config_file", "per_process_gpu_memory_fraction", "use_tflite_model"),
    *("rest_api_num_threads", "rest_api_timeout_in_ms", "rest_api_enable_cors_support", "grpc_max_threads"),
    *("grpc_channel_arguments", "enable_grpc_healthcheck_service", "enable_model_warmup", "enable_profiler"),
    *("num_request_iterations_for_warmup", "num_load_threads", "num_unload_threads", "max_num_load_retries"),
    *("load_retry_interval_micros", "flush_filesystem_caches", "allow_version_labels_for_unavailable_models"),
    *("enable_signature_method_name_check", "remove_unused_fields_from_bundle_metagraph", "prefer_tflite_model"),
    *("num_tflite_pools", "num_tflite_interpreters_per_pool", "xla_cpu_compilation_enabled", "mixed_precision"),
    *("xla_gpu_compilation_enabled", "skip_initialize_tpu", "thread_pool_factory_config_file"),
)
# These flags are refused, because ignoring them would weaken security or change what a client gets.
_REFUSED = {
    "ssl_config_file": "put the certificate and the key in files, and use --tls-cert, --tls-key and --tls-client-ca",
    "use_alts_credentials": "use --tls-cert and --tls-key",
    "grpc_socket_path": "use --port, with --host 127.0.0.1",
    "enable_serialization_as_tensor_content": "answers are in the typed lists, which `tf.make_ndarray` reads too",
}


def _other_flags(function: Any) -> Any:
    for name in (*_NO_MEANING, *_REFUSED):
        function = click.option(f"--{name}", hidden=True, is_flag=False, flag_value="true", default="")(function)
    return function


@click.command("tensorflow_model_server", epilog="docs/reference/migrating.md lists the other accepted flags.")
@click.option("--port", type=_PORT, default=8500, show_default=True, help="For gRPC, or 0 for none.")
@click.option("--rest_api_port", type=_PORT, default=0, show_default=True, help="For HTTP, or 0 for none.")
@click.option("--model_name", default="default", show_default=True)
@click.option("--model_base_path", metavar="PATH", help="The folder of the model's versions, or s3:// or gs://.")
@click.option("--model_config_file", type=FILE, help="A list of models, in place of the two flags above.")
@click.option("--model_config_file_poll_wait_seconds", default=0.0, metavar="S", help="Read that file again so often.")
@click.option(
    "--file_system_poll_wait_seconds",
    default=1.0,
    metavar="S",
    show_default=True,
    help="Look for new versions so often, or with 0 only at start.",
)
@click.option("--saved_model_tags", type=click.Choice(["serve"]), hidden=True)
@_other_flags
@server_option("--host", "The address to listen on.", default="0.0.0.0", metavar="ADDRESS")
@server_option("--metrics-port", "The port for Prometheus's /metrics.", type=_PORT, show_default="none")
@server_option("--threads", "As for `serve`.", type=click.IntRange(1), metavar="N")
@server_option("--max-request-bytes", "As for `serve`.", type=Size(), default=DEFAULT_MAX_REQUEST_BYTES)
@access_options
@max_memory_option
@max_queue_seconds_option
@max_run_seconds_option
@parameter_option
@plugin_option
@click.version_option(package_name="opweave")
def command(**flags: Any) -> None:
    """`serve`, under TF Serving's flags and defaults.

    Unlike `serve`, it listens on all interfaces, and loads new versions as they appear.
    """
    for name, advice in _REFUSED.items():
        if flags[name].lower() not in ("", "false", "0"):
            raise click.UsageError(f"--{name} is not supported: {advice}")
    logs = LogSettings()
    for name in filter(flags.get, _NO_MEANING):
        log.warning("--%s is ignored: it has no meaning here", name)
    ports = {"HTTP": flags["rest_api_port"] or None, "gRPC": flags["port"] or None, "metrics": flags["metrics_port"]}
    if not (ports["HTTP"] or ports["gRPC"]):
        raise click.UsageError("--port and --rest_api_port are both 0")
    addresses = {name: Address(flags["host"], port) for name, port in ports.items() if port is not None}
    waits = [flags[f"{name}_poll_wait_seconds"] for name in ("file_system", "model_config_file")]
    waits = [seconds for seconds in waits if seconds > 0]
    access, tls, timeouts = take_access(flags)
    launch(
        Launch(
            paths=[],
            network=Network(addresses, tls, timeouts, GrpcSettings(transport=flags["grpc_transport"])),
            control=ControlSettings("poll", min(waits)) if waits else ControlSettings(),
            max_request_bytes=flags["max_request_bytes"],
            drain_seconds=_DRAIN_SECONDS,
            access=access,
            listed_models=_listed_models(flags),
            threads=flags["threads"],
            max_memory=flags["max_memory"],
            max_queue_seconds=flags["max_queue_seconds"],
            max_run_seconds=flags["max_run_seconds"],
            parameters=flags["parameters"],
            exit_on_error=not waits,
            logs=logs,
        )
    )


def _listed_models(flags: Mapping[str, Any]) -> Callable[[], Sequence[ListedModel]]:
    file: Path | None = flags["model_config_file"]
    if file and flags["model_config_file_poll_wait_seconds"] > 0:
        return partial(read_model_list, file)
    if not (file or flags["model_base_path"]):
        raise click.UsageError("name the models with --model_base_path or --model_config_file")
    models = read_model_list(file) if file else [ListedModel(flags["model_name"], flags["model_base_path"])]
    return lambda: models
