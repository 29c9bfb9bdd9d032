"""The part of Triton's API that Triton writes in C++. Some models import it from here."""

from opweave_server.workers.python_host.control import is_model_ready, load_model, unload_model
from opweave_server.workers.python_host.errors import TritonError, TritonModelException
from opweave_server.workers.python_host.logger import Logger
from opweave_server.workers.python_host.metrics import Metric, MetricFamily, MetricKind
from opweave_server.workers.python_host.requests import InferenceRequest, InferenceTrace
from opweave_server.workers.python_host.responses import InferenceResponse, InferenceResponseSender, ResponseIterator
from opweave_server.workers.python_host.tensors import MemoryType, PreferredMemory, Tensor

TRITONSERVER_MEMORY_GPU = MemoryType.TRITONSERVER_MEMORY_GPU
TRITONSERVER_MEMORY_CPU = MemoryType.TRITONSERVER_MEMORY_CPU

__all__ = [
    "TRITONSERVER_MEMORY_CPU",
    "TRITONSERVER_MEMORY_GPU",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceResponseSender",
    "InferenceTrace",
    "Logger",
    "MemoryType",
    "Metric",
    "MetricFamily",
    "MetricKind",
    "PreferredMemory",
    "ResponseIterator",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "is_model_ready",
    "load_model",
    "unload_model",
]
