"""The values of C expressions: numbers, enumerators as their names, arrays as lists, raw memory as bytes."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweave.formats.acuity.tokens import Cursor, Token

_TYPE_WORD = re.compile(
    r"static|const|unsigned|signed|struct|void|char|short|int|long|float|double|FILE|\w+_[te]|vsi_(bool|status|enum)"
    r"|vx_(u?int\d+|float\d+|bool|enum|size)"
)
_CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(("NULL", "FALSE", "false", "vx_false_e", "VSI_SUCCESS", "VSI_NN_DIM_AUTO", "stderr"), 0),
    **dict.fromkeys(("TRUE", "true", "vx_true_e"), 1),
    "VSI_FAILURE": -1,
    "VSI_NN_MAX_DIM_NUM": 8,
    "VSI_NN_FLOAT32_INF": 0x7F800000,
    "INFINITY": float("inf"),
    "FLT_MAX": float(np.finfo(np.float32).max),
}
MOST_UNSET_ENTRIES = 4096
"""C fills the entries of an array that its text leaves out with 0."""
_ITEMS = {"float": "<f4", "int": "<i4", "int32_t": "<i4", "uint32_t": "<u4", "int64_t": "<i8", "int8_t": "i1"}


def _divide(a: Any, b: Any) -> Any:
    return int(a / b) if isinstance(a, int) and isinstance(b, int) else a / b


_LEVELS: Sequence[dict[str, Callable[[Any, Any], Any]]] = (
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << min(b, 64), ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide},
)
_BINARY = {text: (level, function) for level, table in enumerate(_LEVELS) for text, function in table.items()}


class Fields(dict[Any, Any]):
    """A struct or an array that is filled in by assignments. A part appears when it is first mentioned."""

    def __bool__(self) -> bool:
        return True

    def __missing__(self, key: Any) -> "Fields":
        self[key] = part = Fields()
        return part


@dataclass(frozen=True)
class Place:
    """What can be assigned to. The path has its indices left out, as in `node[].input.tensors[]`."""

    owner: Any
    key: Any
    path: str


def is_type(word: str) -> bool:
    return _TYPE_WORD.fullmatch(word) is not None


def value_of(item: Any) -> Any:
    if not isinstance(item, Place):
        return item
    if isinstance(item.owner, dict) and item.key not in item.owner:
        raise ValueError(f"{item.path} is read, and is not set")
    return item.owner[item.key]


def as_memory(value: Any) -> bytes:
    numbers = value if isinstance(value, list) else [value]
    return np.array(numbers).astype("<f4" if any(isinstance(n, float) for n in numbers) else "<i4").tobytes()


def _number(text: str) -> int | float:
    if whole := re.fullmatch(r"(0[xX][\da-fA-F]+|\d+)[uUlL]*", text):
        return int(whole[1], 16 if "x" in text.lower() else 8 if text.startswith("0") else 10)
    return float(text.rstrip("fFlL"))


def _cast(words: Sequence[str], value: Any) -> Any:
    if "*" in words:
        item = next((_ITEMS[word] for word in words if word in _ITEMS), None)
        return np.frombuffer(value, item).tolist() if item and isinstance(value, bytes) else value
    if isinstance(value, int | float):
        return float(value) if any("float" in word or word == "double" for word in words) else int(value)
    return value


class Expression:
    """Evaluates as it parses, so both sides of && and || are worked out."""

    def __init__(self, tokens: Sequence[Token], variables: Fields, call: Callable[[Token, list[list[Token]]], Any]):
        self._cursor, self._variables, self._call = Cursor(tokens), variables, call

    def whole(self) -> Any:
        """A value or a Place."""
        result = self._binary(0)
        if rest := self._cursor.peek():
            raise ValueError(f"'{rest}' is not understood here")
        return result

    def _binary(self, least: int) -> Any:
        left = self._unary()
        while (found := _BINARY.get(self._cursor.peek())) and found[0] >= least:
            sign = self._cursor.next().text
            pair = value_of(left), value_of(self._binary(found[0] + 1))
            if sign not in ("||", "&&", "==", "!=") and not all(isinstance(each, int | float) for each in pair):
                raise ValueError(f"'{sign}' is only understood between numbers")
            left = found[1](*pair)
            if isinstance(left, int) and left.bit_length() > 64:
                raise ValueError("a number does not fit 64 bits")
        return left

    def _unary(self) -> Any:
        cursor = self._cursor
        if cursor.peek() == "(" and is_type(cursor.peek(1)):
            return _cast([token.text for token in cursor.enclosed("(", ")")], value_of(self._unary()))
        if cursor.take("sizeof"):
            # Only the sizes of numbers are ever used.
            return np.dtype(_ITEMS.get(cursor.enclosed("(", ")")[0].text, "u1")).itemsize
        if cursor.take("&"):
            target = self._unary()
            value = target.owner[target.key] if isinstance(target, Place) else target
            return as_memory(value) if isinstance(value, int | float) else value
        for sign, function in ("-", operator.neg), ("+", operator.pos), ("!", operator.not_), ("*", lambda p: p[0]):
            if cursor.take(sign):
                return function(value_of(self._unary()))
        return self._postfix(self._primary())

    def _postfix(self, item: Any) -> Any:
        cursor = self._cursor
        while isinstance(item, Place) and cursor.peek() in ("[", ".", "->"):
            if not isinstance(owner := item.owner[item.key], Fields | list):
                raise ValueError(f"{item.path} has no parts")
            if cursor.next().text == "[":
                index = value_of(self._binary(0))
                cursor.expect("]")
                if not isinstance(index, int) or index < 0:
                    raise ValueError(f"{index!r} is not an index")
                item = Place(owner, index, item.path + "[]")
            elif item.path.endswith("[]") and "." not in item.path and not len(owner):
                raise ValueError(f"no NEW_VXNODE has made {item.path[:-2]}[{item.key}]")
            else:
                item = Place(owner, name := cursor.next().text, f"{item.path}.{name}")
        return item

    def _primary(self) -> Any:
        cursor = self._cursor
        token = cursor.next()
        text = token.text
        if text == "(":
            inner = self._binary(0)
            cursor.expect(")")
            return inner
        if text == "{":
            items = []
            while not cursor.take("}"):
                items.append(value_of(item := self._binary(0)))
                if isinstance(item, Place) and isinstance(items[-1], list):
                    raise ValueError("an array of other arrays is not understood")
                if cursor.peek() != "}":
                    cursor.expect(",")
            return items
        if text[0].isdigit() or text[0] == ".":
            return _number(text)
        if text[0] == '"':
            return text[1:-1]
        if not text.isidentifier():
            raise ValueError(f"'{text}' is not understood here")
        if cursor.peek() == "(":
            return self._call(token, split_list(cursor.enclosed("(", ")")))
        if text in _CONSTANTS or text.startswith(("VSI_", "VX_", "CONV2D_LSTM_")):
            return _CONSTANTS.get(text, text)
        return Place(self._variables, text, text)


def split_list(tokens: Sequence[Token], separator: str = ",") -> list[list[Token]]:
    cursor, parts = Cursor(tokens), []
    while cursor.peek():
        parts.append(cursor.until(separator, ""))
        cursor.take(separator)
    return parts
