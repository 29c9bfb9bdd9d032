"""The fuzzers' targets on a little seeded damage: each input is taken, or refused with one of our errors."""

from random import Random

import pytest

from fuzz.samples import damaged
from fuzz.targets import TARGETS

# The others spend their time on making samples, and share their readers with these.
ROUNDS = {"v2": 3000, "v1": 1000, "grpc": 1000, "npz": 200, "config": 100, "samediff": 100, "acuity": 40}
ROUNDS |= {"trees": 300, "ort": 100, "safetensors": 40}
ROUNDS |= {"grpc-messages": 2000, "grpc-connection": 400}
ROUNDS |= dict.fromkeys(["onnx", "onnxtxt", "tflite", "paddle", "paddle-lite", "pir", "graphdef", "pbtxt"], 60)
ROUNDS |= {"savedmodel": 60, "tf-serving": 1000}


@pytest.mark.parametrize("name", ROUNDS)
def test_damage_is_taken_or_refused_cleanly(name, tmp_path):
    samples, random = list(TARGETS[name](tmp_path)), Random(0)
    assert samples
    for sample in random.choices(samples, k=ROUNDS[name]):
        sample.consume(damaged(sample.content, random))
