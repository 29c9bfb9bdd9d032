"""What all text tasks share: the input `text` of the v1 and v2 APIs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opweave import Array
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import TensorInfo
from opweave_server.scheduling.middleware.jobs import Job, MakeJob
from opweave_server.scheduling.pipeline import Answers
from opweave_server.tasks.task import Task
from opweave_server.tasks.text.encoder import IDS, MASK, Encoder, Reading, Row
from opweave_server.tasks.text.texts import Item, text_list

TEXT, TEXT_PAIR, EMBEDDING = "text", "text_pair", "embedding"
# This much text is tokenised in less time than two trips to a thread would take.
_MOST_LIGHT_BYTES = 1024


class TextTask(Task):
    """A model with a tokenizer. On its own this gives the model's outputs for texts; subclasses add a task."""

    name = "tokenization"
    unlisted_inputs = (TensorInfo(TEXT, "BYTES", None), TensorInfo(TEXT_PAIR, "BYTES", None))
    per_text: Sequence[str] = ()
    """The outputs that are known to have no token axis, so that a request's texts need not be padded to one length."""
    needs_pairs = False
    takes_pairs = True
    """Whether a `text` of shape [n, 2] is n pairs."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def describe(self) -> str:
        return f"{self.name}: {self.encoder.describe()}"

    def translate(self, request: Request) -> MakeJob | None:
        return partial(self.tensor_job, request) if TEXT in request.inputs else None

    def is_light(self, request: Request) -> bool:
        if request.size > _MOST_LIGHT_BYTES:
            return False
        # Texts that come through shared memory do not count in the request's size.
        texts = [array for array in request.inputs.values() if array.dtype == object]
        return all(
            array.size <= _MOST_LIGHT_BYTES and sum(map(len, array.flat)) <= _MOST_LIGHT_BYTES for array in texts
        )

    def wants_embedding(self, request: Request) -> bool:
        return any(each.tensor is own for own in self.unlisted_outputs for each in request.wanted)

    def tensor_job(self, request: Request) -> Job[Answers]:
        rows, names = self.tensor_rows(request), list(dict.fromkeys(each.tensor.name for each in request.wanted))
        if not set(names).issubset(self.per_text):
            return self.padded_job(rows, names)
        job = self.encoder.job(rows, names, lambda _, answers: answers)
        return job.then(lambda kept: {name: np.stack([answers[name] for answers in kept]) for name in names})

    def tensor_rows(self, request: Request) -> list[Row]:
        first, second = request.inputs[TEXT], request.inputs.get(TEXT_PAIR)
        if second is None and self.takes_pairs and first.shape[1:] == (2,):
            first, second = first.T
        items: Sequence[Item] = _texts(first, TEXT)
        if second is not None:
            if second.size != first.size:
                raise BadRequest(f"input '{TEXT}' has {first.size} texts, and '{TEXT_PAIR}' has {second.size}")
            items = list(zip(_texts(first, TEXT), _texts(second, TEXT_PAIR), strict=True))
        self.check_pairs(items)
        return self.encoder.rows(items, Reading.of(request.parameters))

    def check_pairs(self, items: Sequence[Item]) -> None:
        if self.needs_pairs and any(isinstance(item, str) for item in items):
            raise BadRequest("the model takes pairs of texts, and the request has a single text where a pair is due")

    def padded_job(self, rows: Sequence[Row], outputs: Sequence[str]) -> Job[Answers]:
        """Runs the rows as one padded batch, as outputs with a token axis need."""
        tensors = self.encoder.tensors(rows)
        if not self.encoder.inputs[0].fits(tensors[IDS].shape):
            raise BadRequest(f"there are {len(rows)} texts, and the model takes {self.encoder.inputs[0].shape}")
        if MASK not in tensors and len({len(row.ids) for row in rows}) > 1:
            raise BadRequest(f"the model has no {MASK}, so texts of different lengths need a request each")
        return Job([tensors], outputs, lambda kept: kept[0], tokens=sum(len(row.ids) for row in rows))


class OpenTextTask(TextTask):
    """A model whose files give its tokenizer, and leave a later step open."""

    def __init__(self, encoder: Encoder, reason: str, embeds: bool) -> None:
        """With `embeds`, a v1 or v2 client that names no output expects an embedding, and is told why there is none."""
        super().__init__(encoder)
        self.reason = reason
        self.default_outputs = self.unlisted_outputs = [TensorInfo(EMBEDDING, "FP32", None)] if embeds else []
        self.takes_pairs = not embeds

    def describe(self) -> str:
        return f"{super().describe()}; {self.reason}"

    def call(self, inputs: Any, parameters: Mapping[str, Any]) -> Job[Any]:
        raise BadRequest(self.reason)

    def translate(self, request: Request) -> MakeJob | None:
        if self.wants_embedding(request):
            raise BadRequest(self.reason)
        return super().translate(request)


def _texts(array: Array, name: str) -> list[str]:
    return text_list(array.ravel().tolist(), f"input '{name}'")
