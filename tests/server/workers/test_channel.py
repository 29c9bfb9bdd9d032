"""Messages between the front and a child."""

import socket
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave_server.workers.channel import Channel, new_shared_memory
from opweave_server.workers.tensors import pack, unpack

MEGABYTE = 1 << 20


@pytest.fixture
def ends():
    (ours, theirs), shared = socket.socketpair(), new_shared_memory()
    front = Channel(ours, shared, is_front=True)
    child = Channel.of_child(theirs.detach(), shared, borrows=True)
    yield front, child
    front.close()
    child.close()


def cross(sender, receiver, *message):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sender.send, message)
        return receiver.receive()


def test_every_kind_of_tensor_arrives_as_it_left(ends):
    numbers = np.arange(3 * MEGABYTE, dtype=np.float32)
    tensors = {
        "odd size": np.arange(20_001).astype(np.uint8),
        "shared": numbers[:MEGABYTE].reshape(-1, 4),
        "too large to share": numbers,
        "transposed": numbers[:40_000].reshape(200, 200).T,
        "read-only": np.frombuffer(numbers[:10_000].tobytes(), np.float32),
        "scalar": np.array(7),
        "empty": np.zeros((5, 0), np.float16),
        "bool": np.array([True, False]),
        "big-endian": np.array([1, 2], ">i4"),
        "bfloat16": np.arange(20_000).astype(ml_dtypes.bfloat16),
        "many strings": np.array([b"%d" % n for n in range(50_002)], object).reshape(-1, 2).T,
        "bytes": np.array([b"\0a", "é"], object),
    }
    front, child = ends
    for sender, receiver in (front, child), (child, front):
        arrived = unpack(cross(sender, receiver, pack(tensors))[0])
        assert list(arrived) == list(tensors)
        for name, array in tensors.items():
            assert_array_equal(arrived[name], array, strict=True)
            assert arrived[name].flags.aligned


def test_a_borrowed_array_is_never_overwritten_and_its_room_is_used_again(ends):
    front, child = ends
    kept, addresses = {}, set()
    for number in range(60):
        (array,) = cross(front, child, np.full(MEGABYTE + number, number, np.uint8))
        addresses.add(array.ctypes.data // MEGABYTE)
        if number % 20 == 0:
            kept[number] = array[5:]
        del array
        cross(child, front, "reply")
    assert {number: set(array) for number, array in kept.items()} == {0: {0}, 20: {20}, 40: {40}}
    assert len(addresses) <= 5


def test_the_end_of_the_other_side_is_noticed(ends):
    front, child = ends
    child.socket.shutdown(socket.SHUT_RDWR)
    with pytest.raises(EOFError):
        front.receive()
