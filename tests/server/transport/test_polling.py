"""The event loop stays awake for a client in a tight loop, and only for that."""

import asyncio

import pytest

from opweave_server.transport.http import polling


@pytest.mark.parametrize(
    ("gaps", "polls"), [([1e-4] * 20, True), ([1e-3] * 20, False), ([1e-4, 1e-4, 1e-3] * 20, False)]
)
def test_polling_needs_a_streak_and_ends_by_itself(monkeypatch, gaps, polls):
    now, turns = [1.0], []
    monkeypatch.setattr(polling, "perf_counter", lambda: now[0])
    monkeypatch.setattr(polling.os, "sched_yield", lambda: turns.append(now[0]))

    async def client():
        poller = polling.Poller()
        for gap in gaps:
            now[0] += gap
            poller.note_answered_at_once(now[0])
            await asyncio.sleep(0)
        now[0] += 1
        for _ in range(3):
            await asyncio.sleep(0)

    asyncio.run(client())
    assert bool(turns) == polls
    assert now[0] not in turns
