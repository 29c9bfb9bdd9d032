"""onnxruntime's arena, from which all of a process's sessions take the memory for their runs."""

import threading
from functools import cache

import numpy as np
import onnxruntime as ort

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.protos import model_proto

_POWERS_OF_TWO, _SAME_AS_REQUESTED = 0, 1
_first_call = threading.Lock()
_is_shared = False


def share_one_arena(grows_exactly: bool = False) -> None:
    """Without this, each session keeps its own high-water mark of memory. Only the first call counts.

    By default the arena doubles, and so may reserve twice what it needs, which a process under a limit cannot afford.
    """
    global _is_shared
    with _first_call:
        if _is_shared:
            return
        _is_shared = True
        memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        strategy = _SAME_AS_REQUESTED if grows_exactly else _POWERS_OF_TWO
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": strategy}))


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
