"""One pool of onnxruntime threads for all of a process's sessions, whose threads can also be borrowed."""

import threading
from collections.abc import Callable

import numpy as np
import onnxruntime as ort

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.protos import model_proto


class SharedPool:
    """It must be made before the process's first session, and at most once."""

    in_use = False

    def __init__(self, threads: int) -> None:
        """`threads` is how many it starts. They help whichever thread runs a session."""
        ort.set_global_thread_pool_sizes(threads + 1, 1)
        SharedPool.in_use = True
        x, y = (Value(np.dtype(np.float32), (), name=name) for name in "xy")
        model, _ = model_proto(Graph([x], [y], [Node("", "Identity", [x], [y])]), {"": 21})
        self._session = ort.InferenceSession(model.SerializeToString(), session_options(1), ["CPUExecutionProvider"])
        self._feeds = {"x": np.zeros((), np.float32)}

    def call(self, function: Callable[[], None]) -> None:
        """Have one of its threads call `function`, soon if that thread is idle. Until it returns, it helps no run.

        onnxruntime picks the thread at random, and idle ones take over work from busy ones only while they spin.
        """
        caller = threading.get_ident()

        def on_done(*_: object) -> None:
            # With a full queue, onnxruntime would call it on the caller's own thread.
            if threading.get_ident() != caller:
                function()

        # The callback of an asynchronous run is the only way onto these threads.
        self._session.run_async(["y"], self._feeds, on_done, None)


def session_options(threads: int) -> ort.SessionOptions:
    """Once there is a shared pool, onnxruntime refuses any session that asks for threads of its own."""
    options = ort.SessionOptions()
    if SharedPool.in_use:
        options.use_per_session_threads = False
    else:
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    return options
