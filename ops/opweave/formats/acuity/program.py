"""Follows the statements that build a graph, as they would go with no environment variable set and nothing failing.

Nothing is compiled or run. A statement on that path is understood, is known to be harmless, or is an error.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweave.errors import ModelError, one_line
from opweave.formats.acuity.expressions import (
    MOST_UNSET_ENTRIES,
    Expression,
    Fields,
    Place,
    is_type,
    split_list,
    value_of,
)
from opweave.formats.acuity.tokens import Cursor, Token

_HARMLESS: dict[str, Any] = {
    # These cannot change the graph, so their arguments are not even looked at.
    **dict.fromkeys(("VSILOGE", "VSILOGW", "VSILOGI", "VSILOGD", "printf", "fprintf", "fclose", "free"), 0),
    **dict.fromkeys(("TEST_CHECK_STATUS", "TEST_CHECK_PTR", "VSI_UNREFERENCED", "vsi_nn_Free"), 0),
    **dict.fromkeys(("getenv", "vsi_nn_GetRunTimeVariable", "strstr", "strcmp", "atoi"), 0),
    **dict.fromkeys(("vsi_nn_SetupGraph", "vsi_nn_VerifyGraph", "vsi_nn_DumpGraphToJson", "vsi_nn_PrintGraph"), 0),
    **dict.fromkeys(("vsi_nn_SetGraphFastMode", "vsi_nn_SetTensorIsScalar", "vsi_nn_SetTensorIsSparsity"), 0),
    **dict.fromkeys(("fopen", "vsi_nn_CreateContext"), 1),
}
_ASSIGNABLE = re.compile(
    r"\w+(\[\])?"
    r"|\w+(\[\])?\.(uid|nn_param\.\w+\..+|vx_param\.\w+|(input|output)\.tensors\[\])"
    r"|\w+\.(size\[\]|dim_num|vtl|is_const|is_created_from_handle|high_precision)"
    r"|\w+\.dtype\.(fmt|vx_type|qnt_type|fl|scale|zero_point|scales|scale_dim|channel_dim|zero_points|zero_points_dim)"
)
Call = Callable[..., Any]
"""A C function as we imitate it. It takes the token of its name, then each argument as a value or a Place."""


@dataclass(frozen=True)
class Function:
    parameters: Sequence[str]
    body: Sequence[Token]


class _Return(Exception):
    pass


class Program:
    """An interpreter for the small part of C that Acuity's generated code uses."""

    def __init__(self, calls: Mapping[str, Call]) -> None:
        self.functions: dict[str, Function] = {}
        self._calls = calls
        self._globals = self._variables = Fields()
        self._called: set[str] = set()

    def define(self, tokens: Sequence[Token]) -> None:
        """Take in a file's functions and its global arrays."""
        cursor = Cursor(tokens)
        while cursor.peek():
            head = cursor.until(";", "{", "=")
            if cursor.peek() == "{":
                texts = [token.text for token in head]
                if texts[-1:] != [")"] or texts[0] == "(":
                    raise cursor.token.error("this is neither a function nor an array")
                opening = texts.index("(")
                names = [_declared_name(part).text for part in split_list(head[opening + 1 : -1]) if part]
                self.functions[texts[opening - 1]] = Function(names, cursor.enclosed("{", "}"))
            elif cursor.peek() == "=":
                self._simple(head + cursor.until(";"))
            else:
                cursor.next()

    def run(self, name: str, arguments: Sequence[Any] = ()) -> Any:
        """Carry out a function of the C source. Parameters that get no argument are null."""
        function, outer = self.functions[name], self._variables
        if name in self._called:
            raise ValueError(f"{name} calls itself, or is called twice")
        given = dict(zip(function.parameters, arguments, strict=False))
        self._variables = Fields(self._globals | dict.fromkeys(function.parameters, 0) | given)
        self._called.add(name)
        try:
            self._block(function.body)
        except _Return as returned:
            return returned.args[0]
        finally:
            self._variables = outer
        return 0

    def holds(self, condition: Sequence[Token]) -> bool:
        return bool(self._located(condition[0], lambda: value_of(self._evaluate(condition))))

    def _block(self, tokens: Sequence[Token]) -> None:
        cursor = Cursor(tokens)
        while cursor.peek():
            self._statement(cursor, live=True)

    def _statement(self, cursor: Cursor, live: bool) -> None:
        """Parse one statement, and carry it out if it is `live`, that is, on the path that is taken."""
        first = cursor.token
        if cursor.peek() == "{":
            body = cursor.enclosed("{", "}")
            self._block(body if live else [])
        elif cursor.take("if"):
            condition = cursor.enclosed("(", ")")
            taken = live and self.holds(condition or [first])
            self._statement(cursor, taken)
            if cursor.take("else"):
                self._statement(cursor, live and not taken)
        elif cursor.peek() in ("for", "while"):
            cursor.next()
            parts = split_list(cursor.enclosed("(", ")"), ";")
            start, condition = parts[:2] if len(parts) > 1 else ([], parts[0] if parts else [])
            if live:
                self._simple(start)
                if not condition or self.holds(condition):
                    raise first.error("a loop is not understood, and could change the graph")
            self._statement(cursor, live=False)
        elif cursor.peek(1) == ":":
            cursor.next()
            cursor.next()
        else:
            tokens = cursor.until(";")
            cursor.next()
            self._simple(tokens if live else [])

    def _simple(self, tokens: Sequence[Token]) -> None:
        if tokens:
            self._located(tokens[0], lambda: self._act(tokens))

    def _located(self, token: Token, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (ModelError, _Return):
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise token.error(one_line(error)) from error

    def _act(self, tokens: Sequence[Token]) -> None:
        word = tokens[0].text
        if word == "return":
            raise _Return(value_of(self._evaluate(tokens[1:])) if tokens[1:] else 0)
        if word in ("goto", "do", "switch", "break", "continue"):
            raise ValueError(f"'{word}' is not understood, and could change the graph")
        if is_type(word):
            for part in split_list(tokens):
                self._declare(word if word not in ("static", "const") else " ".join(t.text for t in tokens[:4]), part)
        elif len(sides := split_list(tokens, "=")) == 2:
            assign(self._evaluate(sides[0]), value_of(self._evaluate(sides[1])))
        else:
            self._evaluate(tokens)

    def _declare(self, kind: str, tokens: Sequence[Token]) -> None:
        target, *initial = split_list(tokens, "=")
        name = _declared_name(target)
        self._variables[name.text] = value = value_of(self._evaluate(initial[0])) if initial else Fields()
        bounds = Cursor(target[target.index(name) + 1 :] or [name])
        if isinstance(value, list) and "attr_t" in kind:
            self._variables[name.text] = Fields()
        elif isinstance(value, list) and bounds.peek() == "[":
            length = bounds.enclosed("[", "]")
            value += [0] * (min(value_of(self._evaluate(length)) - len(value), MOST_UNSET_ENTRIES) if length else 0)
            value[:] = map(float, value) if "float" in kind else value

    def _evaluate(self, tokens: Sequence[Token]) -> Any:
        return Expression(tokens, self._variables, self._call).whole()

    def _call(self, name: Token, arguments: list[list[Token]]) -> Any:
        if name.text in _HARMLESS or re.fullmatch(r"vnn_Release\w+QuantParams", name.text):
            return _HARMLESS.get(name.text, 0)
        if name.text in self._calls:
            return self._calls[name.text](name, *map(self._evaluate, arguments))
        if name.text in self.functions and name.text.startswith("vnn_Create"):
            given = map(self._evaluate, arguments)
            return self.run(name.text, [a.owner[a.key] if isinstance(a, Place) else a for a in given])
        if re.fullmatch(r"vnn_Create\w+Tensor", name.text):
            raise ValueError(f"{name.text} is not defined; keep {name.file[:-2]}_tensor.c beside this file")
        raise ValueError(f"{name.text}() is not understood, and could change the graph")


def assign(place: Any, value: Any) -> None:
    if not isinstance(place, Place) or not _ASSIGNABLE.fullmatch(place.path):
        target = place.path if isinstance(place, Place) else "that"
        raise ValueError(f"an assignment to {target} is not understood, and could change the graph")
    place.owner[place.key] = value


def _declared_name(tokens: Sequence[Token]) -> Token:
    before_bounds = tokens[: next((at for at, token in enumerate(tokens) if token.text == "["), len(tokens))]
    return before_bounds[-1]
