"""The tensors that clients see: a model's own, narrowed by its config, or those that only the config declares."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from opweave import ModelError, TensorSpec
from opweave.graph.types import format_dtype, refined_shape, shapes_agree
from opweave.model import quoted
from opweave_server.config.pbtxt import Config, read_text
from opweave_server.protocol.datatypes import config_type, configured_datatype, datatype_of, dtype_of
from opweave_server.protocol.messages import Message
from opweave_server.protocol.signature import TensorInfo
from opweave_server.scheduling.middleware.reshape import Reshape

Sizes = tuple[int | None, ...]


def narrowed(
    config: Config, side: str, specs: Sequence[TensorSpec], flattened: Collection[str] = ()
) -> list[TensorSpec]:
    """The model's inputs or outputs, with the sizes that the config fixes. The two must agree.

    The tensors in `flattened` are those of ragged batches, whose shapes in the model are not the clients'.
    """
    by_name = {name: spec for spec in specs for name in (*spec.aliases, spec.name)}
    result = {spec.name: spec for spec in specs}
    for entry in getattr(config.message, side):
        spec = by_name.get(entry.name)
        if spec is None:
            problem = f"the model has no {side} '{entry.name}'; it has {quoted(list(result))}"
            raise config.error(f"{side}.name", problem, entry.name)
        if entry.data_type and (datatype := configured_datatype(entry)) != datatype_of(spec.dtype):
            problem = f"'{entry.name}' is {config_type(datatype)} here, and {format_dtype(spec.dtype)} in the model"
            raise config.error(f"{side}.data_type", problem, entry.name)
        if side == "input" and entry.optional and not spec.optional:
            raise config.error("input.optional", f"the model cannot run without '{entry.name}'", entry.name)
        field, dims = ("reshape", entry.reshape.shape) if entry.HasField("reshape") else ("dims", entry.dims or None)
        if dims is None or entry.name in flattened:
            continue
        shape = _sizes(dims, bool(has_batch_axis(config, [spec])))
        if spec.shape is not None and not shapes_agree(shape, spec.shape):
            given, own = (TensorInfo("", "", each).dims for each in (shape, spec.shape))
            raise config.error(f"{side}.{field}", f"'{entry.name}' is {given} here, and {own} in the model", entry.name)
        result[spec.name] = replace(spec, dims=refined_shape(shape, spec.dims))
    return list(result.values())


def has_batch_axis(config: Config, specs: Sequence[TensorSpec]) -> bool | None:
    """Whether the config's dims leave out a batch axis. None if it does not say."""
    if config.max_batch_size is not None:
        return config.max_batch_size > 0
    shapes = {spec.name: spec.shape for spec in specs}
    for entry in (*config.message.input, *config.message.output):
        if entry.dims and (shape := shapes.get(entry.name)) is not None:
            return len(shape) == len(entry.reshape.shape if entry.HasField("reshape") else entry.dims) + 1
    return None


def declared_specs(config: Config, side: str) -> list[TensorSpec]:
    """The tensors of a model that has no file to take them from."""
    specs = []
    for entry in getattr(config.message, side):
        if not (entry.name and entry.data_type):
            raise config.error(f"{side}.data_type", f"each {side} needs a name and a data_type", entry.name)
        dtype, shape = dtype_of(configured_datatype(entry)), _sizes(entry.dims, bool(config.max_batch_size))
        specs.append(TensorSpec(entry.name, dtype, shape, side == "input" and entry.optional))
    return specs


def tensor_info(config: Config, side: str, spec: TensorSpec, batch_axis: bool) -> TensorInfo:
    datatype = datatype_of(spec.dtype)
    if datatype is None:
        advice = "; list the others under `output` in config.pbtxt" if side == "output" else ""
        raise ModelError(f"{side} '{spec.name}' is {format_dtype(spec.dtype)}, which the protocol cannot carry{advice}")
    port = TensorInfo(spec.name, datatype, spec.shape, spec.optional, spec.quantization, spec.labels, spec.aliases)
    entry = _entry_of(getattr(config.message, side), port)
    if entry and (entry.HasField("reshape") or entry.name in flattened_tensors(config)):
        port = replace(port, shape=_sizes(entry.dims, batch_axis))
    if entry and side == "output" and entry.label_filename:
        labels = read_text(config.file("output.label_filename", entry.label_filename, entry.name))
        port = replace(port, labels=[line.strip() for line in labels.split("\n")])
    return port


def is_ragged(config: Config) -> bool:
    return bool(flattened_tensors(config) or config.message.batch_input)


def flattened_tensors(config: Config) -> set[str]:
    ragged = {entry.name for entry in config.message.input if entry.allow_ragged_batch}
    return ragged | {name for output in config.message.batch_output for name in output.target_name}


def reshapes(config: Config, side: str, ports: Sequence[TensorInfo], batch_axis: bool) -> dict[str, Reshape]:
    """For inputs, from the client's shape to the model's. For outputs, back."""
    found: dict[str, Reshape] = {}
    for port in ports:
        if (entry := _entry_of(getattr(config.message, side), port)) and entry.HasField("reshape"):
            shapes = [[-1] * batch_axis + list(dims) for dims in (entry.dims, entry.reshape.shape)]
            if len({(shape.count(-1), math.prod(shape)) for shape in shapes}) > 1:
                problem = f"dims {entry.dims} and shape {entry.reshape.shape} do not hold the same elements"
                raise config.error(f"{side}.reshape", problem, entry.name)
            found[port.name] = (shapes[0], shapes[1]) if side == "input" else (shapes[1], shapes[0])
    return found


def publish_tensors(message: Message, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
    """Complete a config's `input` and `output`. Its `max_batch_size` must be final."""
    for entries, ports in (message.input, inputs), (message.output, outputs):
        for port in ports:
            entry = _entry_of(entries, port) or entries.add()
            entry.name, entry.data_type = port.name, config_type(port.datatype)
            entry.dims[:] = port.dims[1:] if message.max_batch_size else port.dims
            if port.optional:
                entry.optional = True


def _entry_of(entries: Message, port: TensorInfo) -> Message:
    return next((entry for entry in entries if entry.name in (port.name, *port.aliases)), None)


def _sizes(dims: Sequence[int], batch_axis: bool) -> Sizes:
    return (None,) * batch_axis + tuple(None if size < 0 else size for size in dims)
