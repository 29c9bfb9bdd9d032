"""The plan, its executor, and onnxruntime sessions.

The names below are what the server may use. The engine itself imports the modules.
"""

from opweave.runtime.arena import release_unused_memory, share_one_arena
from opweave.runtime.cancel import Cancellation
from opweave.runtime.cpus import available_cpus, available_memory
from opweave.runtime.profile import Place, Profiler
from opweave.runtime.session import Settings, resolve_providers

__all__ = [
    "Cancellation",
    "Place",
    "Profiler",
    "Settings",
    "available_cpus",
    "available_memory",
    "release_unused_memory",
    "resolve_providers",
    "share_one_arena",
]
