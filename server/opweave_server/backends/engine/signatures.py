"""Serves every signature of a SavedModel as one version. Each is loaded as a model of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from opweave import ModelError
from opweave.errors import one_line
from opweave.formats import find_model_file, identify
from opweave.graph import DEFAULT_SIGNATURE, SignatureDef, default_signature
from opweave_server.backends.engine.loading import load_graph_model
from opweave_server.backends.version import LoadRequest, Version
from opweave_server.config.pbtxt import read_spec
from opweave_server.config.spec import ModelSpec
from opweave_server.observe.logs import log
from opweave_server.protocol.signature import NamedSignature
from opweave_server.scheduling.middleware.signatures import BySignature


async def load_with_signatures(request: LoadRequest, path: Path) -> Version:
    """The default signature must load. Any other that does not, such as one for training, only fails its requests."""
    if not (groups := await asyncio.to_thread(_signature_groups, path)):
        return await load_graph_model(request, path)
    declared = {name: each for group in groups for name, each in group.items()}
    only = request.config.parameter("signature")
    loaded: list[Version] = []
    named: dict[str, NamedSignature] = {}
    if default := only or default_signature(list(declared)):
        loaded.append(await load_graph_model(request, path))
        own = next(group for group in groups if default in group)
        groups = [] if only else [group for group in groups if group is not own]
        named = {name: NamedSignature(each, loaded[0].pipeline.signature) for name, each in own.items()}
        named[DEFAULT_SIGNATURE] = named[default]
    try:
        for group in groups:
            named |= await _load_group(request, path, group, loaded)
    except BaseException:
        for version in loaded:
            await version.pipeline.close()
        raise
    if not loaded:
        raise ModelError("; ".join(f"signature '{name}': {each.problem}" for name, each in named.items()))
    return _joined(loaded, dict(sorted(named.items())))


def _signature_groups(path: Path) -> Sequence[Mapping[str, SignatureDef]]:
    try:
        file = find_model_file(path)
        return identify(file).signature_groups(file)
    except OSError:
        # Loading will say what cannot be read.
        return ()


async def _load_group(
    request: LoadRequest, path: Path, group: Mapping[str, SignatureDef], loaded: list[Version]
) -> dict[str, NamedSignature]:
    first = next(iter(group))
    try:
        loaded.append(await load_graph_model(replace(request, config=_config_of(first, request.config)), path))
    except ModelError as error:
        log.warning("model '%s' cannot serve its signature '%s': %s", request.name, first, error)
        return {name: NamedSignature(each, None, one_line(error)) for name, each in group.items()}
    return {name: NamedSignature(each, loaded[-1].pipeline.signature) for name, each in group.items()}


def _config_of(name: str, config: ModelSpec) -> ModelSpec:
    """A config describes the default signature's tensors, so the others only share how it runs."""
    parameters = {"signature": name, "precision": config.parameter("precision", "float32")}
    # `on` is the user's word that the default signature's rows are independent.
    if config.parameter("batching").strip().lower() == "off":
        parameters["batching"] = "off"
    return replace(read_spec(None, parameters), scheduling=config.scheduling)


def _joined(versions: Sequence[Version], named: Mapping[str, NamedSignature]) -> Version:
    main, *others = versions
    pipeline = main.pipeline
    for version in versions:
        version.pipeline.signature.named = named
    if others or DEFAULT_SIGNATURE not in named:
        pipeline.put_in_front(BySignature(pipeline.stages[0], {v.pipeline.signature: v.pipeline for v in others}))
        checks = [version.why_not_ready for version in versions if version.why_not_ready]
        main.memory, main.why_not_ready = sum(version.memory for version in versions), partial(_first_reason, checks)
    return main


async def _first_reason(checks: Sequence[Callable[[], Awaitable[str | None]]]) -> str | None:
    return next(filter(None, [await check() for check in checks]), None)
