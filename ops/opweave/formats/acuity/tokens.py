"""C source as tokens, after as much preprocessing as generated code needs."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from opweave.errors import ModelError
from opweave.formats import folders

_TOKEN = re.compile(
    r"""(?P<blank>[ \t\f\v]+|\\[ \t]*\n|/\*.*?\*/|//(?:\\\n|[^\n])*)
    |"(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    |\.?\d(?:[eEpP][+-]|[\w.])* | \w+
    |/\* | -> | \+\+ | -- | && | \|\| | << | >> | [-+*/%&|^<>=!]= | .""",
    re.VERBOSE | re.DOTALL,
)
MOST_EXPANDED_TOKENS = 1_000_000


class Token(NamedTuple):
    text: str
    file: str
    line: int

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.where}: {problem}")


def beside(file: Path, name: str) -> Path | None:
    """A file in the same folder, in whatever letter case."""
    if (exact := file.parent / Path(name).name).is_file():
        return folders.inside(exact, file)
    alike = (path for path in sorted(file.parent.iterdir()) if path.name.lower() == name.lower())
    return next((folders.inside(path, file) for path in alike), None)


def _lines(file: Path) -> Iterator[list[Token]]:
    """Logical lines. A comment or a backslash may carry one across several lines of the file."""
    line, tokens = 1, list[Token]()
    for match in _TOKEN.finditer(file.read_text("utf-8-sig", errors="replace") + "\n"):
        text = match[0]
        if text == "\0":
            raise Token(text, file.name, line).error("it holds a NUL, as UTF-16 does; save the file as UTF-8")
        if text == "/*":
            raise Token(text, file.name, line).error("a comment never ends")
        if text == "\n" and tokens:
            yield tokens
            tokens = []
        elif text != "\n" and not match["blank"]:
            # A macro has parameters only if no space comes before the bracket.
            glued = len(tokens) == 3 and tokens[1].text == "define" and not match.string[match.start() - 1].isspace()
            tokens.append(Token("((" if glued and text == "(" else text, file.name, line))
        line += text.count("\n")


class Preprocessor:
    """A C preprocessor for macros without parameters. Those with parameters stay calls, which are known by name."""

    def __init__(self, holds: Callable[[Sequence[Token]], bool]) -> None:
        self.macros: dict[str, list[Token] | None] = {}
        self._holds = holds
        self._seen: set[Path] = set()
        self._expanded = 0

    def read(self, file: Path) -> list[Token]:
        if file in self._seen:
            return []
        self._seen.add(file)
        result: list[Token] = []
        # For each open #if: where it is, whether this branch counts, and whether an earlier one did.
        branches: list[tuple[Token, bool, bool]] = []
        for line in _lines(file):
            directive = line[1].text if line[0].text == "#" and len(line) > 1 else None
            if directive in ("elif", "else", "endif"):
                if not branches:
                    raise line[0].error(f"#{directive} has no #if")
                start, _, done = branches.pop()
                if directive != "endif":
                    counts = not done and (directive == "else" or self._condition(line))
                    branches.append((start, counts, done or counts))
            elif directive in ("if", "ifdef", "ifndef"):
                skipped = bool(branches) and not branches[-1][1]
                counts = not skipped and self._condition(line)
                branches.append((line[0], counts, counts or skipped))
            elif not branches or branches[-1][1]:
                result += self._directive(file, line) if directive else self.expanded(line)
        if branches:
            raise branches[-1][0].error("#if has no #endif")
        return result

    def _directive(self, file: Path, line: list[Token]) -> list[Token]:
        directive, name = line[1].text, line[2].text if len(line) > 2 else ""
        if directive == "define":
            self.macros[name] = None if line[3:] and line[3].text == "((" else line[3:]
        elif directive == "undef":
            self.macros.pop(name, None)
        elif directive == "include":
            # The toolkit's own headers only declare things.
            if name.startswith('"') and not name.lower().endswith('.h"'):
                raise line[0].error(f"it includes {name}, which is not a header")
        elif directive != "pragma":
            raise line[0].error(f"#{directive} is not understood")
        return []

    def _condition(self, line: list[Token]) -> bool:
        if len(line) < 3:
            raise line[0].error("a condition is missing")
        if line[1].text in ("ifdef", "ifndef"):
            return (line[2].text in self.macros) == (line[1].text == "ifdef")
        text = " ".join(token.text for token in line[2:])
        text = re.sub(r"defined (?:\( (\w+) \)|(\w+))", lambda m: str(int((m[1] or m[2]) in self.macros)), text)
        tokens = self.expanded([line[0]._replace(text=word) for word in text.split()])
        known = ("TRUE", "FALSE")
        return self._holds(
            [t._replace(text="0") if t.text.isidentifier() and t.text not in known else t for t in tokens]
        )

    def expanded(self, tokens: Sequence[Token], active: tuple[str, ...] = ()) -> list[Token]:
        result = []
        for token in tokens:
            if (body := self.macros.get(token.text)) is None or token.text in active:
                result.append(token)
                continue
            self._expanded += len(body) + 1
            if self._expanded > MOST_EXPANDED_TOKENS:
                raise token.error(f"its macros expand past the limit of {MOST_EXPANDED_TOKENS} tokens")
            result += self.expanded([Token(each.text, token.file, token.line) for each in body], (*active, token.text))
        return result


class Cursor:
    """A position in a list of tokens, for the parsers."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self._tokens, self._at = tokens, 0

    @property
    def token(self) -> Token:
        """The next token, or the last one if the input has ended."""
        return self._tokens[min(self._at, len(self._tokens) - 1)]

    def peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead].text if self._at + ahead < len(self._tokens) else ""

    def next(self) -> Token:
        if not self.peek():
            raise self.token.error("it ends too early")
        self._at += 1
        return self._tokens[self._at - 1]

    def take(self, text: str) -> bool:
        found = self.peek() == text
        self._at += found
        return found

    def expect(self, text: str) -> None:
        if not self.take(text):
            raise self.token.error(f"expected '{text}', and found '{self.peek() or 'the end'}'")

    def until(self, *ends: str) -> list[Token]:
        """The tokens before the next of `ends` that is outside all brackets."""
        start, depth = self._at, 0
        while depth or self.peek() not in ends:
            text = self.next().text
            depth += (text in ("(", "[", "{")) - (text in (")", "]", "}"))
            if depth < 0:
                raise self._tokens[start].error(f"'{text}' comes before the '{ends[0]}' that ends this")
        return list(self._tokens[start : self._at])

    def enclosed(self, opening: str, closing: str) -> list[Token]:
        self.expect(opening)
        inside = self.until(closing)
        self.next()
        return inside
