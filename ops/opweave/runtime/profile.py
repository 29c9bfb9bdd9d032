"""Where a run's time goes, node by node."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple


class Place(NamedTuple):
    """A node that time was spent in: its op, what runs it, and its label."""

    op: str
    runs: str
    node: str


class Profiler:
    """Gathers the time of kernels as they run, and that of onnxruntime's nodes from its trace files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sessions: list[Any] = []
        self.seconds: Counter[Place] = Counter()

    def record(self, place: Place, seconds: float) -> None:
        self.seconds.update({place: seconds})

    def finish(self) -> Counter[Place]:
        for session in self.sessions:
            for event in json.loads(Path(session.end_profiling()).read_bytes()):
                if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                    node = re.sub(r"( #\d+)?_kernel_time$", "", event["name"])
                    self.record(Place(event["args"]["op_name"], "onnxruntime", node), event["dur"] / 1e6)
        return self.seconds
