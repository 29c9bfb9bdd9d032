"""The entities of a text, with the places of their characters, as transformers' token classification finds them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from opweave import Array
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.request import Request
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.scheduling.pipeline import Answers
from opweave_server.tasks import options
from opweave_server.tasks.scores import activated
from opweave_server.tasks.text.encoder import Encoder, Reading, Window, window, windows
from opweave_server.tasks.text.offsets import MOST_ALIGNED_BYTES, Span
from opweave_server.tasks.text.task import TextTask
from opweave_server.tasks.text.texts import check_size, one_or_more_texts

_STRATEGIES = ("none", "simple", "first", "average", "max")


class _Entity(NamedTuple):
    label: str
    score: float
    start: int
    end: int
    place: int = 0
    """Of a single token, in its row."""


@dataclass(frozen=True)
class _Cut:
    """One text of a request, in windows."""

    text: str
    ids: list[int]
    windows: Sequence[Window]


class EntityFinder(TextTask):
    """A model that gives logits [texts, tokens, classes]."""

    name = "token-classification"

    def __init__(self, encoder: Encoder, output: str, classes: Sequence[str]) -> None:
        super().__init__(encoder)
        self._output, self.classes = output, classes

    def describe(self) -> str:
        return f"{super().describe()}, {len(self.classes)} labels"

    def is_light(self, request: Request) -> bool:
        return False

    def call(self, inputs: Any, parameters: Mapping[str, Any]) -> Job[Any]:
        texts = one_or_more_texts(inputs, "'inputs'")
        check_size(texts, MOST_ALIGNED_BYTES)
        strategy = options.choice(parameters, "aggregation_strategy", _STRATEGIES, "none")
        ignored = ["O"] if parameters.get("ignore_labels") is None else parameters["ignore_labels"]
        if not isinstance(ignored, list) or not all(isinstance(label, str) for label in ignored):
            raise BadRequest(f"'ignore_labels' is {shown(ignored)}, not a list of labels")
        stride, reading = options.count(parameters, "stride", None, least=0), Reading.of(parameters)
        cuts = [self._cut(index, text, stride, reading) for index, text in enumerate(texts)]
        every = [each for cut in cuts for each in cut.windows]

        def keep(index: int, answers: Answers) -> Array:
            logits, (row, tokens, at) = answers[self._output], every[index]
            return np.array(logits[self.encoder.unpadded(row, len(logits))][at : at + len(tokens)])

        def finish(kept: list[Array]) -> Any:
            logits, labels = iter(kept), frozenset(ignored)
            found = [self._entities(cut, [*islice(logits, len(cut.windows))], strategy, labels) for cut in cuts]
            return found if isinstance(inputs, list) else found[0]

        return self.encoder.job([each.row for each in every], [self._output], keep).then(finish)

    def _cut(self, index: int, text: str, stride: int | None, reading: Reading) -> _Cut:
        encoder = self.encoder
        whole, places = encoder.located(text)
        ids = whole.ids[places.start : places.stop].tolist()
        if not ids:
            return _Cut(text, [], [])
        if (excess := len(whole.ids) - encoder.most_tokens) <= 0 or stride is not None:
            return _Cut(text, ids, windows(whole, places, encoder.most_tokens, stride or 0))
        if not encoder.may_cut(reading):
            raise encoder.too_long(index)
        if encoder.cuts_left(reading):
            return _Cut(text, ids, [window(whole, places, range(excess, len(ids)))])
        return _Cut(text, ids[:-excess], [window(whole, places, range(len(ids) - excess))])

    def _entities(self, cut: _Cut, logits: Sequence[Array], strategy: str, ignored: Collection[str]) -> list[Any]:
        spans = self.encoder.aligner.spans(cut.text, cut.ids)
        found: list[_Entity] = []
        for (_, tokens, at), each in zip(cut.windows, logits, strict=True):
            scores = activated(each, "softmax")
            starts = [0] + [
                place for place in range(1, len(tokens)) if self._begins(cut, spans, tokens[place], strategy)
            ]
            entities = []
            for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
                best = int((word := _word_scores(scores[start:stop], strategy)).argmax())
                places = spans[tokens[start]].start, spans[tokens[stop - 1]].end
                entities.append(_Entity(self.classes[best], float(word[best]), *places, at + start))
            found += [
                one for one in (entities if strategy == "none" else _grouped(entities)) if one.label not in ignored
            ]
        return [_as_json(one, cut.text, strategy) for one in (_longest(found) if len(logits) > 1 else found)]

    def _begins(self, cut: _Cut, spans: Sequence[Span], token: int, strategy: str) -> bool:
        """Whether a token starts a unit that gets one label."""
        aligner, start = self.encoder.aligner, spans[token].start
        if strategy in ("none", "simple") or cut.ids[token] == aligner.unknown_id:
            return True
        # Where the vocabulary does not mark the parts of a word, transformers goes by spaces.
        return (
            spans[token].begins_word if aligner.subword_prefix else not start or " " in cut.text[start - 1 : start + 1]
        )


def _word_scores(scores: Array, strategy: str) -> Array:
    if strategy == "average":
        return np.asarray(scores.mean(axis=0))
    return np.asarray(scores[scores.max(axis=1).argmax() if strategy == "max" else 0])


def _grouped(entities: Sequence[_Entity]) -> list[_Entity]:
    """Joins neighbours of one kind. A label with `B-` starts a new entity."""
    groups: list[list[_Entity]] = []
    for entity in entities:
        if groups and not entity.label.startswith("B-") and _kind(entity) == _kind(groups[-1][-1]):
            groups[-1].append(entity)
        else:
            groups.append([entity])
    return [
        _Entity(
            group[0].label.split("-", 1)[-1], sum(e.score for e in group) / len(group), group[0].start, group[-1].end
        )
        for group in groups
    ]


def _kind(entity: _Entity) -> str:
    return entity.label[2:] if entity.label.startswith(("B-", "I-")) else entity.label


def _longest(entities: Sequence[_Entity]) -> list[_Entity]:
    """Of entities that overlap because their windows do, keeps the longer, or else the surer."""
    kept: list[_Entity] = []
    for entity in sorted(entities, key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept


def _as_json(entity: _Entity, text: str, strategy: str) -> dict[str, Any]:
    kind = {"entity": entity.label, "index": entity.place} if strategy == "none" else {"entity_group": entity.label}
    start, end = entity.start, entity.end
    return {**kind, "score": entity.score, "word": text[start:end], "start": start, "end": end}
