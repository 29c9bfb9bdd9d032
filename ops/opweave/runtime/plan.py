"""A plan as plain data, from which its sessions and kernel calls are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweave.graph.ir import Node
from opweave.runtime.session import Source


@dataclass(frozen=True)
class SessionStep:
    """Nodes that run together in one onnxruntime session."""

    source: Source
    reads: Sequence[str]
    writes: Sequence[str]


@dataclass(frozen=True)
class KernelStep:
    """One node that runs in our own code."""

    node: Node
    """Its values only have names and types, and its bodies only have inputs and outputs."""
    bodies: Mapping[str, "Plan"]
    reads: Sequence[str]
    writes: Sequence[str]


@dataclass(frozen=True)
class Plan:
    """Steps in running order. They pass tensors to each other by name."""

    steps: Sequence[SessionStep | KernelStep]
    constants: Mapping[str, Any]
    """The constants that kernels read or that are outputs, and the defaults of inputs."""
    outputs: Sequence[str]

    @property
    def sessions(self) -> int:
        return sum(
            1 if isinstance(step, SessionStep) else sum(body.sessions for body in step.bodies.values())
            for step in self.steps
        )
