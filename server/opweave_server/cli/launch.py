"""Starts the server. The commands that do so only differ in how they fill in `Launch`."""

import logging
import os
import resource
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import click
import uvloop

from opweave import Error
from opweave.formats import explanation_in, supported
from opweave.runtime import Settings, available_cpus, available_memory, resolve_providers
from opweave_server.api.service import Service
from opweave_server.backends.version import Resources
from opweave_server.cli.common import echo_table, imported_plugins, warn_if_no_c
from opweave_server.config.tf_serving import ListedModel
from opweave_server.observe.logs import LogSettings
from opweave_server.observe.traces import Tracer
from opweave_server.protocol.memory import MemoryAccount
from opweave_server.protocol.shared_memory import Regions
from opweave_server.repository.control import Control, ControlSettings
from opweave_server.repository.repository import Repository
from opweave_server.repository.sources import Sources
from opweave_server.scheduling.admission import DEFAULT_MAX_QUEUE_SECONDS
from opweave_server.scheduling.batcher import DEFAULT_MAX_RUN_SECONDS
from opweave_server.scheduling.middleware.cache import ResponseCache
from opweave_server.server import Address, Network, Server
from opweave_server.transport.access import Access
from opweave_server.workers.graph_workers import GraphWorkers
from opweave_server.workers.pool import Workers
from opweave_server.workers.scratch import new_scratch_folder
from opweave_server.workers.supervisor import Supervisor

DEFAULT_MAX_REQUEST_BYTES = "256MiB"
_DEFAULT_CACHE_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Hosting:
    """Which models to load, and what they may use. `opweave run` needs only this."""

    paths: Sequence[str]
    control: ControlSettings = field(default_factory=ControlSettings)
    allow_python: bool = False
    allow_shared_memory: bool = False
    listed_models: Callable[[], Sequence[ListedModel]] = tuple
    """Further models, which may change from scan to scan."""
    threads: int | None = None
    providers: Sequence[str] | None = None
    max_memory: int | None = None
    max_queue_seconds: float = DEFAULT_MAX_QUEUE_SECONDS
    max_run_seconds: float = DEFAULT_MAX_RUN_SECONDS
    memory_budget: int | None = None
    plan_cache: Path | None = None
    cache_bytes: int = _DEFAULT_CACHE_BYTES
    like_triton: bool = False
    parameters: Mapping[str, str] = field(default_factory=dict)
    exit_on_error: bool | None = None
    """Whether to exit if a model fails at start. With None, it exits only if no model can ever be served."""
    tracer: Tracer = field(default_factory=Tracer)


@dataclass(frozen=True, kw_only=True)
class Launch(Hosting):
    """All the settings of a server: its models, its ports and its limits."""

    network: Network
    max_request_bytes: int
    drain_seconds: float
    access: Access
    drain_delay: float = 0
    strict_readiness: bool = False
    logs: LogSettings = field(default_factory=LogSettings)


def launch(settings: Launch) -> None:
    with hosted(settings) as control:
        service = Service(control, settings.logs, settings.max_request_bytes, settings.strict_readiness)
        server = Server(service, settings.network, settings.access, settings.drain_delay, settings.drain_seconds)
        uvloop.run(_serve(server, control.repository, settings))


@contextmanager
def hosted(settings: Hosting) -> Iterator[Control]:
    """Set up the repository, with no model loaded yet. The worker processes end when the `with` block does."""
    if settings.control.at_start and settings.control.mode not in ("explicit", "lazy"):
        raise click.UsageError("--load-model needs the control mode explicit or lazy")
    # The usual soft limit of 1,024 files is less than one full queue's connections.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A thread that decodes or encodes gives the interpreter's lock back to the event loop this soon.
    sys.setswitchinterval(0.001)
    scratch = new_scratch_folder(Path(os.environ.get("TMPDIR") or "/tmp"))
    threads, supervisor = settings.threads or available_cpus(), Supervisor(scratch, imported_plugins)
    memory = MemoryAccount(settings.max_memory or available_memory() // 2)
    resources = Resources(
        Workers(threads),
        supervisor,
        GraphWorkers(supervisor, threads, memory.for_runs, max(settings.max_run_seconds, DEFAULT_MAX_RUN_SECONDS)),
        Settings(providers=resolve_providers(settings.providers), plan_cache=settings.plan_cache),
        Regions(settings.allow_shared_memory),
        ResponseCache(settings.cache_bytes) if settings.cache_bytes else None,
        settings.allow_python,
        settings.like_triton,
        settings.parameters,
        memory=memory,
        max_queue_seconds=settings.max_queue_seconds,
        max_run_seconds=settings.max_run_seconds,
    )
    supervisor.fork()
    try:
        repository = Repository(resources, settings.tracer, settings.memory_budget)
        sources = Sources(settings.paths, scratch, settings.listed_models)
        control = Control(repository, sources, settings.control, scratch)
        if sources.are_local:
            _check_not_empty(repository, settings)
        yield control
    finally:
        supervisor.stop()


def _check_not_empty(repository: Repository, settings: Hosting) -> None:
    if not repository.entries and settings.control.mode == "none" and settings.exit_on_error is None:
        explanations = (explanation_in(Path(path), depth) for path in settings.paths for depth in ("*", "*/*"))
        raise Error(
            f"there is no model in {', '.join(settings.paths)}. {next(filter(None, explanations), supported())}"
        )


async def _serve(server: Server, repository: Repository, settings: Launch) -> None:
    def on_loaded() -> None:
        _check_not_empty(repository, settings)
        failures = [entry.failure for entry in repository.entries.values() if entry.failure]
        hopeless = settings.control.mode == "none" and not repository.versions()
        if failures and (hopeless if settings.exit_on_error is None else settings.exit_on_error):
            raise Error("; ".join(failures))
        settings.logs.flush()
        _announce(repository, server.addresses, settings.network.tls is not None)

    status = 0
    try:
        await server.run(on_loaded)
    except Error as error:
        settings.logs.flush()
        click.ClickException(str(error)).show()
        status = 1
    repository.resources.supervisor.stop()
    # Work in a thread cannot be interrupted, and an ordinary exit would wait for it.
    settings.tracer.close()
    sys.stdout.flush()
    logging.shutdown()
    os._exit(status)


def _announce(repository: Repository, addresses: Mapping[str, Address], secure: bool) -> None:
    rows = [("Model", "Version", "State", "Batching")]
    for name, entry in repository.entries.items():
        rows += [(name, str(number), "ready", version.batching) for number, version in entry.serving.items()]
        if entry.failure or not entry.serving:
            state = "not ready" if entry.failure else "loading" if name in repository.overtaken else "not loaded"
            rows.append((name, "-", state, entry.failure))
    warn_if_no_c()
    echo_table(rows)
    if tasks := [(v.pipeline.signature, v.task) for v in repository.versions() if v.task]:
        click.echo()
        echo_table([("Model", "Version", "Task"), *((s.name, s.version, task.describe()) for s, task in tasks)])
    click.echo()
    forms = {"HTTP": "{1}://{0}  (page: /ui, API docs: /docs)", "gRPC": "{0}", "metrics": "http://{0}/metrics"}
    echo_table((name, forms[name].format(at, "https" if secure else "http")) for name, at in addresses.items())
