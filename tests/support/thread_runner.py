"""A batcher whose model is a function that runs in this process, so that a test can watch it."""

from functools import partial
from time import perf_counter

from opweave_server.scheduling.batcher import Batcher
from opweave_server.scheduling.runner import Runner


class ThreadRunner(Runner):
    def __init__(self, function, workers):
        self.function, self.workers = function, workers

    def room(self, running):
        return running < self.workers.budget and self.workers.room(running > 0, self.batcher.dispatch)

    def start(self, run):
        for batch in run.batches:
            batch[0].on_abandon = None
        self.workers.run(lambda: [self.execute(*batch) for batch in run.batches], partial(self.deliver, run))

    def execute(self, request):
        started = perf_counter()
        try:
            outcome = [self.function(request.inputs, [wanted.tensor.name for wanted in request.wanted])]
        except Exception as error:
            outcome = error
        ended = perf_counter()
        return outcome, started, ended, ended - started

    def deliver(self, run, executions):
        self.batcher.finish(run)
        self.workers.when_free(self.batcher.dispatch)
        for batch, (outcome, *times) in zip(run.batches, executions, strict=True):
            if isinstance(outcome, Exception):
                self.batcher.recover(run, batch, outcome)
            else:
                self.batcher.answer(batch, outcome, *times)


def batcher_of(function, policy, cost, workers):
    """Each request runs by itself."""
    return Batcher(ThreadRunner(function, workers), policy, cost)
