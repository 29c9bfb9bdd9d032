"""The parts of `triton_python_backend_utils` that need no server."""

import json

import numpy as np
import pytest
import tritonclient.utils
from tritonclient.grpc.model_config_pb2 import DataType

from opweave_server.workers.python_host.api import triton_python_backend_utils as pb_utils


@pytest.mark.parametrize("name", sorted(set(DataType.keys()) - {"TYPE_INVALID", "TYPE_BF16"}))
def test_types_have_tritons_numbers(name):
    dtype = np.dtype(tritonclient.utils.triton_to_np_dtype(name.removeprefix("TYPE_").replace("STRING", "BYTES")))
    assert pb_utils.triton_string_to_numpy(name) == dtype == pb_utils.triton_to_numpy_type(DataType.Value(name))
    assert pb_utils.numpy_to_triton_type(dtype.type) == DataType.Value(name)
    assert pb_utils.Tensor("t", np.zeros(1, dtype)).triton_dtype() == DataType.Value(name)


@pytest.mark.parametrize("array", [np.array([[b"a\0", "é"], [b"", 12]], object).T, np.array([b"ab", b"c"])])
def test_byte_tensors_have_the_form_that_the_client_uses(array):
    encoded = tritonclient.utils.serialize_byte_tensor(array).item()
    assert pb_utils.serialize_byte_tensor(array) == encoded
    expected = tritonclient.utils.deserialize_bytes_tensor(encoded).tolist()
    assert pb_utils.deserialize_bytes_tensor(encoded).tolist() == expected
    with pytest.raises(pb_utils.TritonModelException, match="in the middle"):
        pb_utils.deserialize_bytes_tensor(encoded[:-1])


X = {"name": "x", "data_type": "TYPE_FP32", "dims": [2]}


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("add_input", [X | {"dims": [3]}], r"dims \[2\] in the config"),
        ("add_input", [X | {"data_type": "TYPE_INT8"}], "data_type TYPE_FP32 in the config"),
        ("add_input", [X | {"optional": True}], "optional False in the config"),
        ("add_input", [{"name": "z", "dims": [1]}], "lacks 'data_type'"),
        ("add_output", [X | {"optional": True}], "has 'optional'"),
        ("set_max_batch_size", [2], "max_batch_size 4"),
        ("set_dynamic_batching", [], "sequence_batching"),
        ("set_model_transaction_policy", [{"decoupled": True}], "decoupled False"),
        ("set_model_transaction_policy", [{"other": True}], "not 'other'"),
    ],
)
def test_auto_complete_cannot_contradict_the_config(method, arguments, cause):
    config = {"max_batch_size": 4, "input": [X | {"optional": False}], "output": [], "sequence_batching": {}}
    config["model_transaction_policy"] = {"decoupled": False}
    with pytest.raises(ValueError, match=cause):
        getattr(pb_utils.ModelConfig(json.dumps(config)), method)(*arguments)
