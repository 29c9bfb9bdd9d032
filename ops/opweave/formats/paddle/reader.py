"""Reads Paddle's and Paddle-Lite's models."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opweave.errors import ModelError, UnknownTensorError
from opweave.formats import Selection, SourceModel
from opweave.formats.flatbuffer import DamageError
from opweave.formats.paddle import lite, pir, protobuf
from opweave.formats.paddle.blocks import Held, Translator
from opweave.formats.paddle.inputs import input_value, is_token_column, lod_levels
from opweave.formats.paddle.program import Program, Variable
from opweave.graph.companions import companion_name
from opweave.graph.ir import Container, Graph, Value

_OPTIONAL_OFFSETS = Container("optional", Value(np.dtype(np.int64), (None,)))


def read(file: Path, selection: Selection) -> SourceModel:
    if selection.signature is not None:
        raise ModelError(f"there is no signature '{selection.signature}'; a Paddle model has none")
    return _source_model(_program(file), selection.outputs)


def _program(file: Path) -> Program:
    content = file.read_bytes()
    is_json = re.match(rb"(\xef\xbb\xbf)?\s*\{\s*\"", content)
    if not is_json and not content.startswith(b"\x0a") and (file.suffix.lower() == ".nb" or content[1:2] == b"\0"):
        return lite.read_program(file, content)
    program = pir.read_program(content) if is_json else protobuf.read_program(content)
    program.weights = protobuf.read_weights(program, file)
    return program


def _source_model(program: Program, picked: Sequence[str] | None) -> SourceModel:
    if not program.blocks:
        raise DamageError("it has no program")
    feeds = sorted(
        (op for op in program.blocks[0].ops if op.type == "feed"), key=lambda op: op.attributes.get("col", 0)
    )
    inputs = [input_value(program, name) for op in feeds for name in op.outputs.get("Out", ())]
    # A first pass, in which every input has an LoD, shows which of those are read.
    trial, _ = _translated(program, inputs, dict.fromkeys(inputs, 1))
    for value in inputs:
        if value.shape is None and is_token_column(program, value.name, trial.uses):
            value.shape = (None, 1)
    shown = {feed for held in _outputs(trial, picked).values() for feed in held.feeds}
    levels = {value: lod_levels(program, value, trial.uses, value.name in shown) for value in inputs}
    translator, companions = _translated(program, inputs, levels)
    outputs = []
    for name, held in _outputs(translator, picked).items():
        outputs += translator.add("assign", [held.value], [name], slots=["X"])
        if held.lod:
            names = [companion_name(name, level) for level in range(held.levels)]
            outputs += translator.add("fetch", [held.value, held.lod], names, levels=held.levels)
    graph = Graph([*inputs, *companions], outputs, translator.nodes)
    return SourceModel(graph, advice=_advice, needs_ranks=any(value.shape is None for value in inputs))


def _translated(
    program: Program, inputs: Sequence[Value], levels: Mapping[Value, int]
) -> tuple[Translator, list[Value]]:
    fed: dict[str, Held] = {}
    translator, companions = Translator(program, fed), []
    for value in inputs:
        name = value.name
        fed[name], declared = Held(value), program.blocks[0].variables.get(name, Variable()).levels
        if not 0 <= levels[value] <= 8:
            raise DamageError(f"its input '{name}' has {levels[value]} LoD levels")
        if levels[value]:
            own = [Value(name=companion_name(name, n), container=_OPTIONAL_OFFSETS) for n in range(levels[value])]
            (lod,) = translator.add("feed", [value, *own], [own[0].name], name=name, declared=bool(declared))
            lod.name = ""
            fed[name] = Held(value, lod, declared or 1, frozenset([name]))
            companions += own
    translator.run(program.blocks[0])
    return translator, companions


def _outputs(translator: Translator, picked: Sequence[str] | None) -> dict[str, Held]:
    declared = dict(translator.fetched[column] for column in sorted(translator.fetched))
    if picked is None:
        if not declared:
            raise ModelError("it has no fetch op, so it is not an inference model, or it is truncated")
        return declared
    known = translator.held | declared
    names = [name if name in known else re.sub(r"\.lod\d*$", "", name) for name in picked]
    if unknown := [name for name in names if name not in known or not name]:
        raise UnknownTensorError(unknown[0])
    return {name: known[name] for name in names}


def _advice(missing: Sequence[str]) -> str:
    fused = any(name.startswith("__") for name in missing)
    return (
        "Ops fused for an accelerator have no CPU meaning: run `opt` with --valid_targets=arm or x86." if fused else ""
    )
