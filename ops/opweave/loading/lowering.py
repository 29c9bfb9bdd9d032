"""Reads a model with source ops, lowers it, runs the passes and compiles it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opweave.builder.builder import Builder
from opweave.builder.registry import find_op
from opweave.compiler.compile import compile_graph
from opweave.compiler.fold import RuntimeEvaluator
from opweave.compiler.legalize import legalize
from opweave.compiler.lower import lower
from opweave.compiler.standard import StandardOps, lowered_opsets, runtime_knows
from opweave.errors import ModelError
from opweave.formats import Format, Selection, SourceModel
from opweave.graph.ir import Graph, Node, Runs, Value
from opweave.graph.names import name_values
from opweave.graph.types import TensorSpec, refined_shape
from opweave.loading.compiled import Compiled
from opweave.loading.ranks import load_for_any_ranks
from opweave.loading.rewriting import analyse_and_rewrite
from opweave.loading.variables import compile_with_variables
from opweave.model import MissingOpsError, Model, Placement, Report
from opweave.rewrites.general.batch_axis import for_any_rows
from opweave.rewrites.passes import Target
from opweave.rewrites.prune import prune
from opweave.runtime.session import DOMAINS, Settings


@dataclass(frozen=True)
class Lowered:
    """A graph of standard ops and kernels, rewritten and ready to compile."""

    graph: Graph
    opsets: Mapping[str, int]
    report: Report
    """Its outputs are in the order of the graph's, whose values may have other names."""


def compile_file(file: Path, file_format: Format, selection: Selection, settings: Settings) -> Compiled | Model:
    """A Model only if the file leaves ranks open, since it then has no one plan."""
    target = Target.of(settings)
    source = file_format.read(file, selection)

    def compiled(source: SourceModel) -> Compiled:
        lowered = lower_source(file, file_format, source, target)
        try:
            plan = compile_graph(lowered.graph, lowered.opsets)
        except ModelError as error:
            raise ModelError(f"{file.name}: {error}") from error
        return Compiled(plan, replace(lowered.report, sessions=plan.sessions))

    def loaded(source: SourceModel) -> Model:
        return compiled(source).start(file, settings)

    if source.needs_ranks:
        return load_for_any_ranks(source, loaded)
    return compile_with_variables(source, compiled, loaded) if selection.state and source.state else compiled(source)


def read_and_lower(file: Path, file_format: Format, selection: Selection, target: Target) -> Lowered:
    return lower_source(file, file_format, file_format.read(file, selection), target)


def lower_source(file: Path, file_format: Format, source: SourceModel, target: Target) -> Lowered:
    prune(source.graph)
    declared = _report(file_format, source, source.graph)
    if any(placement.runs is None for placement in declared.ops):
        missing = sorted(placement.op for placement in declared.ops if placement.runs is None)
        raise MissingOpsError(file.name, declared, source.advice(missing) if source.advice else "")
    opsets = lowered_opsets(source.opsets)
    builder = Builder(opsets, RuntimeEvaluator(opsets))
    try:
        graph = lower(source.graph, builder, StandardOps(builder, source.opsets))
        for declared_output, output in zip(source.graph.outputs, graph.outputs, strict=True):
            output.name = output.name or declared_output.name
        # A lowering may leave nodes that nothing reads, which must not count against batching.
        prune(graph)
        report = analyse_and_rewrite(graph, opsets[""], target, lowered=True)
        legalize(graph, opsets)
    except ModelError as error:
        raise ModelError(f"{file.name}: {error}") from error
    builder.close()
    name_values(graph, {old.name: new for old, new in zip(source.graph.outputs, graph.outputs, strict=True)})
    built = _report(file_format, source, graph)
    report = replace(report, format=built.format, inputs=built.inputs, outputs=built.outputs, ops=built.ops)
    report = replace(report, defaults=source.defaults)
    if target.free_batch:
        report = replace(report, inputs=for_any_rows(report.inputs), outputs=for_any_rows(report.outputs))
    return Lowered(graph, opsets, report)


def _report(file_format: Format, source: SourceModel, graph: Graph) -> Report:
    kernels = {node.label: node.kernel.runs for node in graph.walk() if node.kernel}
    ops = Counter(
        Placement(node.domain, node.op, kernels.get(node.label) or _runs(node)) for node in source.graph.walk()
    )
    inputs = [_spec(value, value).labelled(source.labels.get(value.name, ())) for value in source.graph.inputs]
    inputs = [replace(spec, optional=True) if spec.name in source.defaults else spec for spec in inputs]
    outputs = map(_spec, source.graph.outputs, graph.outputs)
    labelled = [spec.labelled(source.labels.get(spec.name, ())) for spec in outputs]
    edges = _aliased(inputs, source.input_aliases), _aliased(labelled, source.output_aliases)
    return Report(file_format.name, *edges, ops)


def _aliased(specs: Sequence[TensorSpec], aliases: Mapping[str, str]) -> list[TensorSpec]:
    """A tensor's own name always means that tensor, so an alias that equals one is dropped."""
    own = {spec.name for spec in specs}
    usable = {alias: name for alias, name in aliases.items() if alias not in own}
    return [replace(spec, aliases=tuple(alias for alias in usable if usable[alias] == spec.name)) for spec in specs]


def _runs(node: Node) -> Runs | None:
    if node.domain in DOMAINS:
        return "onnxruntime" if runtime_knows(node.domain, node.op) else None
    definition = find_op(node.domain, node.op)
    return definition.runs if definition else None


def _spec(declared: Value, built: Value) -> TensorSpec:
    optional = False
    if built.container and built.container.kind == "optional":
        optional, built = True, built.container.item
    return TensorSpec(
        declared.name, built.dtype, refined_shape(built.shape, declared.shape), optional, built.quantization
    )
