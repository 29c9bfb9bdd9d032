"""onnxruntime sessions: how they are set up, what crosses into them, and what their errors mean."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from opweave.errors import InputError, ModelError, one_line
from opweave.graph.types import Array, TensorSpec
from opweave.runtime import exchange
from opweave.runtime.cancel import current, idle_loop_bodies, make_loops_cancellable
from opweave.runtime.outline import Outline, OutlineModel
from opweave.runtime.pool import session_options
from opweave.runtime.profile import Profiler
from opweave.runtime.saturation import signed_weights_saturate

Run: TypeAlias = Callable[[Sequence[str], Mapping[str, Any]], Sequence[Any]]
"""Computes the named outputs from the named inputs."""

CPU = "CPUExecutionProvider"
DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc"})
# onnxruntime registers these kernels, and they fail when they run.
FALSE_KERNELS = {("GRU", "float64"), ("LSTM", "float64")}
_LOG_ONLY_FATAL = 4
_LOWERED_CONFIG = {
    # By default a float product with quantised weights would quantise the floats as well.
    "session.qdq_matmulnbits_accuracy_level": "1",
    # It would merge two roundings into one at a scale of its own.
    "session.disable_double_qdq_remover": "1",
}
_DISABLED_WHEN_LOWERED = (
    # It would quantise the float weights of a layer that lies between quantised tensors.
    "WeightBiasQuantization",
    # `passes.integers` does its work, and it aborts the process on a tensor that a body reads.
    "QDQPropagationTransformer",
)


class MissingKernelError(ModelError):
    """onnxruntime knows an op, and has no kernel for its types."""


@dataclass(frozen=True)
class Settings:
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


@dataclass
class Source:
    """What a session is made from."""

    model: Outline
    file: Path | None = None
    """The file that holds exactly this model, if there is one. `model` then only needs its outline."""
    external_files: Mapping[str, Path] = field(default_factory=dict)
    constants: Mapping[str, Array] = field(default_factory=dict)
    lowered: bool = False
    disabled_optimizers: Sequence[str] = ()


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
    def __init__(self, source: Source, settings: Settings) -> None:
        graph = source.model.graph
        ranked = {info.name for info in (*graph.input, *graph.output) if info.type.tensor_type.HasField("shape")}
        count = len(graph.output)
        if idle_loop_bodies(source.model):
            source = _editable(source)
            make_loops_cancellable(source.model)
        declared = [info.name for info in graph.output if info.type.tensor_type.elem_type in exchange.NARROW_CODES]
        source = _with_float32_outputs(source, declared)
        self._session = _open(source, settings)
        outputs = self._session.get_outputs()[:count]
        self.outputs = [_spec(argument, ranked) for argument in outputs]
        self._narrow_outputs = {
            out.name: exchange.dtype_of(out) for out in outputs if out.type in exchange.NARROW_TYPES
        }
        # Only onnxruntime knows the type of an output that declares none, such as an inner tensor.
        if inferred := [name for name in self._narrow_outputs if name not in declared]:
            del self._session, outputs
            self._session = _open(_with_float32_outputs(source, inferred), settings)
        inputs, overridable = self._session.get_inputs(), self._session.get_overridable_initializers()
        self.inputs = [_spec(argument, ranked) for argument in inputs]
        self.overridable = [_spec(argument, ranked) for argument in overridable]
        self._converters = {each.name: found for each in (*inputs, *overridable) if (found := exchange.converter(each))}
        self._converts = bool(self._converters or self._narrow_outputs)
        # The Python wrapper only repeats checks that are made before and after it, which a tiny run would notice.
        self._run_plain = getattr(self._session, "_sess", self._session).run

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Sequence[Any]:
        try:
            run = self._run_converted if self._converts else self._run_plain
            results: Sequence[Any] = run(outputs, feeds, current.options)
        except InputError:
            raise
        except Exception as error:
            raise InputError(explain(error)) from error
        return results

    def _run_converted(self, outputs: Sequence[str], feeds: Mapping[str, Any], options: Any) -> Sequence[Any]:
        converted = dict(feeds)
        for name, convert in self._converters.items():
            if feeds.get(name) is not None:
                converted[name] = convert(feeds[name])
        narrow = self._narrow_outputs
        names = [exchange.as_float32(name) if name in narrow else name for name in outputs]
        results = self._session.run(names, converted, options)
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


def _editable(source: Source) -> Source:
    return (
        replace(source, model=OutlineModel.FromString(source.file.read_bytes()), file=None) if source.file else source
    )


def _with_float32_outputs(source: Source, names: Sequence[str]) -> Source:
    for name in names:
        source = _editable(source)
        exchange.add_float32_output(source.model.graph, name)
    return source


def _open(source: Source, settings: Settings) -> Any:
    _share_one_arena()
    options = session_options(settings.threads)
    options.log_severity_level = _LOG_ONLY_FATAL
    config = {"session.use_env_allocators": "1", "session.intra_op.allow_spinning": "0"}
    if source.lowered:
        # The passes make dequantised weights uint8 where int8 would saturate. This does it for ONNX's integer ops.
        config |= _LOWERED_CONFIG | {"session.x64quantprecision": str(int(signed_weights_saturate()))}
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    if not settings.optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profiler := settings.profiler:
        options.enable_profiling = True
        options.profile_file_prefix = str(profiler.folder / str(len(profiler.sessions)))
    # The options only point at these buffers, so they must live until the session has copied them.
    constants = [
        ort.OrtValue.ortvalue_from_numpy(np.require(a, requirements=["C", "A"])) for a in source.constants.values()
    ]
    files = {} if source.file else {name: np.memmap(path, mode="r") for name, path in source.external_files.items()}
    try:
        if constants:
            options.add_external_initializers(list(source.constants), constants)
        if files:
            sizes = [len(content) for content in files.values()]
            options.add_external_initializers_from_files_in_memory(list(files), list(files.values()), sizes)
        model = source.file or source.model.SerializeToString()
        disabled = _DISABLED_WHEN_LOWERED if source.lowered else source.disabled_optimizers
        session = ort.InferenceSession(
            model, options, list(settings.providers), enable_fallback=False, disabled_optimizers=disabled
        )
    except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise MissingKernelError(explain(error)) from error
    except Exception as error:
        raise ModelError(explain(error)) from error
    if failed := [name for name in settings.providers if name not in session.get_providers()]:
        raise ModelError(f"the execution provider {failed[0]} is installed, but did not start")
    if profiler:
        profiler.sessions.append(session)
    return session


@cache
def _share_one_arena() -> None:
    """Without this, each session keeps its own high-water mark of memory."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)


def _spec(argument: Any, ranked: set[str]) -> TensorSpec:
    optional = argument.type.startswith("optional(")
    if (dtype := exchange.dtype_of(argument)) is None:
        return TensorSpec(argument.name, None, None, optional)
    # onnxruntime gives an empty shape both for a scalar and for an unknown rank.
    dims = tuple(None if str(dim).startswith(("unk__", "-")) else dim for dim in argument.shape)
    return TensorSpec(argument.name, dtype, dims if dims or argument.name in ranked else None, optional)
