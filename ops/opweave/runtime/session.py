"""onnxruntime sessions: how they are set up, what crosses into them, and what their errors mean."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from opweave.errors import EngineError, InputError, ModelError, one_line
from opweave.graph.ir import Graph, Value
from opweave.graph.protos import model_proto
from opweave.graph.tensors import is_narrow
from opweave.graph.types import Array, TensorSpec
from opweave.runtime import exchange
from opweave.runtime.arena import share_one_arena
from opweave.runtime.cancel import current
from opweave.runtime.optimizers import LOWERED_CONFIG, SLOWER_ON_CPU, unsafe_optimizers
from opweave.runtime.profile import Profiler

Run: TypeAlias = Callable[[Sequence[str], Mapping[str, Any]], Sequence[Any]]
"""Computes the named outputs from the named inputs."""

CPU = "CPUExecutionProvider"
DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc"})
# onnxruntime registers these kernels, and they fail when they run.
FALSE_KERNELS = {("GRU", "float64"), ("LSTM", "float64")}
_LOG_ONLY_FATAL = 4
# onnxruntime's exceptions have no public classes, but each message starts with the status.
_NOT_IMPLEMENTED = "[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED"
_ENGINE_FAULT = re.compile(
    r"^\[ONNXRuntimeError\] : \d+ : (NOT_IMPLEMENTED|ENGINE_ERROR|EP_FAIL)"
    r"|Failed to allocate memory|std::bad_alloc|Available memory of \d+ is smaller than requested"
)


class MissingKernelError(ModelError):
    """onnxruntime knows an op, and has no kernel for its types."""


@dataclass(frozen=True)
class Settings:
    """How a model is loaded and run, apart from which of its tensors are selected."""

    threads: int = 1
    providers: Sequence[str] = (CPU,)
    optimize: bool = True
    profiler: Profiler | None = None
    plan_cache: Path | None = None
    free_batch: bool = False
    """Whether to take a first axis that the file fixes at 1 as free."""
    packing: bool = False
    """Whether an encoder may skip the padded tokens, and so give other values in their places."""
    precision: str = "float32"
    maps_weights: bool = False
    """Whether onnxruntime may go on reading external weights from their files, rather than copy them.

    This is only safe for files that nobody else writes to, since a change would reach the loaded model.
    """

    @property
    def only_cpu(self) -> bool:
        return list(self.providers) == [CPU]


@dataclass(frozen=True)
class Source:
    """What a session is made from: a serialised model or a file, and what we know of its graph."""

    model: bytes | Path
    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()
    """The types that the model declares. onnxruntime infers the rest."""
    disabled_optimizers: Sequence[str] = ()
    weights: Mapping[str, Array] = field(default_factory=dict)
    """The large constants, which a serialised model only refers to."""
    external_files: Mapping[str, Path] = field(default_factory=dict)
    """The files that a file's weights are in."""
    lowered: bool = False
    escapes_bytes: bool = False
    """Whether its strings may be any bytes. Otherwise they must be UTF-8."""

    @classmethod
    def of(cls, graph: Graph, opsets: Mapping[str, int], lowered: bool = False) -> "Source":
        """For a graph whose values are named."""
        model, weights = model_proto(graph, opsets)
        # Copied now, so that the arrays that transposed weights are views of can go before the session starts.
        weights = {name: np.require(array, requirements="C") for name, array in weights.items()}
        disabled = unsafe_optimizers(graph, lowered)
        escapes = lowered and exchange.only_moves_strings(graph)
        return cls(
            model.SerializeToString(), *_declared(graph), disabled, weights, lowered=lowered, escapes_bytes=escapes
        )

    @classmethod
    def of_file(cls, file: Path, graph: Graph, external_files: Mapping[str, Path]) -> "Source":
        """For an ONNX file that holds exactly this graph."""
        return cls(file, *_declared(graph), unsafe_optimizers(graph, False), external_files=external_files)


def _declared(graph: Graph) -> tuple[list[TensorSpec], list[TensorSpec]]:
    def specs(values: list[Value]) -> list[TensorSpec]:
        return [TensorSpec(value.name, value.dtype, None if value.dtype is None else value.shape) for value in values]

    return specs([*graph.inputs, *graph.defaults]), specs(graph.outputs)


def resolve_providers(names: Sequence[str] | None) -> list[str]:
    """Providers by their full or short names (`CPU`, `openvino`). One that is not installed is an error."""
    available = {name.lower().removesuffix("executionprovider"): name for name in ort.get_available_providers()}
    try:
        full_names = [available[name.lower().removesuffix("executionprovider")] for name in names or [CPU]]
    except KeyError as missing:
        installed = ", ".join(available.values())
        raise ModelError(f"the execution provider {missing} is not installed; onnxruntime has {installed}") from None
    return list(dict.fromkeys(full_names))


class Session:
    """An onnxruntime session that takes and gives NumPy arrays of every type, and raises our errors."""

    def __init__(self, source: Source, settings: Settings) -> None:
        ranked = {spec.name for spec in (*source.inputs, *source.outputs) if spec.dims is not None}
        declared = [spec.name for spec in source.outputs if is_narrow(spec.dtype)]
        self._session = _open(_with_float32_outputs(source, declared), settings)
        self.outputs = [_spec(argument, ranked) for argument in self._session.get_outputs()[: len(source.outputs)]]
        self._narrow_outputs = {spec.name: spec.dtype for spec in self.outputs if is_narrow(spec.dtype)}
        # Only onnxruntime knows the type of an output that declares none, such as an inner tensor.
        if self._narrow_outputs.keys() - declared:
            del self._session
            self._session = _open(_with_float32_outputs(source, list(self._narrow_outputs)), settings)
        inputs, overridable = self._session.get_inputs(), self._session.get_overridable_initializers()
        self.inputs = [_spec(argument, ranked) for argument in inputs]
        self.overridable = [_spec(argument, ranked) for argument in overridable]
        converters = {each.name: exchange.converter(each, source.escapes_bytes) for each in (*inputs, *overridable)}
        self._converters = {name: convert for name, convert in converters.items() if convert}
        strings = {each.name for each in self._session.get_outputs() if "tensor(string)" in each.type}
        self._escaped_outputs = strings if source.escapes_bytes else set()
        self._converts = bool(self._converters or self._narrow_outputs)

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Sequence[Any]:
        try:
            run = self._run_converted if self._converts else self._session.run
            results: Sequence[Any] = run(outputs, feeds, current.options)
        except InputError:
            raise
        except Exception as error:
            ours = isinstance(error, MemoryError) or _ENGINE_FAULT.search(str(error))
            raise (EngineError if ours else InputError)(explain(error)) from error
        return results

    def _run_converted(self, outputs: Sequence[str], feeds: Mapping[str, Any], options: Any) -> Sequence[Any]:
        converted = dict(feeds)
        for name, convert in self._converters.items():
            if feeds.get(name) is not None:
                converted[name] = convert(feeds[name])
        narrow = self._narrow_outputs
        names = [exchange.as_float32(name) if name in narrow else name for name in outputs]
        results = self._session.run(names, converted, options)
        if escaped := self._escaped_outputs:
            results = [
                exchange.unescaped(r) if name in escaped else r for name, r in zip(outputs, results, strict=True)
            ]
        return [r.astype(narrow[name]) if name in narrow else r for name, r in zip(outputs, results, strict=True)]


def explain(error: Exception) -> str:
    """One of onnxruntime's messages, without its status codes and C++ locations."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", one_line(error))
    message = _CPP_LOCATION.sub("", message)
    *_, (op, name, cause) = [("", "", message), *_FAILED_NODE.findall(message)]
    if not op:
        return message
    ours = re.fullmatch(r"(.*? \(node '.*'\))(?:: (.*))? #\d+", name)
    return f"{ours[1]}: {ours[2] or cause}" if ours else f"{op} (node '{name}'): {cause}"


_CPP_LOCATION = re.compile(
    r"\S+\.(?:cc|cpp|h):\d+ "
    r"(?:[^()]*?onnxruntime::.*?\)(?: const)?(?:::<lambda\(.*?\)>)*(?: \[with .*?\])?|\w+(?:\(\))?) "
)
# Nested bodies repeat the phrase, so the cause is matched ahead without being consumed.
_FAILED_NODE = re.compile(r"while running (\w+) node\. Name:'(.*?)' Status Message: (?=(.*))")


def _with_float32_outputs(source: Source, names: Sequence[str]) -> Source:
    if not names:
        return source
    model = source.model.read_bytes() if isinstance(source.model, Path) else source.model
    return replace(source, model=model + exchange.float32_outputs(names))


def _open(source: Source, settings: Settings) -> Any:
    share_one_arena()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = settings.threads, 1
    options.log_severity_level = _LOG_ONLY_FATAL
    config = {"session.use_env_allocators": "1", "session.intra_op.allow_spinning": "0"}
    if source.lowered:
        config |= LOWERED_CONFIG
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    if not settings.optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profiler := settings.profiler:
        options.enable_profiling = True
        options.profile_file_prefix = str(profiler.folder / str(len(profiler.sessions)))
    # The options only point at these buffers, so they must live until the session has copied them.
    weights = [ort.OrtValue.ortvalue_from_numpy(array) for array in source.weights.values()]
    external = {} if isinstance(source.model, Path) and settings.maps_weights else source.external_files
    files = {name: np.memmap(path, mode="r") for name, path in external.items()}
    try:
        if weights:
            options.add_external_initializers(list(source.weights), weights)
        if files:
            sizes = [len(content) for content in files.values()]
            options.add_external_initializers_from_files_in_memory(list(files), list(files.values()), sizes)
        disabled = [*source.disabled_optimizers, *(SLOWER_ON_CPU if settings.only_cpu else ())]
        session = ort.InferenceSession(
            source.model, options, list(settings.providers), enable_fallback=False, disabled_optimizers=disabled
        )
    except Exception as error:
        raise (MissingKernelError if str(error).startswith(_NOT_IMPLEMENTED) else ModelError)(explain(error)) from error
    if failed := [name for name in settings.providers if name not in session.get_providers()]:
        raise ModelError(f"the execution provider {failed[0]} is installed, but did not start")
    if profiler:
        profiler.sessions.append(session)
    return session


def _spec(argument: Any, ranked: set[str]) -> TensorSpec:
    optional = argument.type.startswith("optional(")
    if (dtype := exchange.dtype_of(argument)) is None:
        return TensorSpec(argument.name, None, None, optional)
    # onnxruntime gives an empty shape both for a scalar and for an unknown rank.
    dims = tuple(None if str(dim).startswith(("unk__", "-")) else dim for dim in argument.shape)
    return TensorSpec(argument.name, dtype, dims if dims or argument.name in ranked else None, optional)
