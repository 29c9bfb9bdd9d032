"""What a model imports as `pb_utils`. The names and arguments are Triton's."""
# ruff: noqa: F401, F403

import os

from opweave_server.workers.python_host.api.c_python_backend_utils import *
from opweave_server.workers.python_host.model_config import (
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    using_decoupled_model_transaction_policy,
)
from opweave_server.workers.python_host.requests import (
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    TRITONSERVER_REQUEST_RELEASE_ALL,
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE,
    get_input_tensor_by_name,
)
from opweave_server.workers.python_host.responses import TRITONSERVER_RESPONSE_COMPLETE_FINAL, get_output_tensor_by_name
from opweave_server.workers.python_host.tensors import (
    TRITON_STRING_TO_NUMPY,
    deserialize_bytes_tensor,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
)


def get_model_dir() -> str:
    # An environment variable, so that the processes that a model spawns know it too.
    return os.environ["OPWEAVE_MODEL_DIR"]
