"""Finds which characters of a text each token came from. The `tokenizers` library only gives the tokens."""

import re
import string
import unicodedata
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

MOST_ALIGNED_BYTES = 1 << 20
"""Aligning is Python's work, so the tasks that need it take less text than the others."""

_SENTENCEPIECE_SPACE = "▁"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BLANKS = re.compile(rb"\s*")
# How a byte-level tokenizer splits words: English contractions, and runs of letters, of digits or of other signs.
_BYTE_LEVEL_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")
# A normaliser may rewrite several characters as one. The next token is then looked for this many bytes further on.
_LOOKAHEAD = 16
# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


class Span(NamedTuple):
    """A token's characters in the text, without the space before them."""

    start: int
    end: int
    begins_word: bool


@dataclass(frozen=True, kw_only=True)
class Aligner:
    """Normalises a text character by character, and then walks through the result and the tokens side by side."""

    tokenizer: "CompiledTokenizer"
    normalize: Callable[[str], bytes]
    """The tokenizer's own normaliser."""
    unknown_id: int | None
    subword_prefix: str = ""
    """What marks a token that continues a word, as `##` does in WordPiece."""
    word_suffix: str = ""
    byte_level: bool = False
    whole_words: bool = False
    """Whether every token is a word."""

    def spans(self, text: str, ids: Sequence[int]) -> list[Span]:
        """`ids` are the text's first tokens, without the special ones around them."""
        normal, starts, ends = self._normalized(text)
        tokens, added = self.tokenizer.decode_tokens(ids), self.tokenizer.added_tokens
        pieces = [
            self._normalized(token)[0].strip() if number in added else self._bytes(token)
            for number, token in zip(ids, tokens, strict=True)
        ]
        word_starts = {word.start() for word in _BYTE_LEVEL_WORD.finditer(text)} if self.byte_level else set()
        special = added.keys() - {self.unknown_id}
        spans: list[Span] = []
        at = 0
        for index, piece in enumerate(pieces):
            core = piece.lstrip(b" ")
            if self.byte_level and normal.startswith(piece, at):
                first, at = at + len(piece) - len(core), at + len(piece)
            else:
                first = _after_blanks(normal, at)
                if ids[index] == self.unknown_id and not normal.startswith(core, first):
                    at = self._end_of_unknown(normal, first, b"".join(pieces[index + 1 : index + 2]))
                elif (found := normal.find(core, first, first + len(core) + _LOOKAHEAD)) >= 0:
                    first, at = found, found + len(core)
                else:
                    at = first
            start = starts[first]
            # SentencePiece's lone space goes with the character that it was put before.
            end = ends[at - 1] if at > first else start if self.byte_level else ends[first]
            if self.subword_prefix:
                begins = not tokens[index].startswith(self.subword_prefix)
            elif not spans or self.whole_words or not special.isdisjoint(ids[index - 1 : index + 1]):
                begins = True
            elif self.byte_level:
                begins = start - (len(piece) - len(core)) in word_starts and start >= spans[-1].end
            else:
                begins = core != piece
            spans.append(Span(start, end, begins))
        return spans

    def _normalized(self, text: str) -> tuple[bytes, Sequence[int], Sequence[int]]:
        """The normalised text, and where the characters of each of its bytes start and end, and then the text's end."""
        normalize = cache(lambda part: self.normalize(part).replace(_SENTENCEPIECE_SPACE.encode(), b" "))
        normal, starts, ends = bytearray(), array("i"), array("i")
        for start, end in _clusters(text):
            parts = [(normalize(text[place]), place, place + 1) for place in range(start, end)]
            if end - start > 1 and (joined := normalize(text[start:end])) != b"".join(part for part, _, _ in parts):
                parts = [(joined, start, end)]
            for part, first, last in parts:
                normal += part
                starts.extend([first] * len(part))
                ends.extend([last] * len(part))
        starts.append(len(text))
        ends.append(len(text))
        return bytes(normal), starts, ends

    def _bytes(self, token: str) -> bytes:
        if self.byte_level:
            return bytes(_BYTE_OF.get(character, 0) for character in token)
        if escaped := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(escaped[1])
        bare = token.removeprefix(self.subword_prefix).removesuffix(self.word_suffix) or token
        return bare.replace(_SENTENCEPIECE_SPACE, " ").encode()

    def _end_of_unknown(self, normal: bytes, at: int, next_piece: bytes) -> int:
        """WordPiece gives up on a whole word, and other models on the characters up to the next known one."""
        first = at
        while at < len(normal):
            character = normal[at : at + 4].decode(errors="ignore")[:1] or " "
            splits = character in string.punctuation or unicodedata.category(character).startswith("P")
            if self.subword_prefix and splits:
                return at if at > first else at + len(character.encode())
            is_next = not self.subword_prefix and next_piece and normal.startswith(next_piece, at)
            if at > first and (character.isspace() or is_next):
                break
            at += len(character.encode())
        return at


def _after_blanks(normal: bytes, at: int) -> int:
    while True:
        blanks = _BLANKS.match(normal, at)
        at = blanks.end() if blanks else at
        character = normal[at : at + 3].decode(errors="ignore")[:1]
        if not (character.isspace() and normal.startswith(character.encode(), at)):
            return at
        at += len(character.encode())


def _clusters(text: str) -> Iterator[tuple[int, int]]:
    """Each character with the marks that follow it, since a normaliser may compose them into one."""
    start = 0
    for place, character in enumerate(text[1:], 1):
        # Korean vowels and final consonants compose too, and so do the half-width voicing marks of Japanese.
        composes = "\u1160" <= character <= "\u11ff" or character in "\uff9e\uff9f"
        if not (composes or unicodedata.category(character).startswith("M")):
            yield start, place
            start = place
    if text:
        yield start, len(text)
