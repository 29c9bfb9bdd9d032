"""A Paddle program as all of its file formats describe it: blocks of ops that read and write named variables."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from opweave.dialects.paddle.schema import DTYPES
from opweave.formats.flatbuffer import DamageError, span
from opweave.graph.types import Array, DType

TENSOR, TENSOR_ARRAY = 7, 13
Item = TypeVar("Item")


@dataclass(frozen=True)
class Variable:
    """A variable's declaration. A persistable one is a weight."""

    kind: int = TENSOR
    dtype: DType | None = None
    dims: Sequence[int] | None = None
    """The declared shape, in which a free size is negative."""
    levels: int = 0
    persistable: bool = False


@dataclass
class Op:
    """One op. Its inputs and outputs are lists of variable names, by slot."""

    type: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Block:
    """Ops in running order, with their variables. Loops and branches have blocks of their own."""

    variables: dict[str, Variable] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)


@dataclass
class Program:
    """A whole model. Block 0 is the main one."""

    blocks: list[Block]
    version: int = 0
    """The version of Paddle that saved it: 1008005 is 1.8.5."""
    weights: dict[str, Array] = field(default_factory=dict)
    lite: bool = False
    """Whether Paddle-Lite's `opt` wrote it. That reuses variables, so their declarations say little."""

    def stored(self) -> dict[str, Variable]:
        """The variables that have a tensor on disk, in the order of a combined weights file."""
        variables = {name: variable for block in self.blocks for name, variable in block.variables.items()}
        return {name: v for name, v in sorted(variables.items()) if v.persistable and v.kind == TENSOR}


def as_tensor(data: memoryview, code: int, dims: Sequence[int]) -> Array:
    if code not in DTYPES:
        raise DamageError(f"a weight has the type {code}, which opweave does not read")
    if min(dims, default=0) < 0 or math.prod(dims) * DTYPES[code].itemsize != len(data):
        raise DamageError(f"a {DTYPES[code]} weight of shape {list(dims)} has {len(data)} bytes")
    return np.require(np.frombuffer(data, DTYPES[code]).reshape(dims), requirements="A")


class Cursor:
    """Reads little-endian records one after another."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise DamageError(f"a record needs {size} bytes where {len(self.rest)} are left")
        taken, self.rest = span(self.rest, 0, size), self.rest[size:]
        return taken

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def numbers(self, code: str) -> list[Any]:
        count = self.number("Q")
        data = self.take(count * struct.calcsize("<" + code))
        return list(struct.unpack(f"<{count}{code}", data))

    def text(self) -> str:
        return bytes(self.take(self.number("Q"))).decode(errors="replace")

    def each(self, read: Callable[["Cursor"], Item]) -> list[Item]:
        return [read(self) for _ in range(self.number("Q"))]
