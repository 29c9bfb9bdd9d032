"""Batches of packed and of int8 encoders, and the order in which lengths are grouped."""

import itertools
import json
import re

import numpy as np
import pytest

from opweave.runtime.session import Settings
from opweave_server.backends.engine.batching_check import load_and_check
from opweave_server.config.pbtxt import read_spec
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.policy import QueuePolicy
from opweave_server.scheduling.queue import Queue
from tests.support.encoders import STYLES, save_encoder, sentence
from tests.support.models import assert_same, floats, onnxruntime_answers, save_text
from tests.support.server import opweave

INT8 = 'parameters { key: "precision" value { string_value: "int8" } }'
REQUESTS = [sentence([1] * 3), sentence([1, 1, 1, 0, 0], [1, 0, 0, 0, 0]), sentence([1]), sentence([1] * 150)]


def checked(file, config=""):
    (file.parent / "config.pbtxt").write_text(config)
    return load_and_check(read_spec(file.parent), file, Settings())


def in_batches(found, requests):
    """Each request's answers, from as few batches as the merger allows."""
    merger, groups = found.decision.merger, {}
    for index, request in enumerate(requests):
        groups.setdefault(merger.classify(request)[0], []).append(index)
    for indices in groups.values():
        batch = [requests[index] for index in indices]
        yield from zip(batch, merger.run(found.candidate.run, batch, found.candidate.output_names), strict=True)


@pytest.mark.parametrize("style", STYLES)
def test_a_clients_own_padding_gets_its_answers_in_a_packed_batch(tmp_path, style):
    found = checked(file := save_encoder(tmp_path / "model.onnx", style))
    assert found.decision.reason.endswith("padded along 'attention_mask' and packed")
    for request, answers in in_batches(found, [*REQUESTS, sentence([0, 0, 0]), sentence([1, 0, 1])]):
        for name, want in onnxruntime_answers(file, request).items():
            assert_same(answers[name], want, 1e-4, 1e-5)


def test_a_model_that_needs_zeros_in_its_padding_is_not_packed(tmp_path):
    text = """g (float[n, s, 4] x, int64[n, s] mask) => (y) <int64[1] one = {1}>
        { h = Mul(x, gain)  s = ReduceSum(h, one)  y = MatMul(s, w) }"""
    found = checked(save_text(tmp_path / "model.onnx", text, gain=floats(4), w=floats(4, 4)))
    assert not found.model.report.lengths_input and found.decision.reason.endswith("padded along 'mask'")


def test_a_model_that_does_not_batch_is_not_rewritten(tmp_path):
    assert checked(save_encoder(tmp_path / "model.onnx"), "max_batch_size: 0").model.report.lengths_input is None


@pytest.mark.parametrize("style", STYLES)
def test_int8_answers_are_close_and_do_not_depend_on_the_batch(tmp_path, style):
    found = checked(file := save_encoder(tmp_path / "model.onnx", style), INT8)
    assert found.model.report.int8_products == 13 and found.model.report.lengths_input
    for request, answers in in_batches(found, [*REQUESTS, sentence([1, 1, 0])]):
        for name, want in onnxruntime_answers(file, request).items():
            assert_same(answers[name], found.model.run(request)[name], 0, 0)
            assert np.vdot(answers[name], want) > 0.99 * np.linalg.norm(answers[name]) * np.linalg.norm(want)


def test_inspect_shows_the_error_of_int8_on_the_models_own_data(tmp_path):
    file, request = save_encoder(tmp_path / "model.onnx"), sentence([1] * 9, [1] * 9)
    np.savez(tmp_path / "io.npz", **{f"in:{name}": array for name, array in request.items()})
    got, want = checked(file, INT8).model.run(request)["tokens"], onnxruntime_answers(file, request)["tokens"]
    applied, error = json.loads(opweave("inspect", tmp_path, "--json").stdout)["notes"]
    assert "applies to 13" in applied
    cosine, largest = re.search(r"sample data: 'tokens' has .*? of (\S+), .*? at most (\S+)", error).groups()
    assert float(cosine) == pytest.approx(np.vdot(got, want) / np.linalg.norm(got) / np.linalg.norm(want), abs=1e-4)
    assert float(largest) == pytest.approx(np.abs(got - want).max(), 0.05)


def batches(cost, waiting, arriving=()):
    """The lengths in each batch, while as many requests arrive as leave."""
    queue, clock, lengths = Queue(QueuePolicy(), cost), itertools.count(), itertools.chain(waiting, arriving)
    while True:
        for length in itertools.islice(lengths, len(waiting) - queue.depth):
            request = Request(0)
            request.group, request.length, request.decoded = (), length, next(clock)
            queue.push(request)
        if not queue.depth:
            return
        yield [request.length for request in queue.take(queue.oldest_group(None), 4, 32)]


def test_a_stream_of_short_requests_does_not_starve_a_long_one():
    stream = batches(Cost(), [8] * 8 + [500] + [8] * 8, itertools.repeat(8))
    assert list(itertools.islice(stream, 4)) == [[8] * 4, [8] * 4, [500], [8] * 4]


def test_cheap_padding_groups_more_freely_but_not_at_any_cost():
    lengths, cheap = [10, 30, 50, 400], Cost()
    cheap.of_padding = lambda positions: positions / 10
    assert list(batches(Cost(), lengths)) == [[10], [30], [50], [400]]
    assert list(batches(cheap, lengths)) == [[10, 30, 50], [400]]
