"""onnxruntime's arena, from which all of a process's sessions take the memory for their runs."""

from functools import cache

import numpy as np
import onnxruntime as ort

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.protos import model_proto


@cache
def share_one_arena() -> None:
    """Without this, each session keeps its own high-water mark of memory."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)


def release_unused_memory() -> None:
    """Give the arena's free blocks back to the system. onnxruntime only offers that as an option of a run."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _smallest_session().run(["y"], {"x": np.zeros((), np.float32)}, options)


@cache
def _smallest_session() -> ort.InferenceSession:
    share_one_arena()
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.use_env_allocators", "1")
    x, y = (Value(np.dtype(np.float32), (), name=name) for name in "xy")
    model, _ = model_proto(Graph([x], [y], [Node("", "Neg", [x], [y])]), {"": 21})
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
