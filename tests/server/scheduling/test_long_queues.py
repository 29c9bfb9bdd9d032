"""Under a long queue, a worker runs several batches in a row."""

import asyncio
import time

import pytest

from opweave import InputError
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.pipeline import Pipeline
from opweave_server.scheduling.policy import Policy, QueuePolicy
from opweave_server.workers.pool import Workers
from tests.support.asked import SIGNATURE, Asked
from tests.support.thread_runner import ThreadRunner, batcher_of

FAULTY, LEAVER, COUNT = 3, 4, 30


def negate(inputs, outputs):
    if inputs["x"] == FAULTY:
        raise InputError("faulty")
    return {"y": -inputs["x"]}


class CountingWorkers(Workers):
    jobs, on_second_job = 0, int

    def run(self, *job):
        self.jobs += 1
        if self.jobs == 2:
            self.on_second_job()
        super().run(*job)


def serve(requests, run, cost, policy, workers):
    async def submit_all():
        pipeline = Pipeline(SIGNATURE, batcher_of(run, policy, cost, workers), workers)
        for request in requests:
            pipeline.submit(request)
        await pipeline.drain()

    asyncio.run(submit_all())


def test_a_quick_failure_does_not_make_a_slow_model_look_quick():
    def slowly(inputs, outputs):
        answers = negate(inputs, outputs)
        time.sleep(0.03)
        return answers

    workers = CountingWorkers(1)
    serve(list(map(Asked, range(COUNT))), slowly, Cost(steady=True), Policy(), workers)
    assert workers.jobs == COUNT


def test_a_wait_for_a_core_does_not_make_a_quick_model_look_slow(monkeypatch):
    execute = ThreadRunner.execute

    def preempted(runner, request):
        outcome, _, ended, _ = execute(runner, request)
        return outcome, ended - 60, ended, 0.002

    monkeypatch.setattr(ThreadRunner, "execute", preempted)
    cost = Cost(steady=True)
    serve(list(map(Asked, range(COUNT))), negate, cost, Policy(), Workers(1))
    assert cost.seconds(1) == pytest.approx(0.002, rel=0.1)


@pytest.mark.parametrize(
    ("cost", "policy", "in_a_row"),
    [
        (Cost(steady=True), Policy(), True),
        (Cost(), Policy(), False),
        (Cost(steady=True), Policy(default_queue=QueuePolicy(timeout=600)), False),
        (Cost(steady=True), Policy(priority_levels=2, default_level=1), False),
    ],
)
def test_each_request_keeps_its_own_outcome(cost, policy, in_a_row):
    requests, workers = list(map(Asked, range(COUNT))), CountingWorkers(1)
    workers.on_second_job = lambda: asyncio.get_running_loop().call_soon(requests[LEAVER].abandon)
    serve(requests, negate, cost, policy, workers)
    expected = {number: -number for number in range(COUNT)} | {FAULTY: "faulty", LEAVER: "the client has gone"}
    assert [request.reply for request in requests] == list(expected.values())
    assert (workers.jobs < COUNT - 1) == in_a_row
