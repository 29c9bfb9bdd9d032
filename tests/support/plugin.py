"""A user's ops, as `--plugin` loads them."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

import opweave
from opweave import Array, Value, like, multi_op, op, tensor

test = opweave.Dialect("test")


@test.lowering
def scaled(x: Value, *, factor: float = 2.0) -> Value:
    return op.Relu(x) * factor


@test.lowering
def best(x: Value, *, k: int) -> list[Value]:
    return multi_op(2).TopK(x, [k])


@test.kernel(returns=like("x", same_shape=True), rows="elementwise")
def negated(x: Array) -> Array:
    return -x


@test.kernel(returns=like("x"))
def reversed_view(x: Array) -> Array:
    return x[::-1]


@test.kernel(returns=[like("x"), tensor(np.int64, rank=1)], mixes_rows=True)
def distinct(x: Array) -> tuple[Array, Array]:
    return np.unique(x, return_counts=True)


@test.kernel(returns=[], pure=False)
def require_positive(x: Array) -> tuple[()]:
    if (x <= 0).any():
        raise ValueError("a value is not positive")
    return ()


@test.kernel(returns=like("x"))
def scribble(x: Array) -> Array:
    x[...] = 0
    return x


@test.kernel(returns=like("x"))
def wrong_type(x: Array) -> Array:
    return x.astype(np.float64)


@test.kernel(returns=like("x"))
def out_of_memory(x: Array) -> Array:
    raise MemoryError


@test.kernel(returns=like("x", same_shape=True), rows="elementwise")
def gate(x: Array, *, folder: str) -> Array:
    """Lets a test hold a batch in its worker: while FOLDER/closed exists, it leaves FOLDER/entered and waits.

    It rejects the value 666, and logs the first value of each row that it is given.
    """
    if Path(folder, "closed").exists():
        Path(folder, "entered").touch()
    while Path(folder, "closed").exists():
        time.sleep(0.005)
    with Path(folder, "batches").open("a") as log:
        print(x.reshape(len(x), -1)[:, 0].tolist(), file=log)
    if (x == 666).any():
        raise ValueError("666 is not allowed")
    return x


@test.kernel(returns=like("x", same_shape=True), rows="elementwise")
def process_id(x: Array) -> Array:
    return np.full_like(x, os.getpid())


@test.kernel(returns=like("x", same_shape=True), rows="elementwise")
def fragile(x: Array) -> Array:
    """The value -11 is a segmentation fault, and -99 a hang that nothing but a signal ends."""
    if (x == -11).any():
        ctypes.string_at(0)
    if (x == -99).any():
        time.sleep(600)
    return x


@test.lowering
def fatal(x: Value) -> Value:
    """Crashes whichever process loads it."""
    os.abort()
