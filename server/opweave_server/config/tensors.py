"""The tensors that clients see: a model's own, narrowed by its config, or those that only the config declares."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opweave import ModelError, TensorSpec
from opweave.errors import quoted
from opweave.graph import format_dtype, refined_shape, shapes_agree
from opweave_server.config.published import config_type
from opweave_server.config.source import read_text
from opweave_server.config.spec import ModelSpec, TensorEntry
from opweave_server.protocol.datatypes import datatype_of, dtype_of
from opweave_server.protocol.signature import TensorInfo
from opweave_server.scheduling.middleware.reshape import Reshape

Sizes = tuple[int | None, ...]


def narrowed(config: ModelSpec, side: str, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The model's inputs or outputs, with the sizes that the config fixes. The two must agree."""
    by_name = {name: spec for spec in specs for name in (*spec.aliases, spec.name)}
    result = {spec.name: spec for spec in specs}
    for entry in config.entries(side):
        spec = by_name.get(entry.name)
        if spec is None:
            problem = f"the model has no {side} '{entry.name}'; it has {quoted(list(result))}"
            raise config.error(f"{side}.name", problem, entry.name)
        if entry.datatype and entry.datatype != datatype_of(spec.dtype):
            given = config_type(entry.datatype)
            problem = f"'{entry.name}' is {given} here, and {format_dtype(spec.dtype)} in the model"
            raise config.error(f"{side}.data_type", problem, entry.name)
        if entry.optional and not spec.optional:
            raise config.error("input.optional", f"the model cannot run without '{entry.name}'", entry.name)
        field, dims = ("dims", entry.dims or None) if entry.reshape is None else ("reshape", entry.reshape)
        if dims is None or entry.name in config.ragged_tensors:
            continue
        shape = _sizes(dims, bool(has_batch_axis(config, [spec])))
        if spec.shape is not None and not shapes_agree(shape, spec.shape):
            ours, own = (TensorInfo("", "", each).dims for each in (shape, spec.shape))
            raise config.error(f"{side}.{field}", f"'{entry.name}' is {ours} here, and {own} in the model", entry.name)
        result[spec.name] = replace(spec, dims=refined_shape(shape, spec.dims))
    return list(result.values())


def has_batch_axis(config: ModelSpec, specs: Sequence[TensorSpec]) -> bool | None:
    """Whether the config's dims leave out a batch axis. None if it does not say."""
    if config.max_batch_size is not None:
        return config.max_batch_size > 0
    shapes = {spec.name: spec.shape for spec in specs}
    for entry in (*config.inputs, *config.outputs):
        if entry.dims and (shape := shapes.get(entry.name)) is not None:
            return len(shape) == len(entry.dims if entry.reshape is None else entry.reshape) + 1
    return None


def completed_like_triton(
    config: ModelSpec, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], batch_axis: bool
) -> ModelSpec:
    """Where Triton completes a side of an ONNX model's config, its clients see a tensor of shape [N] as [N, 1]."""
    if not all((spec.shape or ())[:1] == (None,) for spec in (*inputs, *outputs)):
        return config
    dims, reshape = ((1,), ()) if batch_axis else ((-1, 1), (-1,))

    def columns(specs: Sequence[TensorSpec]) -> tuple[TensorEntry, ...]:
        return tuple(TensorEntry(spec.name, None, dims, reshape) for spec in specs if spec.shape == (None,))

    return replace(config, inputs=config.inputs or columns(inputs), outputs=config.outputs or columns(outputs))


def declared_specs(config: ModelSpec, side: str) -> list[TensorSpec]:
    """The tensors of a model that has no file to take them from."""
    specs = []
    for entry in config.entries(side):
        if not (entry.name and entry.datatype):
            raise config.error(f"{side}.data_type", f"each {side} needs a name and a data_type", entry.name)
        dtype, shape = dtype_of(entry.datatype), _sizes(entry.dims, bool(config.max_batch_size))
        specs.append(TensorSpec(entry.name, dtype, shape, entry.optional))
    return specs


def tensor_info(config: ModelSpec, side: str, spec: TensorSpec, batch_axis: bool) -> TensorInfo:
    datatype = datatype_of(spec.dtype)
    if datatype is None:
        advice = "; list the others under `output` in config.pbtxt" if side == "output" else ""
        raise ModelError(f"{side} '{spec.name}' is {format_dtype(spec.dtype)}, which the protocol cannot carry{advice}")
    tensor = TensorInfo(spec.name, datatype, spec.shape, spec.optional, spec.quantization, spec.labels, spec.aliases)
    entry = _entry_of(config.entries(side), tensor)
    if entry and (entry.reshape is not None or entry.name in config.ragged_tensors):
        tensor = replace(tensor, shape=_sizes(entry.dims, batch_axis))
    if entry and entry.label_file:
        labels = read_text(config.file("output.label_filename", entry.label_file, entry.name))
        tensor = replace(tensor, labels=[line.strip() for line in labels.split("\n")])
    return tensor


def reshapes(config: ModelSpec, side: str, tensors: Sequence[TensorInfo], batch_axis: bool) -> dict[str, Reshape]:
    """The config's reshapes by tensor: from the client's shape to the model's for inputs, and back for outputs."""
    by_name: dict[str, Reshape] = {}
    for tensor in tensors:
        if (entry := _entry_of(config.entries(side), tensor)) and entry.reshape is not None:
            shapes = [[-1] * batch_axis + list(dims) for dims in (entry.dims, entry.reshape)]
            if len({(shape.count(-1), math.prod(shape)) for shape in shapes}) > 1:
                problem = f"dims {list(entry.dims)} and shape {list(entry.reshape)} do not hold the same elements"
                raise config.error(f"{side}.reshape", problem, entry.name)
            by_name[tensor.name] = (shapes[0], shapes[1]) if side == "input" else (shapes[1], shapes[0])
    return by_name


def _entry_of(entries: Sequence[TensorEntry], tensor: TensorInfo) -> TensorEntry | None:
    return next((entry for entry in entries if entry.name in (tensor.name, *tensor.aliases)), None)


def _sizes(dims: Sequence[int], batch_axis: bool) -> Sizes:
    return (None,) * batch_axis + tuple(None if size < 0 else size for size in dims)
