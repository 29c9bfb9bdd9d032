"""The bound on a parsed message's memory, against what the process really takes."""

import subprocess
import sys

import pytest
from tritonclient.grpc import service_pb2

from opweave_server.protocol.wire_format import delimited_start, most_parsed_bytes

Request = service_pb2.ModelInferRequest
COUNT = 1 << 20
MEASURE = """
import sys, psutil
from opweave_server.protocol.messages import message_class
data, kind = sys.stdin.buffer.read(), message_class("ModelInferRequest")
before = psutil.Process().memory_info().rss
message = kind.FromString(data)
print(psutil.Process().memory_info().rss - before)
"""


def with_contents(**contents):
    return Request(inputs=[{"contents": contents}]).SerializeToString()


MESSAGES = {
    "empty inputs": lambda: b"\x2a\0" * COUNT,
    "inputs with empty contents": lambda: b"\x2a\x02\x2a\0" * COUNT,
    "inputs with a shape": lambda: b"\x2a\x02\x18\x01" * COUNT,
    "inputs with a parameter": lambda: b"\x2a\x02\x22\0" * COUNT,
    "small integers": lambda: with_contents(int64_contents=[1] * COUNT),
    "empty strings": lambda: with_contents(bytes_contents=[b""] * COUNT),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_the_bound_holds(name):
    data = MESSAGES[name]()
    taken = int(subprocess.run([sys.executable, "-c", MEASURE], input=data, capture_output=True, check=True).stdout)
    assert len(data) < taken <= most_parsed_bytes(Request.DESCRIPTOR, data)


def test_raw_bytes_and_floats_count_as_they_are():
    for data in (
        with_contents(fp32_contents=[1] * COUNT),
        Request(raw_input_contents=[bytes(COUNT)]).SerializeToString(),
    ):
        assert len(data) <= most_parsed_bytes(Request.DESCRIPTOR, data) < 1.01 * len(data)


@pytest.mark.parametrize("size", [0, 127, 128, 16383, 16384, COUNT << 1])
def test_the_start_of_a_field(size):
    assert delimited_start(7, size) + bytes(size) == Request(raw_input_contents=[bytes(size)]).SerializeToString()
