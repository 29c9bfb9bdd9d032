"""The running estimate of cost, fed by simulated batches whose true cost is known."""

import math

import numpy as np
import pytest

from opweave_server.scheduling.cost import Cost


def saturate(cost, seconds, rng, runs=600):
    """The rows of each batch under a queue that never runs dry, after a few of each size."""
    sizes = [*np.repeat([1, 2, 4, 8, 16, 32], 5)]
    for run in range(runs):
        rows = int(sizes[run] if run < len(sizes) else max(1, min(32, cost.best_load)))
        cost.record(rows, seconds(rows) * (1 + rng.exponential(0.05)))
        yield rows


def test_there_is_no_limit_and_no_estimate_before_any_batch():
    assert (Cost(steady=True).best_load, Cost().seconds(4), Cost().of_padding(10)) == (math.inf, 0, 10)


def test_batches_stay_full_while_they_gain():
    cost = Cost(steady=True)
    sizes = list(saturate(cost, lambda rows: 0.004 + 0.001 * rows, np.random.default_rng(0)))
    assert np.median(sizes[-200:]) == 32
    assert cost.seconds(32) == pytest.approx(0.036, rel=0.1)


def test_batches_shrink_where_large_ones_cost_more_a_row_and_grow_when_that_ends():
    cost, rng = Cost(steady=True), np.random.default_rng(0)
    assert np.median(list(saturate(cost, lambda rows: 0.01 * rows * (1.5 if rows > 5 else 1), rng))[-200:]) <= 5
    sizes = []
    for _ in range(3000):
        sizes.append(rows := int(min(32, cost.best_load)))
        cost.record(rows, 0.008 + 0.002 * rows)
    assert np.median(sizes[-200:]) == 32


def test_a_model_that_is_always_full_also_tries_smaller_batches():
    cost, sizes = Cost(steady=True), []
    for _ in range(1500):
        sizes.append(rows := int(min(32, cost.best_load)))
        cost.record(rows, 0.01 * rows * (1 + rows / 32))
    assert np.median(sizes[-200:]) <= 5


def test_single_rows_are_found_to_be_cheapest_although_all_batches_cost_alike():
    cost, sizes = Cost(steady=True), []
    for _ in range(100):
        sizes.append(rows := int(min(32, cost.best_load)))
        cost.record(rows, 0.002 * rows * (1.4 if rows > 1 else 1))
    assert np.median(sizes[-50:]) == 1


@pytest.mark.parametrize(("seconds", "least", "most"), [(0.02, 8, 15), (0.00001, 64, math.inf)])
def test_only_a_quick_model_goes_from_one_row_to_a_full_batch(seconds, least, most):
    cost = Cost(steady=True)
    cost.record(1, seconds)
    assert least <= cost.best_load <= most


def test_rows_of_any_size_set_no_limit():
    cost = Cost()
    list(saturate(cost, lambda rows: 0.01 * rows * rows, np.random.default_rng(0)))
    assert cost.best_load == math.inf


@pytest.mark.parametrize("share", [0.1, 0.8])
def test_the_cost_of_padding_in_a_packed_model_is_learned(share):
    cost, rng = Cost(comparable=True, packed=True), np.random.default_rng(0)
    for _ in range(1500):
        tokens = int(rng.integers(100, 250))
        padding = int(rng.integers(0, tokens))
        cost.record(tokens, 1e-4 * (6 + tokens + share * padding) * (1 + rng.exponential(0.05)), padding)
    assert cost.of_padding(1) == pytest.approx(share, abs=0.1)


def test_a_smaller_size_that_was_slow_by_chance_is_tried_again():
    cost, sizes = Cost(steady=True), []
    for _ in range(5):
        cost.record(16, 0.5)
    for _ in range(1500):
        sizes.append(rows := int(min(32, cost.best_load)))
        cost.record(rows, 0.01 * rows * (1 + rows / 32))
    assert np.median(sizes[-200:]) <= 5


def test_a_larger_batch_does_not_pay_by_holding_more_padding():
    """512 tokens cost 1.3 times as much each as 256 do, and the same for each unit of load."""
    cost = Cost(comparable=True)
    for _ in range(10):
        cost.record(256, 0.256)
        cost.record(512, 0.512 * 1.3, 154)
    assert 256 <= cost.best_load < 512
