"""Labels for texts and pairs, scores for the passages of a query, and labels that a request brings along."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opweave import Array
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.tasks import options
from opweave_server.tasks.scores import ACTIVATIONS, activated, labelled
from opweave_server.tasks.text.encoder import Encoder, Reading
from opweave_server.tasks.text.task import TextTask
from opweave_server.tasks.text.texts import (
    MOST_TEXTS,
    Item,
    listed,
    one_or_more_texts,
    one_text,
    text_list,
    text_or_pair,
)

_LONGEST_TEMPLATE = 4096


class Classifier(TextTask):
    """A model that gives logits [texts, classes]. With one class it is a reranker too."""

    name = "text-classification"

    def __init__(
        self, encoder: Encoder, output: str, classes: Sequence[str], activation: str, needs_pairs: bool
    ) -> None:
        super().__init__(encoder)
        self._output, self.classes, self.activation, self.needs_pairs = output, classes, activation, needs_pairs
        self.per_text = [output]
        self.reranks = len(classes) == 1
        self._entailment = _class_named(classes, "entail")
        self.does_zero_shot = self._entailment is not None

    def describe(self) -> str:
        classes = "one score, so it also reranks" if self.reranks else f"{len(self.classes)} labels"
        zero_shot = ", also zero-shot" if self.does_zero_shot else ""
        return f"{super().describe()}, {classes}, {self.activation}{zero_shot}"

    def call(self, inputs: Any, parameters: Mapping[str, Any]) -> Job[Any]:
        if parameters.get("candidate_labels") is not None:
            return self._zero_shot(inputs, parameters)
        batch = listed(inputs, "'inputs'") if isinstance(inputs, list) else [inputs]
        # A `top_k` of null asks for every label.
        most = options.count(parameters, "top_k", None if "top_k" in parameters else 1)
        activation = options.choice(parameters, "function_to_apply", ACTIVATIONS, self.activation)
        return self.classify([text_or_pair(each, "'inputs'") for each in batch], parameters, activation, most)

    def classify(
        self, items: Sequence[Item], given: Mapping[str, Any], activation: str, most: int | None = None
    ) -> Job[list[Any]]:
        """For each item, its labels with their scores, best first."""
        job = self._logits(items, Reading.of(given))
        return job.then(lambda logits: [labelled(row, self.classes, most) for row in activated(logits, activation)])

    def rerank(self, query: str, texts: Sequence[str], given: Mapping[str, Any]) -> Job[Array]:
        """The logit of each text."""
        if not self.reranks:
            raise BadRequest(f"reranking needs a model with one score, and this one has {len(self.classes)} labels")
        return self._logits([(query, text) for text in texts], Reading.of(given)).then(lambda logits: logits[:, 0])

    def _logits(self, items: Sequence[Item], reading: Reading, only_first: bool = False) -> Job[Array]:
        self.check_pairs(items)
        rows = self.encoder.rows(items, reading, only_first)
        job = self.encoder.job(rows, [self._output], lambda _, answers: answers[self._output])
        return job.then(lambda kept: np.array(kept, np.float64).reshape(len(rows), len(self.classes)))

    def _zero_shot(self, inputs: Any, parameters: Mapping[str, Any]) -> Job[Any]:
        if self._entailment is None:
            raise BadRequest("zero-shot classification needs a model with a label 'entailment', and this one has none")
        texts, given = one_or_more_texts(inputs, "'inputs'"), parameters["candidate_labels"]
        if isinstance(given, str):
            given = [label.strip() for label in given.split(",") if label.strip()]
        candidates = text_list(given, "'candidate_labels'")
        template = one_text(parameters.get("hypothesis_template") or "This example is {}.", "'hypothesis_template'")
        if template.count("{}") != 1 or len(template) > _LONGEST_TEMPLATE:
            raise BadRequest(
                f"'hypothesis_template' is {shown(template)}, not a short text with one {{}} for the label"
            )
        if len(texts) * len(candidates) > MOST_TEXTS:
            raise BadRequest(f"{len(texts)} texts and {len(candidates)} labels make more than {MOST_TEXTS} pairs")
        hypotheses = [template.replace("{}", label) for label in candidates]
        alone = options.flag(parameters, "multi_label", False) or len(candidates) == 1
        job = self._logits([(text, each) for text in texts for each in hypotheses], Reading.of(parameters), True)
        ranked = job.then(partial(self._ranked_candidates, candidates, self._entailment, alone))
        return ranked if isinstance(inputs, list) else ranked.then(lambda answers: answers[0])

    def _ranked_candidates(self, candidates: Sequence[str], entailment: int, alone: bool, logits: Array) -> list[Any]:
        logits = logits.reshape(-1, len(candidates), len(self.classes))
        if alone:
            # Where no class is named so, as in entailment against not_entailment, it is the one at the other end.
            contradiction = _class_named(self.classes, "contradict")
            contradiction = (-1 if entailment == 0 else 0) if contradiction is None else contradiction
            scores = activated(logits[..., [contradiction, entailment]], "softmax")[..., 1]
        else:
            scores = activated(logits[..., entailment], "softmax")
        return [labelled(row, candidates) for row in scores]


def _class_named(classes: Sequence[str], prefix: str) -> int | None:
    return next((index for index, name in enumerate(classes) if name.lower().startswith(prefix)), None)
