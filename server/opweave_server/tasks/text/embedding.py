"""One vector for each text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opweave import Array
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import TensorInfo
from opweave_server.scheduling.middleware.jobs import Job, MakeJob
from opweave_server.scheduling.pipeline import Answers
from opweave_server.tasks import options
from opweave_server.tasks.text.encoder import MASK, Encoder, Reading, Row
from opweave_server.tasks.text.pooling import POOLING_MODES, Normalize, Step
from opweave_server.tasks.text.task import EMBEDDING, TEXT, TextTask
from opweave_server.tasks.text.texts import listed, one_or_more_texts, one_text, text_list

SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")


@dataclass(frozen=True, kw_only=True)
class Head:
    """What comes after the model."""

    output: str = ""
    """The output to read: [texts, tokens, features], or [texts, features] if there are no modes."""
    modes: Sequence[str] = ()
    """Their results are concatenated."""
    pools_prompt: bool = True
    steps: Sequence[Step] = ()
    normalize: bool = False
    """Whether the last step scales to length 1. It is apart from the others because a request may change it."""
    width: int | None = None
    default_width: int | None = None
    """How many values the files keep. sentence-transformers drops the others after it has normalised."""
    similarity: str = "cosine"


class Embedder(TextTask):
    """Pools a model's token vectors, and applies the modules that follow."""

    name = "feature-extraction"
    takes_pairs = False

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__(encoder)
        self.head = head
        self._embedding = TensorInfo(EMBEDDING, "FP32", (None, head.default_width or head.width))
        self.unlisted_outputs = [self._embedding]
        if head.modes:
            self.default_outputs = self.unlisted_outputs
        else:
            self.per_text = [head.output]

    def describe(self) -> str:
        head = self.head
        steps = [f"{' + '.join(head.modes)} pooling" if head.modes else f"the model's own {head.output}"]
        steps += [*map(str, head.steps), "normalised" if head.normalize else "not normalised"]
        steps += [f"{width} dimensions"] if (width := head.default_width or head.width) else []
        return ", ".join([super().describe(), *steps])

    def call(self, inputs: Any, parameters: Mapping[str, Any]) -> Job[Any]:
        if isinstance(inputs, dict):
            return self.similarities(inputs, parameters)
        job = self.embed(inputs, parameters, options.flag(parameters, "normalize", None))
        return job if isinstance(inputs, list) else job.then(lambda vectors: vectors[0])

    def embed(
        self, inputs: Any, given: Mapping[str, Any], normalize: bool | None, field: str = "'inputs'"
    ) -> Job[Array]:
        """[texts, features] for a text, a list of token ids, or a list of either. `given` holds further options."""
        reading, dimensions = Reading.of(given), options.count(given, "dimensions", None)
        _check_dimensions(dimensions, self.head.width)
        if isinstance(inputs, list) and inputs and not isinstance(inputs[0], str):
            rows, skipped = self.encoder.rows_of_ids(_id_lists(inputs, field)), 0
        else:
            rows, skipped = self.encoder.rows(one_or_more_texts(inputs, field), reading), self._skipped(reading)
        return self._pooling_job(rows, skipped).then(lambda pooled: self._finished(pooled, dimensions, normalize))

    def similarities(self, inputs: Any, given: Mapping[str, Any]) -> Job[Array]:
        if not isinstance(inputs, dict):
            raise BadRequest("'inputs' must be an object with 'source_sentence' and 'sentences'")
        texts = [one_text(inputs.get("source_sentence"), "'source_sentence'")]
        texts += text_list(inputs.get("sentences"), "'sentences'")
        return self.embed(texts, given, None).then(partial(_similarities, self.head.similarity))

    def translate(self, request: Request) -> MakeJob | None:
        return partial(self._embedding_job, request) if self.wants_embedding(request) else super().translate(request)

    def _embedding_job(self, request: Request) -> Job[Answers]:
        others = [each.tensor.name for each in request.wanted if each.tensor is not self._embedding]
        outputs = list(dict.fromkeys([*others, self.head.output]))
        if TEXT in request.inputs:
            rows, skipped = self.tensor_rows(request), self._skipped(Reading.of(request.parameters))
            if not others:
                return self._pooling_job(rows, skipped).then(lambda pooled: {EMBEDDING: self._finished(pooled)})
            job = self.padded_job(rows, outputs)
        else:
            job, skipped = Job([request.inputs], outputs, lambda kept: kept[0]), 0
        return job.then(partial(self._with_embedding, job.parts[0].get(MASK), skipped))

    def _with_embedding(self, mask: Array | None, skipped: int, answers: Answers) -> Answers:
        rows = list(answers[self.head.output])
        if not rows:
            raise BadRequest("the request has no rows to embed")
        if self.head.modes and mask is not None:
            rows = [tokens[counted != 0] for tokens, counted in zip(rows, mask, strict=True)]
        return {**answers, EMBEDDING: self._finished([self._pooled(tokens, skipped) for tokens in rows])}

    def _pooling_job(self, rows: Sequence[Row], skipped: int) -> Job[list[Array]]:
        def keep(index: int, answers: Answers) -> Array:
            tokens = answers[self.head.output]
            unpadded = self.encoder.unpadded(rows[index], len(tokens)) if self.head.modes else slice(None)
            return self._pooled(tokens[unpadded], skipped)

        return self.encoder.job(rows, [self.head.output], keep)

    def _skipped(self, reading: Reading) -> int:
        """How many tokens the pooling leaves out: those of the prompt, and the special ones before it."""
        if self.head.pools_prompt or not (prompt := self.encoder.prompt(reading)):
            return 0
        return self.encoder.located(prompt)[1].stop

    def _pooled(self, tokens: Array, skipped: int) -> Array:
        if not self.head.modes:
            return np.array(tokens, np.float32)
        counted = tokens[skipped:].astype(np.float32, copy=False)
        if not len(counted):
            counted = np.zeros((1, tokens.shape[1]), np.float32)
        return np.concatenate([POOLING_MODES[mode](counted, skipped) for mode in self.head.modes], dtype=np.float32)

    def _finished(self, pooled: Sequence[Array], dimensions: int | None = None, normalize: bool | None = None) -> Array:
        head, vectors = self.head, np.array(pooled)
        for step in head.steps:
            vectors = step(vectors)
        _check_dimensions(dimensions, vectors.shape[1])
        if normalize:
            dimensions = dimensions or head.default_width
        vectors = vectors[:, :dimensions]
        if head.normalize if normalize is None else normalize:
            vectors = Normalize()(vectors)
        return np.ascontiguousarray(vectors[:, : dimensions or head.default_width], np.float32)


def _check_dimensions(dimensions: int | None, width: int | None) -> None:
    if dimensions and width and dimensions > width:
        raise BadRequest(f"'dimensions' is {dimensions}, and the model's vectors have {width}")


def _id_lists(inputs: list[Any], field: str) -> list[Any]:
    if type(inputs[0]) is int:
        return [inputs]
    if not (isinstance(inputs[0], list) and inputs[0] and type(inputs[0][0]) is int):
        raise BadRequest(f"{field} must be a text or a list of texts")
    return listed(inputs, field)


def _similarities(kind: str, vectors: Array) -> Array:
    """Of the first vector to each of the others. A distance is negated, so that higher always means closer."""
    vectors = Normalize()(vectors) if kind == "cosine" else vectors
    if kind in ("cosine", "dot"):
        return np.asarray((vectors[1:] * vectors[0]).sum(axis=1))
    return np.asarray(-np.linalg.norm(vectors[1:] - vectors[0], 1 if kind == "manhattan" else 2, axis=1))
