"""`opweave tritonserver`."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from opweave_server.cli.access import FILE, access_options, take_access
from opweave_server.cli.common import (
    Decorator,
    Size,
    comma_separated,
    max_memory_option,
    max_queue_seconds_option,
    max_run_seconds_option,
    plugin_option,
)
from opweave_server.cli.launch import DEFAULT_MAX_REQUEST_BYTES, Launch, launch
from opweave_server.observe.logs import LogSettings, log
from opweave_server.observe.nv_metrics import OptIn
from opweave_server.observe.traces import Tracer
from opweave_server.repository.control import ControlSettings
from opweave_server.server import Address, Network
from opweave_server.transport.access import Tls
from opweave_server.transport.grpc.settings import GrpcSettings

_PORTS = {"HTTP": 8000, "gRPC": 8001, "metrics": 8002}
# Each flag's field of GrpcSettings, and how many of the flag's units make one of the field's.
_GRPC_OPTIONS = {
    "--grpc-keepalive-time": ("keepalive_time", 1000),
    "--grpc-keepalive-timeout": ("keepalive_timeout", 1000),
    "--grpc-keepalive-permit-without-calls": ("permit_without_calls", 1),
    "--grpc-http2-max-pings-without-data": ("max_pings_without_data", 1),
    "--grpc-http2-min-recv-ping-interval-without-data": ("min_ping_interval", 1000),
    "--grpc-http2-max-ping-strikes": ("max_ping_strikes", 1),
    "--grpc-max-connection-age": ("max_age", 1000),
    "--grpc-max-connection-age-grace": ("max_age_grace", 1000),
}
_NO_MEANING = (
    *("--allow-gpu-metrics", "--allow-cpu-metrics", "--pinned-memory-pool-byte-size", "--cuda-memory-pool-byte-size"),
    *("--min-supported-compute-capability", "--backend-config", "--backend-directory", "--repoagent-directory"),
    *("--model-load-thread-count", "--http-thread-count", "--grpc-infer-allocation-pool-size", "--metrics-interval-ms"),
    *("--buffer-manager-thread-count", "--id", "--allow-sagemaker", "--allow-vertex-ai", "--cache-directory"),
    *("--rate-limit", "--rate-limit-resource", "--reuse-http-port", "--reuse-grpc-port", "--model-load-retry-count"),
    *("--grpc-infer-response-compression-level", "--grpc-infer-thread-count", "--trace-log-frequency"),
)
# These flags are refused, because ignoring them would weaken security or change what a model is given.
_REFUSED: tuple[str, ...] = ("--http-restricted-api", "--grpc-restricted-protocol", "--model-config-name")
_REFUSED += ("--http-header-forward-pattern", "--grpc-header-forward-pattern")
# Older spellings of the settings in --trace-config and --cache-config.
_OLD_TRACE_FLAGS = {
    "--trace-level": "level",
    "--trace-rate": "rate",
    "--trace-count": "count",
    "--trace-file": "triton,file",
}
_OLD_CACHE_FLAG = "--response-cache-byte-size"


def _switch(flag: str, default: bool, help: str = "") -> Decorator:
    """Triton's booleans: bare, or with a value after `=` or a space."""
    return click.option(flag, type=bool, is_flag=False, flag_value=True, default=default, help=help, show_default=True)


def _repeated_options(function: Any) -> Any:
    decorators: list[Decorator] = []
    for name, port in _PORTS.items():
        decorators += [
            _switch(f"--allow-{name.lower()}", True),
            click.option(
                f"--{name.lower()}-address",
                metavar="ADDRESS",
                show_default="the HTTP address" if name == "metrics" else "0.0.0.0",
            ),
            click.option(f"--{name.lower()}-port", default=port, type=click.IntRange(0, 65535), show_default=True),
        ]
    decorators += [click.option(flag, hidden=True) for flag in (*_GRPC_OPTIONS, *_OLD_TRACE_FLAGS, _OLD_CACHE_FLAG)]
    decorators += [
        click.option(f, hidden=True, multiple=True, is_flag=False, flag_value="") for f in _NO_MEANING + _REFUSED
    ]
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Like Triton, take any beginning of a flag that fits only one, such as --model-repo."""
        known = [name for parameter in self.get_params(ctx) for name in parameter.opts]

        def completed(argument: str) -> str:
            given, equals, value = argument.partition("=")
            fitting = [name for name in known if name.startswith(given)] if given.startswith("--") else []
            return fitting[0] + equals + value if len(fitting) == 1 else argument

        return super().parse_args(ctx, list(map(completed, args)))


@click.command("tritonserver", cls=_Command, epilog="docs/reference/migrating.md lists the other accepted flags.")
@click.option(
    "--model-repository",
    "--model-store",
    "paths",
    multiple=True,
    required=True,
    metavar="PATH",
    help="A folder, s3:// or gs://. Repeatable.",
)
@click.option("--model-control-mode", type=click.Choice(["none", "poll", "explicit"], False), default="none")
@click.option("--repository-poll-secs", type=click.FloatRange(0, min_open=True), default=15, show_default=True)
@click.option("--load-model", multiple=True, metavar="NAME", help="Load this model at start, or * for all. Repeatable.")
@_switch("--exit-on-error", True, "Exit if a model fails to load at start.")
@_switch("--strict-readiness", True, "Be ready only while all models are.")
@_switch("--strict-model-config", False, "Accepted; a config is always completed from its model.")
@_switch("--disable-auto-complete-config", False, "Accepted; a config is always completed from its model.")
@click.option("--exit-timeout-secs", type=click.FloatRange(0), default=30, show_default=True)
@_repeated_options
@_switch("--allow-client-shm", False, "Allow system shared memory.")
@click.option("--http-max-input-size", type=Size(), default=DEFAULT_MAX_REQUEST_BYTES, show_default=True)
@_switch("--grpc-use-ssl", False)
@_switch("--grpc-use-ssl-mutual", False)
@click.option("--grpc-server-cert", type=FILE)
@click.option("--grpc-server-key", type=FILE)
@click.option("--grpc-root-cert", type=FILE)
@click.option("--log-verbose", default="0", is_flag=False, flag_value="1", metavar="LEVEL")
@_switch("--log-info", True)
@_switch("--log-warning", True)
@_switch("--log-error", True)
@click.option("--log-format", type=click.Choice(["default", "ISO8601"]), default="default")
@click.option("--log-file", default="", metavar="FILE")
@click.option("--cache-config", multiple=True, metavar="local,size=N", help="Turn the response cache on.")
@click.option("--metrics-config", multiple=True, metavar="KEY=VALUE", help="summary_latencies, histogram_latencies.")
@click.option("--trace-config", multiple=True, metavar="[triton,]KEY=VALUE", help="level, rate, count, file.")
@click.option("--threads", type=click.IntRange(1), envvar="OPWEAVE_THREADS", help="As for `serve`.")
@click.option("--providers", callback=comma_separated, envvar="OPWEAVE_PROVIDERS", help="As for `serve`.")
@access_options
@max_memory_option
@max_queue_seconds_option
@max_run_seconds_option
@plugin_option
def command(**flags: Any) -> None:
    """`serve`, under Triton's flags and defaults.

    Unlike `serve`, it listens on all interfaces, runs Python models, and exits if a model fails to load.
    """
    for flag in _REFUSED:
        if flags[_key(flag)]:
            raise click.UsageError(f"{flag} is not supported")
    logs = _log_settings(flags)
    for flag in (*_NO_MEANING, "--strict-model-config", "--disable-auto-complete-config"):
        if flags[_key(flag)]:
            log.warning("%s is ignored: it has no meaning here", flag)
    flags["metrics_address"] = flags["metrics_address"] or flags["http_address"]
    old_trace = {key: flags[_key(flag)] for flag, key in _OLD_TRACE_FLAGS.items() if flags[_key(flag)]}
    old_cache = {"local,size": flags[_key(_OLD_CACHE_FLAG)] or "0"}
    addresses = {
        name: Address(flags[f"{name.lower()}_address"] or "0.0.0.0", flags[f"{name.lower()}_port"])
        for name in _PORTS
        if flags[f"allow_{name.lower()}"]
    }
    access, tls, timeouts = take_access(flags)
    launch(
        Launch(
            paths=flags["paths"],
            network=Network(addresses, tls, timeouts, _grpc_settings(flags), _opt_in(_pairs(flags["metrics_config"]))),
            control=ControlSettings(
                flags["model_control_mode"].lower(), flags["repository_poll_secs"], flags["load_model"]
            ),
            max_request_bytes=flags["http_max_input_size"],
            drain_seconds=flags["exit_timeout_secs"],
            access=access,
            allow_python=True,
            allow_shared_memory=flags["allow_client_shm"],
            max_memory=flags["max_memory"],
            max_queue_seconds=flags["max_queue_seconds"],
            max_run_seconds=flags["max_run_seconds"],
            threads=flags["threads"],
            providers=flags["providers"],
            cache_bytes=_cache_bytes(old_cache | _pairs(flags["cache_config"])),
            strict_readiness=flags["strict_readiness"],
            like_triton=True,
            exit_on_error=flags["exit_on_error"],
            logs=logs,
            tracer=_tracer(old_trace | _pairs(flags["trace_config"])),
        )
    )


def _key(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _pairs(items: Sequence[str]) -> dict[str, str]:
    return {key: value for key, _, value in (item.partition("=") for item in items)}


def _number(text: str) -> int:
    """Triton takes true and false wherever it takes 1 and 0."""
    return int(text) if text.isdecimal() else int(click.BOOL.convert(text, None, None))


def _log_settings(flags: Mapping[str, Any]) -> LogSettings:
    try:
        logs = LogSettings(flags["log_file"])
    except OSError as error:
        raise click.ClickException(f"cannot write {flags['log_file']}: {error.strerror}") from error
    keys = ("log_info", "log_warning", "log_error", "log_format")
    logs.update({key: flags[key] for key in keys} | {"log_verbose_level": _number(flags["log_verbose"])})
    return logs


def _grpc_settings(flags: Mapping[str, Any]) -> GrpcSettings:
    options: dict[str, Any] = {"transport": flags["grpc_transport"]}
    for flag, (name, units) in _GRPC_OPTIONS.items():
        if given := flags[_key(flag)]:
            options[name] = _number(given) if units == 1 else _number(given) / units
    mutual = flags["grpc_use_ssl_mutual"]
    if not (flags["grpc_use_ssl"] or mutual):
        return GrpcSettings(**options)
    needed = ["--grpc-server-cert", "--grpc-server-key", *["--grpc-root-cert"] * mutual]
    if missing := [flag for flag in needed if not flags[_key(flag)]]:
        raise click.UsageError(f"TLS needs {missing[0]}")
    return GrpcSettings(tls=Tls(*(flags[_key(flag)] for flag in needed)), **options)


def _opt_in(settings: dict[str, str]) -> OptIn:
    opt_in = OptIn(*(bool(_number(settings.pop(f"{kind}_latencies", "0"))) for kind in ("summary", "histogram")))
    for key in settings:
        log.warning("--metrics-config %s is ignored: it has no meaning here", key)
    return opt_in


def _cache_bytes(settings: dict[str, str]) -> int:
    if settings.keys() - {"local,size"}:
        raise click.UsageError("--cache-config only takes local,size=BYTES")
    return Size().convert(settings.get("local,size", "0"), None, None)


def _tracer(settings: dict[str, str]) -> Tracer:
    tracer = Tracer(settings.pop("triton,file", ""))
    names = {"triton,log-frequency": "log_frequency"}
    try:
        tracer.update("", {names.get(k, f"trace_{k}"): [v] if k == "level" else v for k, v in settings.items()})
    except ValueError as error:
        raise click.UsageError(f"--trace-config: {error}") from None
    return tracer
