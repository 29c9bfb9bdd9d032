"""The log and the scrape leave the event loop free."""

import asyncio
import logging
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from opweave_server.observe.log_writer import MOST_WAITING_CHARACTERS, LogWriter
from opweave_server.observe.metrics import Metrics
from opweave_server.observe.stats import ModelStats
from opweave_server.protocol.memory import MemoryAccount


def test_a_log_that_nobody_reads_drops_lines_and_says_how_many():
    reading, writing = os.pipe()
    with os.fdopen(reading) as reader, ThreadPoolExecutor(1) as pool:
        with os.fdopen(writing, "w") as stream:
            writer, count = LogWriter(stream), 2 * MOST_WAITING_CHARACTERS // 1000
            for number in range(count):
                writer.handle(logging.makeLogRecord({"msg": f"{number:999}"}))
            text = pool.submit(reader.read)
            for _ in range(30):
                writer.flush()
        *kept, last = text.result().splitlines()
    assert list(map(int, kept)) == list(range(len(kept)))
    assert last == f"{count - len(kept)} lines were dropped, because the log was not being read"


def test_a_scrape_of_many_models_takes_many_turns_and_lists_each_metric_once():
    async def scrape():
        work, turns = asyncio.ensure_future(Metrics(lambda: models, Counter(), MemoryAccount()).text()), 0
        while not any(model.looked_at for model in models[-1:]):
            turns += 1
            await asyncio.sleep(0)
        return b"".join(await work).decode(), turns

    models = [ModelStats(f"m{number}", "1") for number in range(100)]
    for model in models:
        model.looked_at, model.queue_depth = False, lambda model=model: setattr(model, "looked_at", True) or 7
    text, turns = asyncio.run(scrape())
    families = list(text_string_to_metric_families(text))
    assert turns >= 20 and len(families) == len({family.name for family in families})
    (depths,) = (family.samples for family in families if family.name == "opweave_queue_depth")
    assert [(sample.labels["model"], sample.value) for sample in depths] == [(model.name, 7) for model in models]
