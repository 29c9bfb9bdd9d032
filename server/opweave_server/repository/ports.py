"""The tensors that clients see: the model's own, narrowed by its config. And the config that is published."""

from collections.abc import Sequence
from dataclasses import replace

from opweave import ModelError, TensorSpec
from opweave.graph.types import format_dtype, refined_shape, shapes_agree
from opweave.model import quoted
from opweave_server.protocol.datatypes import config_type, datatype_in_config, datatype_of
from opweave_server.protocol.messages import Message
from opweave_server.protocol.signature import Port
from opweave_server.repository.config import Config, read_text


def narrowed(config: Config, side: str, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The model's inputs or outputs, with the sizes that the config fixes. The two must agree."""
    by_name = {name: spec for spec in specs for name in (*spec.aliases, spec.name)}
    result = {spec.name: spec for spec in specs}
    for entry in getattr(config.message, side):
        spec = by_name.get(entry.name)
        if spec is None:
            problem = f"the model has no {side} '{entry.name}'; it has {quoted(list(result))}"
            raise config.error(f"{side}.name", problem, entry.name)
        if entry.data_type and _datatype(entry) != datatype_of(spec.dtype):
            problem = (
                f"'{entry.name}' is {config_type(_datatype(entry))} here, and {format_dtype(spec.dtype)} in the model"
            )
            raise config.error(f"{side}.data_type", problem, entry.name)
        shape = _configured_shape(config, entry, spec)
        if shape is not None and spec.shape is not None and not shapes_agree(shape, spec.shape):
            given, own = (Port("", "", each).dims for each in (shape, spec.shape))
            raise config.error(f"{side}.dims", f"'{entry.name}' is {given} here, and {own} in the model", entry.name)
        result[spec.name] = replace(spec, dims=refined_shape(shape, spec.dims))
    return list(result.values())


def has_batch_axis(config: Config, specs: Sequence[TensorSpec]) -> bool | None:
    """Whether the config's dims leave out a batch axis. None if it does not say."""
    if config.max_batch_size is not None:
        return config.max_batch_size > 0
    shapes = {spec.name: spec.shape for spec in specs}
    for entry in (*config.message.input, *config.message.output):
        if entry.dims and (shape := shapes.get(entry.name)) is not None:
            return len(shape) == len(entry.dims) + 1
    return None


def _configured_shape(config: Config, entry: Message, spec: TensorSpec) -> tuple[int | None, ...] | None:
    if not entry.dims:
        return None
    batch_axis = [-1] if has_batch_axis(config, [spec]) else []
    return tuple(None if size < 0 else size for size in (*batch_axis, *entry.dims))


def _datatype(entry: Message) -> str:
    return datatype_in_config(
        entry.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number[entry.data_type].name
    )


def port_of(config: Config, side: str, spec: TensorSpec) -> Port:
    datatype = datatype_of(spec.dtype)
    if datatype is None:
        advice = "; list the others under `output` in config.pbtxt" if side == "output" else ""
        raise ModelError(f"{side} '{spec.name}' is {format_dtype(spec.dtype)}, which the protocol cannot carry{advice}")
    labels: Sequence[str] = spec.labels
    for entry in config.message.output if side == "output" else ():
        if entry.name in (spec.name, *spec.aliases) and entry.label_filename:
            labels = read_text(config.file("output.label_filename", entry.label_filename, entry.name)).split("\n")
    return Port(spec.name, datatype, spec.shape, spec.optional, spec.quantization, labels, spec.aliases)


def publish_ports(message: Message, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    """Complete a config's `input` and `output`. Its `max_batch_size` must be final."""
    for entries, ports in (message.input, inputs), (message.output, outputs):
        for port in ports:
            entry = next((e for e in entries if e.name in (port.name, *port.aliases)), None) or entries.add()
            entry.name, entry.data_type = port.name, config_type(port.datatype)
            entry.dims[:] = port.dims[1:] if message.max_batch_size else port.dims
            if port.optional:
                entry.optional = True
