"""Lets a model that takes token ids take `text` too, and give one `embedding` for each text."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opweave import TensorSpec
from opweave.errors import one_line
from opweave.graph.types import Array
from opweave_server.protocol.binary import as_bytes
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import RequestedOutput, Signature, TensorInfo
from opweave_server.scheduling.middleware.preparing import Preparing
from opweave_server.scheduling.pipeline import Answers, Layer, Stage
from opweave_server.scheduling.policy import Policy
from opweave_server.workers.pool import Workers

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

TEXT, EMBEDDING, IDS, MASK = "text", "embedding", "input_ids", "attention_mask"
TOKEN_FIELDS = {IDS: "ids", MASK: "attention_mask", "token_type_ids": "type_ids"}
MOST_TEXTS, MOST_TEXT_BYTES = 1024, 16 << 20
_DEFAULT_MOST_TOKENS = 512
_LEAST_NORM = 1e-12


@dataclass(frozen=True)
class Tokenizing:
    file: Path
    inputs: Sequence[TensorSpec]
    most_tokens: int | None

    @cached_property
    def tokenizer(self) -> "CompiledTokenizer":
        """Made when it is first needed, so that a model whose clients send ids never pays for it."""
        try:
            return self._compiled()
        except ImportError:
            raise BadRequest(f"input '{TEXT}' needs a tokenizer: pip install \".[tokenizers]\"") from None
        except Exception as error:
            raise BadRequest(f"input '{TEXT}' needs {self.file.name}, which is not valid: {one_line(error)}") from None

    def _compiled(self) -> "CompiledTokenizer":
        from tokenizers import Padding, Tokenizer, Truncation

        tokenizer = Tokenizer.from_str(self.file.read_text("utf-8-sig"))
        fixed = (self.inputs[0].shape or (None, None))[1]
        cut, pad = tokenizer.truncation or Truncation(fixed or _DEFAULT_MOST_TOKENS), tokenizer.padding or Padding()
        most = self.most_tokens or fixed or cut.max_length
        tokenizer.truncation = Truncation(min(most, fixed or most), direction=cut.direction)
        # Files often pad every text to the limit, which would only waste time.
        tokenizer.padding = Padding(pad.direction, pad.pad_id, pad.pad_type_id, pad.pad_token, length=fixed)
        return tokenizer.compile()

    def __call__(self, inputs: Answers) -> dict[str, Array]:
        if not 0 < inputs[TEXT].size <= MOST_TEXTS:
            raise BadRequest(f"input '{TEXT}' has {inputs[TEXT].size} texts, not from 1 to {MOST_TEXTS}")
        texts = list(map(as_bytes, inputs[TEXT].flat))
        if sum(map(len, texts)) > MOST_TEXT_BYTES:
            raise BadRequest(f"input '{TEXT}' has more than {MOST_TEXT_BYTES} bytes")
        try:
            encodings = self.tokenizer.encode_batch([text.decode() for text in texts])
        except UnicodeDecodeError:
            raise BadRequest(f"input '{TEXT}' is not UTF-8") from None
        except ValueError as error:
            raise BadRequest(f"input '{TEXT}' cannot be tokenised: {one_line(error)}") from None
        arrays = {s.name: np.array([getattr(e, TOKEN_FIELDS[s.name]) for e in encodings], s.dtype) for s in self.inputs}
        if not arrays[IDS].size:
            raise BadRequest(f"input '{TEXT}' gives no tokens")
        if not self.inputs[0].fits(arrays[IDS].shape):
            raise BadRequest(f"input '{TEXT}' has {len(texts)} texts, and the model takes {self.inputs[0].shape}")
        if MASK not in arrays and not all(all(each.attention_mask) for each in encodings) and len(texts) > 1:
            raise BadRequest(f"the model has no {MASK}, so texts of different lengths need a request each")
        return arrays


@dataclass(frozen=True)
class Pooling:
    source: TensorInfo
    """An output [texts, tokens, features]."""
    mean: bool
    """Or else the first token's."""
    normalize: bool

    @cached_property
    def tensor(self) -> TensorInfo:
        return TensorInfo(EMBEDDING, "FP32", (None, self.source.shape[-1] if self.source.shape else None))

    def __call__(self, tokens: Array, mask: Array | None) -> Array:
        weights = np.ones(tokens.shape[:2], np.float32) if mask is None else (mask != 0).astype(np.float32)
        if self.mean:
            pooled = (weights[:, None] @ tokens)[:, 0] / np.maximum(weights.sum(axis=1, keepdims=True), 1)
        else:
            pooled = tokens[np.arange(len(tokens)), weights.argmax(axis=1)].astype(np.float32)
        if self.normalize:
            pooled = pooled / np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), _LEAST_NORM)
        return np.asarray(pooled, np.float32)


@dataclass(eq=False)
class TextSignature(Signature):
    """It takes `text` and gives `embedding` without listing them.

    Metadata cannot mark an input as optional, so clients that send all that it lists would send both kinds.
    """

    pooling: Pooling | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._inputs[TEXT] = TensorInfo(TEXT, "BYTES", None)
        if self.pooling:
            self._outputs[EMBEDDING] = self.pooling.tensor

    def check_complete(self, inputs: Collection[str]) -> None:
        if TEXT not in inputs:
            super().check_complete(inputs)

    def check_together(self, inputs: Mapping[str, Array]) -> None:
        if TEXT not in inputs:
            super().check_together(inputs)
        elif len(inputs) > 1:
            raise BadRequest(f"input '{TEXT}' takes the place of all other inputs of model '{self.name}'")


class Text(Preparing):
    def __init__(
        self, inner: Stage, tokenize: Tokenizing, pooling: Pooling | None, policy: Policy, workers: Workers
    ) -> None:
        super().__init__(inner, tokenize, policy, workers)
        self._pooling = pooling
        self._asked: dict[Request, Sequence[RequestedOutput]] = {}

    def start(self, request: Request) -> None:
        has_text, pooling = TEXT in request.inputs, self._pooling
        if pooling:
            asked = request.wanted
            if asked is self.pipeline.signature.all_outputs(asked[0].binary):
                asked = [RequestedOutput(pooling.tensor, EMBEDDING, asked[0].binary)] if has_text else ()
            if any(wanted.tensor is pooling.tensor for wanted in asked):
                self._asked[request] = asked
                request.wanted = [
                    RequestedOutput(pooling.source, "") if w.tensor is pooling.tensor else w for w in asked
                ]
        if has_text:
            super().start(request)
        else:
            Layer.start(self, request)

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        if request not in self._asked:
            return super().succeed(request, answers, started, computed)
        request.wanted = self._asked.pop(request)

        def finish(outcome: Answers | Exception) -> None:
            if isinstance(outcome, Exception):
                return self.fail(request, outcome)
            return self.succeed(request, outcome, started, computed)

        return self._workers.run(partial(self._pooled, answers or {}, request.inputs), finish)

    def fail(self, request: Request, error: Exception) -> None:
        self._asked.pop(request, None)
        super().fail(request, error)

    def _pooled(self, answers: Answers, inputs: Mapping[str, Array]) -> Answers | Exception:
        assert self._pooling
        try:
            return {**answers, EMBEDDING: self._pooling(answers[self._pooling.source.name], inputs.get(MASK))}
        except Exception as error:
            return error
