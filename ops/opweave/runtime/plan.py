"""A plan as plain data, from which its sessions and kernel calls are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweave.graph.ir import Node
from opweave.graph.types import Array


@dataclass(frozen=True)
class SessionStep:
    model: bytes
    constants: Mapping[str, Array]
    """The large ones, which the model only refers to."""
    reads: Sequence[str]
    writes: Sequence[str]


@dataclass(frozen=True)
class KernelStep:
    node: Node
    """Its values only have names and types, and its bodies only have inputs and outputs."""
    bodies: Mapping[str, "Plan"]
    reads: Sequence[str]
    writes: Sequence[str]


@dataclass(frozen=True)
class Plan:
    steps: Sequence[SessionStep | KernelStep]
    constants: Mapping[str, Any]
    outputs: Sequence[str]

    @property
    def sessions(self) -> int:
        return sum(
            1 if isinstance(step, SessionStep) else sum(body.sessions for body in step.bodies.values())
            for step in self.steps
        )
