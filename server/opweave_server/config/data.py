"""The tensors that a config describes, as arrays: warm-up inputs, and what the server feeds to a sequence."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opweave import Array, TensorSpec
from opweave.graph import MOST_UNSTORED_ELEMENTS
from opweave.model import Variable
from opweave_server.config.spec import ModelSpec, SequenceSpec, TensorData, Warmup
from opweave_server.protocol.binary import read_binary
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.protocol.errors import RequestError
from opweave_server.protocol.signature import MOST_AXES, Incoming, TensorInfo
from opweave_server.scheduling.middleware.sequences import SequencePolicy


def sequence_policy(spec: ModelSpec, sequences: SequenceSpec, inputs: Mapping[str, TensorSpec]) -> SequencePolicy:
    """`inputs` are the model's own, or empty for a model that does not declare them."""
    ranks = {name: len(tensor.shape) for name, tensor in inputs.items() if tensor.shape is not None}
    controls = [replace(control, rank=ranks.get(control.name, control.rank)) for control in sequences.controls]
    states = [
        Variable(data.name, output, _array(spec, "sequence_batching.state", data))
        for output, data in sequences.states.items()
    ]
    fed = [(control.name, control.dtype, (1,) * control.rank) for control in controls]
    for name, dtype, shape in fed + [(state.input, state.initial.dtype, state.initial.shape) for state in states]:
        own = inputs.get(name)
        if inputs and not (own and own.dtype == dtype and own.fits(shape)):
            theirs = f"{own.dtype}{TensorInfo('', '', own.shape).dims}" if own else "absent"
            problem = f"'{name}' is {dtype}{list(shape)} here, and {theirs} in the model"
            raise spec.error("sequence_batching.name", problem, name)
    return SequencePolicy(sequences.idle_seconds, controls, states, iterative=sequences.iterative)


def warmup_inputs(spec: ModelSpec, warmup: Warmup) -> dict[str, Array]:
    return {data.name: _warmup_input(spec, warmup, data) for data in warmup.inputs}


def _warmup_input(spec: ModelSpec, warmup: Warmup, data: TensorData) -> Array:
    row = _array(spec, "model_warmup.inputs", data, may_be_longer=True)
    if spec.max_batch_size and warmup.rows * row.size > MOST_UNSTORED_ELEMENTS:
        problem = f"{warmup.rows} rows of '{data.name}' pass the limit of {MOST_UNSTORED_ELEMENTS} elements"
        raise spec.error("model_warmup.batch_size", problem, warmup.name)
    if data.random and row.dtype.kind != "O":
        rng = np.random.default_rng(0)
        # Integers are often indices, so they stay small.
        row = np.asarray(rng.integers(0, 2, row.shape) if row.dtype.kind in "biu" else rng.random(row.shape), row.dtype)
    return np.repeat(row[None], warmup.rows, 0) if spec.max_batch_size else row


def _array(spec: ModelSpec, field: str, data: TensorData, may_be_longer: bool = False) -> Array:
    """Zeros, or the contents of a file in the binary layout. Triton reads only the start of a warm-up's file."""
    name, datatype, dims = data.name, data.datatype, data.dims
    if not datatype or min(dims, default=0) < 0:
        raise spec.error(field, f"'{name}' needs a data_type, and dims with no free size", name)
    if len(dims) > MOST_AXES or math.prod(max(size, 1) for size in dims) > MOST_UNSTORED_ELEMENTS:
        limits = f"{MOST_AXES} axes or {MOST_UNSTORED_ELEMENTS} elements"
        raise spec.error(field, f"'{name}' has the shape {list(dims)}, which passes the limit of {limits}", name)
    dtype, count = dtype_of(datatype), math.prod(dims)
    if data.file is None:
        return np.full(dims, b"" if datatype == "BYTES" else 0, dtype)
    with spec.file(field, data.file, name).open("rb") as file:
        content = file.read(count * dtype.itemsize if may_be_longer and datatype != "BYTES" else -1)
    try:
        return read_binary(Incoming(TensorInfo(name, datatype, None), datatype, dtype, dims, count), content)
    except RequestError as error:
        raise spec.error(field, f"in {data.file}, {error}", name) from None
