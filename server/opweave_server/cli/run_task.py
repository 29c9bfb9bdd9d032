"""The half of `opweave run` that sends pictures or texts through a model's task, by the server's own pipeline."""

import asyncio
import json
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import uvloop

from opweave import Error
from opweave.errors import one_line
from opweave_server.api.calls import json_reply
from opweave_server.api.tasks.hugging_face import typed
from opweave_server.backends.version import Version
from opweave_server.cli.launch import Hosting, hosted
from opweave_server.protocol.errors import BadRequest, RequestError
from opweave_server.repository.control import Control
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.scheduling.pipeline import Pipeline
from opweave_server.tasks.pictures.task import PictureTask
from opweave_server.tasks.task import Task, TaskRequest, UnknownTask

_PICTURE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"}
_STANDARD_INPUT = Path("-")
# How many inputs are in flight at once, to fill batches. Texts need more, to find others of their length.
_PICTURES_AHEAD, _TEXTS_AHEAD = 32, 256


class _Item(NamedTuple):
    """One picture or text to run."""

    name: str
    """What the line of output calls it: a path, or the text itself."""
    read: Callable[[], Any]
    """Runs in a worker thread."""


def run_task(
    model: str, parameters: Mapping[str, str], paths: Sequence[Path], texts: Sequence[str], options: Mapping[str, str]
) -> int:
    """Print a line of JSON for each input, in order. Returns how many of them failed."""

    async def main(control: Control) -> int:
        repository = control.repository
        await control.find_models()
        if len(repository.entries) != 1:
            raise Error(f"{model} holds {len(repository.entries)} models, and this command runs one")
        await control.start()
        ((name, entry),) = repository.entries.items()
        if entry.failure:
            raise Error(entry.failure)
        try:
            typed_options = {key: typed(text) for key, text in options.items()}
            return await _answer_all(repository.find(name, ""), paths, texts, typed_options)
        finally:
            await repository.close()

    # Nobody waits for one answer here, so no input is turned away for having waited long.
    with hosted(Hosting(paths=[model], parameters=parameters, max_queue_seconds=math.inf)) as control:
        return uvloop.run(main(control))


async def _answer_all(version: Version, paths: Sequence[Path], texts: Sequence[str], options: Mapping[str, Any]) -> int:
    if (task := version.task) is None or isinstance(task, UnknownTask):
        raise Error("the model only takes tensors, as an .npz file" + (f": {task.reason}" if task else ""))
    takes_pictures = isinstance(task, PictureTask)
    if isinstance(task, PictureTask) and isinstance(task.head, str):
        raise Error(task.head)
    if takes_pictures and texts:
        raise Error(f"the model's task is {task.name}, which takes pictures and not --text")

    def items() -> Iterator[_Item]:
        yield from (_Item(text, partial(str, text)) for text in texts)
        for path in paths:
            yield from _pictures_in(path) if takes_pictures else _texts_in(path)

    # A pipe can only be read once, so its lines are not counted first.
    total = sum(1 for _ in items()) if all(path.is_file() or path.is_dir() for path in paths) else None
    if total == 0:
        raise Error(f"there are no {'pictures' if takes_pictures else 'texts'} in {', '.join(map(str, paths))}")
    waiting, failures = deque[asyncio.Future[tuple[_Item, Any]]](), 0
    # On a terminal, the answers themselves show the progress, and a bar would be drawn across them.
    hidden = sys.stdout.isatty() or not sys.stderr.isatty()
    with click.progressbar(items(), total, file=sys.stderr, hidden=hidden, show_pos=True) as bar:
        for item in bar:
            waiting.append(_submit(version.pipeline, item, options))
            if len(waiting) >= (_PICTURES_AHEAD if takes_pictures else _TEXTS_AHEAD):
                failures += _echo(*await waiting.popleft())
        while waiting:
            failures += _echo(*await waiting.popleft())
    return failures


def _submit(pipeline: Pipeline, item: _Item, options: Mapping[str, Any]) -> asyncio.Future[tuple[_Item, Any]]:
    def plan(task: Task) -> Job[Any]:
        try:
            content = item.read()
        except (OSError, ValueError) as error:
            raise BadRequest(f"it cannot be read: {one_line(error)}") from None
        return task.call([content], options)

    outcome = asyncio.get_running_loop().create_future()
    pipeline.submit(TaskRequest(plan, len(item.name), lambda _, result, __: outcome.set_result((item, result))))
    return outcome


def _echo(item: _Item, result: Any) -> bool:
    """Returns whether the item failed."""
    failed = isinstance(result, RequestError)
    click.echo(json_reply({"input": item.name} | ({"error": str(result)} if failed else {"output": result[0]})).body)
    return failed


def _pictures_in(path: Path) -> Iterator[_Item]:
    """A picture, those in a folder, or those that a list of paths names."""
    files: Iterable[Path] = [path]
    if path.is_dir():
        files = (file for file in _files_in(path) if file.suffix.lower() in _PICTURE_SUFFIXES)
    elif path == _STANDARD_INPUT or path.suffix.lower() == ".txt":
        files = map(Path, _lines(path))
    return (_Item(str(file), file.read_bytes) for file in files)


def _texts_in(path: Path) -> Iterator[_Item]:
    """Each file of a folder, or each line of a file. The lines of a .jsonl file are JSON, so they can be pairs."""
    if path.is_dir():
        return (_Item(str(file), partial(file.read_text, "utf-8-sig")) for file in _files_in(path))
    read: Callable[[str], Any] = json.loads if path.suffix.lower() == ".jsonl" else str
    return (_Item(line, partial(read, line)) for line in _lines(path))


def _files_in(folder: Path) -> list[Path]:
    visible = (file for file in folder.rglob("*") if not any(part[0] == "." for part in file.relative_to(folder).parts))
    return sorted(file for file in visible if file.is_file())


def _lines(path: Path) -> Iterator[str]:
    """The lines that are not blank, without their line breaks."""
    try:
        with click.open_file(path, encoding="utf-8-sig") as stream:
            yield from (line.rstrip("\r\n") for line in stream if line.strip())
    except UnicodeDecodeError:
        raise Error(f"{path} is not a text file in UTF-8") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
