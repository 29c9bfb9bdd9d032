"""The stretch of a context that answers a question, as transformers 4 finds it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from opweave import Array
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.request import Request
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.scheduling.pipeline import Answers
from opweave_server.tasks import options
from opweave_server.tasks.scores import activated, best_first
from opweave_server.tasks.text.encoder import Window, windows
from opweave_server.tasks.text.offsets import MOST_ALIGNED_BYTES, Span
from opweave_server.tasks.text.task import TextTask
from opweave_server.tasks.text.texts import check_size, listed, one_text

ANSWER_OUTPUTS = ("start_logits", "end_logits")
_USUAL_WINDOW, _USUAL_OVERLAP, MOST_ANSWERS = 384, 128, 100


@dataclass(frozen=True)
class _Search:
    """What a request asks of its answers."""

    count: int
    most_tokens: int
    whole_words: bool
    allows_none: bool


class Answerer(TextTask):
    """A model that gives, for each token, the logits that the answer starts and ends there."""

    name = "question-answering"
    needs_pairs = True

    def describe(self) -> str:
        return f"{self.name}: contexts in windows of {min(self.encoder.most_tokens, _USUAL_WINDOW)} tokens"

    def is_light(self, request: Request) -> bool:
        return False

    def call(self, inputs: Any, parameters: Mapping[str, Any]) -> Job[Any]:
        pairs = list(map(_question_and_context, listed(inputs, "'inputs'") if isinstance(inputs, list) else [inputs]))
        check_size(pairs, MOST_ALIGNED_BYTES)
        search = _Search(
            options.count(parameters, "top_k", 1),
            options.count(parameters, "max_answer_len", 15),
            options.flag(parameters, "align_to_words", True),
            options.flag(parameters, "handle_impossible_answer", False),
        )
        length = options.count(parameters, "max_seq_len", min(self.encoder.most_tokens, _USUAL_WINDOW))
        overlap = options.count(parameters, "doc_stride", min(length // 2, _USUAL_OVERLAP), least=0)
        if length > self.encoder.most_tokens:
            raise BadRequest(f"'max_seq_len' is {length}, and the model takes {self.encoder.most_tokens} tokens")
        if search.count > MOST_ANSWERS:
            raise BadRequest(f"'top_k' is {search.count}, and the limit is {MOST_ANSWERS}")
        located = list(map(self.encoder.located, pairs))
        if not all(places for _, places in located):
            raise BadRequest("'context' gives no tokens")
        cuts = [windows(whole, places, length, overlap) for whole, places in located]
        rows = [each.row for cut in cuts for each in cut]

        def keep(index: int, answers: Answers) -> Array:
            logits = np.array([answers[name] for name in ANSWER_OUTPUTS])
            return logits[:, self.encoder.unpadded(rows[index], logits.shape[1])]

        def finish(kept: list[Array]) -> Any:
            logits, found = iter(kept), []
            for (_, context), (whole, places), cut in zip(pairs, located, cuts, strict=True):
                spans = self.encoder.aligner.spans(context, whole.ids[places.start : places.stop].tolist())
                best = _best_answers(context, spans, cut, [*islice(logits, len(cut))], search)
                found.append(best[0] if len(best) == 1 else best)
            return found if isinstance(inputs, list) else found[0]

        return self.encoder.job(rows, ANSWER_OUTPUTS, keep).then(finish)


def _question_and_context(value: Any) -> tuple[str, str]:
    if not isinstance(value, dict):
        raise BadRequest(f"'inputs' holds {shown(value)} where an object with 'question' and 'context' is due")
    question, context = (one_text(value.get(key), f"'{key}'") for key in ("question", "context"))
    if not question.strip():
        raise BadRequest("'question' is empty")
    return question, context


def _best_answers(
    context: str, spans: Sequence[Span], cut: Sequence[Window], logits: Sequence[Array], search: _Search
) -> list[dict[str, Any]]:
    """Answers with the same text add their scores, within a window and across windows."""
    answers: dict[str, dict[str, Any]] = {}
    no_answer = 1.0
    for (_, tokens, at), both in zip(cut, logits, strict=True):
        # The row's first token stands for "no answer", and takes its share of the softmax.
        starts, ends = activated(np.hstack([both[:, :1], both[:, at : at + len(tokens)]]), "softmax")
        no_answer = min(no_answer, float(starts[0] * ends[0]))
        for first, last, score in _candidates(starts[1:], ends[1:], search):
            first, last = tokens[first], tokens[last]
            while search.whole_words and first > tokens.start and not spans[first].begins_word:
                first -= 1
            while search.whole_words and last + 1 < tokens.stop and not spans[last + 1].begins_word:
                last += 1
            start, end = spans[first].start, spans[last].end
            answer = {"score": 0.0, "start": start, "end": end, "answer": context[start:end]}
            answers.setdefault(context[start:end].lower(), answer)["score"] += score
    empty = [{"score": no_answer, "start": 0, "end": 0, "answer": ""}] if search.allows_none else []
    best = sorted([*answers.values(), *empty], key=lambda answer: -answer["score"])[: search.count]
    # An answer that several windows hold may sum to more than a probability can be.
    return [answer | {"score": min(answer["score"], 1.0)} for answer in best]


def _candidates(starts: Array, ends: Array, search: _Search) -> Iterator[tuple[int, int, float]]:
    """The first and last tokens of the likeliest spans. More are taken if some will turn out to be the same words."""
    reach = min(search.most_tokens, len(ends))
    scores = starts[:, None] * np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, reach - 1)), reach)
    for index in best_first(scores.ravel(), 2 * search.count + 10 if search.whole_words else search.count):
        first, more = divmod(index, reach)
        if first + more < len(ends):
            yield first, first + more, float(scores[first, more])
