"""Work on any number of models, a few at a time, so that the event loop goes on serving."""

import asyncio
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_TURN_SECONDS = 0.002


async def map_in_turns(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """The items are listed first, since their source may change between turns."""
    results, began = [], perf_counter()
    for item in list(items):
        results.append(work(item))
        if perf_counter() - began > _TURN_SECONDS:
            await asyncio.sleep(0)
            began = perf_counter()
    return results
