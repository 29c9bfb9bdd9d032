"""From texts to the tensors of a model that takes token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from opweave import Array, TensorSpec
from opweave.errors import one_line
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.scheduling.pipeline import Answers
from opweave_server.tasks import options
from opweave_server.tasks.text.offsets import MOST_ALIGNED_BYTES, Aligner
from opweave_server.tasks.text.texts import MOST_TEXTS, Item, check_size

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer, Encoding

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
# A round of a job is about one batch. Larger batches gain nothing on a CPU, and other requests wait for them.
_ROUND_TOKENS, _ROUND_ROWS = 256, 32


class Row(NamedTuple):
    """The tokens of one text, pair or window, without padding."""

    ids: Array
    types: Array

    @classmethod
    def of(cls, encoding: "Encoding") -> "Row":
        return cls(np.from_dlpack(encoding.ids_dlpack), np.from_dlpack(encoding.type_ids_dlpack))


@dataclass(frozen=True)
class Reading:
    """How a request wants its texts read. What it leaves out is up to the model's files."""

    prompt_name: str | None = None
    truncate: bool | None = None
    direction: str = ""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Reading":
        if not isinstance(name := given.get("prompt_name"), str | None):
            raise BadRequest(f"'prompt_name' is {shown(name)}, not a name")
        direction = options.choice(given, "truncation_direction", ["left", "right"], "")
        return cls(name, options.flag(given, "truncate", None), direction)


class Window(NamedTuple):
    """A row that holds one stretch of a long text."""

    row: Row
    tokens: range
    """Which of the text's tokens it holds."""
    at: int
    """Where in the row they start."""


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A model's tokenizer, with the length, the prompts and the padding that its files ask for."""

    tokenizer: "CompiledTokenizer"
    aligner: Aligner
    inputs: Sequence[TensorSpec]
    """`input_ids` comes first."""
    most_tokens: int
    cuts: bool
    """Whether a longer text is cut, rather than refused, if the request does not say."""
    splits_special: bool = False
    """Whether `[SEP]` and its like are ordinary characters where a text holds them."""
    cut_side: str = "right"
    pad_id: int | None = None
    pads_left: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    takes_ids: bool = False
    """Whether a client may send token ids in place of a text."""

    def describe(self) -> str:
        limit = f"cut at {self.most_tokens} tokens" if self.cuts else f"texts over {self.most_tokens} tokens refused"
        return limit + (f", prompt {self.default_prompt!r}" if self.default_prompt else "")

    def prompt(self, reading: Reading) -> str:
        if reading.prompt_name is None:
            return self.default_prompt
        if reading.prompt_name not in self.prompts:
            known = ", ".join(map(repr, self.prompts)) or "none"
            raise BadRequest(f"there is no prompt {shown(reading.prompt_name)}; the model has {known}")
        return self.prompts[reading.prompt_name]

    def may_cut(self, reading: Reading) -> bool:
        return self.cuts if reading.truncate is None else reading.truncate

    def cuts_left(self, reading: Reading) -> bool:
        return (reading.direction or self.cut_side) == "left"

    def rows(self, items: Sequence[Item], reading: Reading, only_first: bool = False) -> list[Row]:
        """A pair that is too long loses tokens from its longer text, or with `only_first` from its first."""
        from tokenizers import Truncation

        if prompt := self.prompt(reading):
            items = [prompt + item if isinstance(item, str) else (prompt + item[0], item[1]) for item in items]
        cuts = self.may_cut(reading)
        side: Literal["left", "right"] = "left" if self.cuts_left(reading) else "right"
        # One token over the limit is enough to tell that a text is too long.
        cut = Truncation(self.most_tokens + (not cuts), "only_first" if only_first else "longest_first", side)
        return self._checked(list(map(Row.of, self.encode(items, truncation=cut))))

    def encode(self, items: Sequence[Item], **settings: Any) -> list["Encoding"]:
        check_size(items)
        try:
            return self.tokenizer.encode_batch(items, encode_special_tokens=self.splits_special, **settings)
        except ValueError as error:
            raise BadRequest(f"a text cannot be tokenised: {one_line(error)}") from None

    def shortened(self, texts: Sequence[str], most_tokens: int) -> list[str]:
        """Each text up to the end of its first tokens."""
        if most_tokens >= self.most_tokens:
            return list(texts)
        check_size(texts, MOST_ALIGNED_BYTES)
        return [
            text[: self.aligner.spans(text, tokens.ids[:most_tokens])[-1].end] if len(tokens) > most_tokens else text
            for text, tokens in zip(texts, self.encode(texts, add_special_tokens=False), strict=True)
        ]

    def rows_of_ids(self, lists: Sequence[Any]) -> list[Row]:
        """The ids are used as they are, with no prompt or special token added."""
        if not self.takes_ids:
            raise BadRequest(
                "the request holds token ids, and ids from another vocabulary would give wrong vectors. Send text "
                "(with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False). If the ids are from this "
                "model's own tokenizer, set its parameter text_token_ids to true"
            )
        if any(isinstance(ids, list) and len(ids) > self.most_tokens for ids in lists):
            raise BadRequest(f"a list of token ids is longer than the model's limit of {self.most_tokens}")
        return self._checked([Row(np.array(self.known_ids(ids), np.int64), np.zeros(len(ids), int)) for ids in lists])

    def known_ids(self, ids: Any) -> list[int]:
        size = self.tokenizer.get_vocab_size()
        if not isinstance(ids, list) or not all(type(each) is int and 0 <= each < size for each in ids):
            raise BadRequest(f"{shown(ids)} is not a list of token ids from 0 to {size - 1}")
        return ids

    def _checked(self, rows: list[Row]) -> list[Row]:
        for index, row in enumerate(rows):
            if not len(row.ids):
                raise BadRequest(f"text {index} gives no tokens")
            if len(row.ids) > self.most_tokens:
                raise self.too_long(index)
        return rows

    def too_long(self, index: int) -> BadRequest:
        return BadRequest(
            f"text {index} is longer than the model's limit of {self.most_tokens} tokens. To have it cut, "
            + ("leave out 'truncate'" if self.cuts else "send 'truncate': true, or set the parameter text_max_tokens")
        )

    def located(self, item: Item) -> tuple[Row, range]:
        """The uncut row, and the places in it of the tokens of the text, or of a pair's second text."""
        whole = Row.of(*self.encode([item]))
        bare = Row.of(*self.encode([item if isinstance(item, str) else item[1]], add_special_tokens=False)).ids
        if not len(bare):
            return whole, range(0)
        for start in reversed(range(len(whole.ids) - len(bare) + 1)):
            if np.array_equal(whole.ids[start : start + len(bare)], bare):
                return whole, range(start, start + len(bare))
        raise BadRequest("the model's tokenizer reads a text differently on its own than in a pair")

    def tensors(self, rows: Sequence[Row]) -> dict[str, Array]:
        """The rows as one batch, padded to the longest, or to the length that the model fixes."""
        length = self._shape[1] or max([len(row.ids) for row in rows])
        if len(rows) == 1 and len(rows[0].ids) == length:
            ids, mask, types = rows[0].ids[None], np.ones((1, length), np.int64), rows[0].types[None]
        else:
            ids, mask, types = self._padded(rows, length)
        arrays = {IDS: ids, MASK: mask, TYPES: types}
        return {spec.name: arrays[spec.name].astype(spec.dtype, copy=False) for spec in self.inputs}

    def _padded(self, rows: Sequence[Row], length: int) -> Array:
        """The ids, the mask and the types."""
        if self.pad_id is None and any(len(row.ids) < length for row in rows):
            raise BadRequest(f"the model has no {MASK} and its files name no padding token, so texts cannot be padded")
        ids, mask, types = padded = np.zeros((3, len(rows), length), np.int64)
        ids[:] = self.pad_id or 0
        for index, row in enumerate(rows):
            place = index, self.unpadded(row, length)
            ids[place], mask[place], types[place] = row.ids, 1, row.types
        return padded

    def unpadded(self, row: Row, length: int) -> slice:
        """Where a row's own tokens are, on an axis of this length."""
        return slice(length - len(row.ids), length) if self.pads_left else slice(len(row.ids))

    def job(self, rows: Sequence[Row], outputs: Sequence[str], keep: Callable[[int, Answers], Any]) -> Job[list[Any]]:
        """Runs each row as a request of its own, so that the queue batches it with rows of a similar length.

        `keep` gets a row's index and its answers, without the batch axis. The result is what it returns for each row.
        """
        if len(rows) > MOST_TEXTS:
            raise BadRequest(f"the request needs {len(rows)} runs of the model, and the limit is {MOST_TEXTS}")
        parts = [self.tensors([row] * (self._shape[0] or 1)) for row in rows]
        return Job(
            parts,
            outputs,
            list,
            lambda index, answers: keep(index, {name: answers[name][0] for name in outputs}),
            _rounds([part[IDS].size for part in parts]),
            sum(len(row.ids) for row in rows),
        )

    @cached_property
    def _shape(self) -> tuple[int | None, ...]:
        """The numbers of rows and of tokens, where the model fixes them."""
        return self.inputs[0].shape or (None, None)


def windows(whole: Row, text: range, length: int, overlap: int) -> list[Window]:
    """Rows of up to `length` tokens that each have all of `whole` but for the `text`, and one stretch of that."""
    if len(whole.ids) <= length:
        return [Window(whole, range(len(text)), text.start)]
    room = length - (len(whole.ids) - len(text))
    if room <= overlap:
        raise BadRequest(
            f"a window has room for {max(room, 0)} tokens of the text, so they cannot overlap by {overlap}"
        )
    starts = range(0, len(text) - overlap, room - overlap)
    if len(starts) > MOST_TEXTS:
        raise BadRequest(f"the text needs {len(starts)} windows, and the limit is {MOST_TEXTS}")
    return [window(whole, text, range(len(text))[start : start + room]) for start in starts]


def window(whole: Row, text: range, tokens: range) -> Window:
    kept = np.r_[: text.start, text.start + tokens.start : text.start + tokens.stop, text.stop : len(whole.ids)]
    return Window(Row(whole.ids[kept], whole.types[kept]), tokens, text.start)


def _rounds(lengths: Sequence[int]) -> list[list[int]]:
    """The indexes by length, so that little is padded."""
    rounds: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not rounds or tokens + lengths[index] > _ROUND_TOKENS or len(rounds[-1]) == _ROUND_ROWS:
            rounds.append([])
            tokens = 0
        rounds[-1].append(index)
        tokens += lengths[index]
    return rounds
