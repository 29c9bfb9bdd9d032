"""Symbolic sizes: whole numbers that are only known at run time, and arithmetic on them.

Equal expressions are one object, so sizes compare with `==`. Two that compare unequal may still be equal in a run.
"""

import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Literal, TypeAlias
from weakref import WeakValueDictionary

Mark: TypeAlias = Literal["rows", "length"]
"""What batching changes about a request: the number of rows around it, or the length that it is padded to."""

_serials = itertools.count()
_UNMARKED: frozenset[Mark] = frozenset()


class Symbol:
    """A size that is not a constant. Make one with the functions of this module."""

    __slots__ = ("__weakref__", "arguments", "marks", "natural", "op", "serial")

    def __init__(self, op: str, arguments: tuple[Hashable, ...], marks: frozenset[Mark], natural: bool) -> None:
        self.op, self.arguments, self.serial = op, arguments, next(_serials)
        self.marks = marks
        """What its value may change with."""
        self.natural = natural
        """Whether it is never negative."""

    def __repr__(self) -> str:
        return str(self.arguments[0]) if self.op in ("named", "given", "count") else f"size_{self.serial}"


Size: TypeAlias = int | Symbol
Sizes: TypeAlias = tuple[Size, ...]
_interned: WeakValueDictionary[Hashable, Symbol] = WeakValueDictionary()


def opaque(op: str, *arguments: Hashable, natural: bool = True) -> Symbol:
    """The result of a function, of which only its arguments are known."""
    key = op, arguments
    if (symbol := _interned.get(key)) is None:
        marks = _UNMARKED.union(*[each.marks for each in arguments if isinstance(each, Symbol)])
        symbol = _interned[key] = Symbol(op, arguments, marks, natural)
    return symbol


def fresh(natural: bool = True) -> Symbol:
    """A size that equals no other, and does not change in a batch."""
    return Symbol("fresh", (), _UNMARKED, natural)


def named(name: str) -> Symbol:
    return opaque("named", name)


def given(name: str) -> Symbol:
    """A size of an input in a batch. It is at least 1, since a request with an empty input runs alone."""
    return opaque("given", name)


def count(name: str, mark: Mark, is_given: bool = True) -> Symbol:
    """A new number of rows, or a new length."""
    return Symbol("count", (name, is_given), frozenset([mark]), True)


def turn(loop: Hashable, rows: Symbol) -> Symbol:
    """The number of the turn, in a loop that has one for each row."""
    return opaque("turn", rows, loop)


def rows_turned(size: Size | None) -> Symbol | None:
    """For the number of such a turn, the number of rows."""
    rows = size.arguments[0] if isinstance(size, Symbol) and size.op == "turn" else None
    return rows if isinstance(rows, Symbol) else None


def least(size: Size) -> float:
    """A lower bound."""
    if isinstance(size, int):
        return size
    parts = [each for each in size.arguments if isinstance(each, int | Symbol)]
    if size.op == "+":
        return sum(map(least, parts))
    if not size.natural:
        return -math.inf
    if size.op == "*":
        return math.prod(max(least(part), 0) for part in parts)
    return size.op == "given" or (size.op == "count" and bool(size.arguments[1]))


def has_mark(size: Size, mark: Mark) -> bool:
    return isinstance(size, Symbol) and mark in size.marks


def is_natural(size: Size) -> bool:
    return size.natural if isinstance(size, Symbol) else size >= 0


def capped(size: Size, most: int) -> Size:
    """The smaller of a natural size and a constant."""
    return min(size, most) if isinstance(size, int) else opaque("capped", size, most)


def uncapped(size: Size) -> Size:
    """What a capped size is in every run in which it fits another of that size. A cap of 1 would broadcast instead."""
    if isinstance(size, Symbol) and size.op == "capped" and size.arguments[1] not in (0, 1):
        assert isinstance(size.arguments[0], Symbol)
        return size.arguments[0]
    return size


def count_in(size: Size, mark: Mark) -> Symbol | None:
    """The count of which a size is a multiple, if that is all that it has to do with the mark."""
    marked = [factor for factor in _factors(size)[1] if mark in factor.marks]
    inner = uncapped(marked[0]) if len(marked) == 1 else None
    return marked[0] if isinstance(inner, Symbol) and inner.op == "count" else None


def product(sizes: Iterable[Size]) -> Size:
    number, factors = 1, list[Symbol]()
    for size in sizes:
        if isinstance(size, int):
            number *= size
        else:
            own, more = _factors(size)
            number *= own
            factors += more
    return _product(number, factors)


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division is exact in every run."""
    (number, factors), (by, divisors) = _factors(size), _factors(divisor)
    if not by or number % by:
        return None
    for each in divisors:
        if each not in factors:
            return None
        factors.remove(each)
    return _product(number // by, factors)


def cancelled(size: Size, divisor: Size) -> Symbol:
    """An inexact quotient, which does not depend on the factors that both sides have."""
    (number, factors), (by, divisors) = _factors(size), _factors(divisor)
    for each in list(divisors):
        if each in factors:
            factors.remove(each)
            divisors.remove(each)
    return opaque("quotient", _product(number, factors), _product(by, divisors))


def total(sizes: Iterable[Size]) -> Size:
    terms: dict[Size, int] = {}
    for size in sizes:
        scale, factors = _factors(size)
        is_sum = len(factors) == 1 and factors[0].op == "+"
        for term in factors[0].arguments if is_sum else [_product(1, factors)]:
            assert isinstance(term, int | Symbol)
            number, parts = _factors(term)
            key = _product(1, parts)
            terms[key] = terms.get(key, 0) + scale * number
    ordered = sorted(terms, key=lambda term: term.serial if isinstance(term, Symbol) else -1)
    kept = [product([terms[term], term]) for term in ordered if terms[term]]
    if len(kept) < 2:
        return kept[0] if kept else 0
    return opaque("+", *kept, natural=all(map(is_natural, kept)))


def difference(size: Size, less: Size) -> Size:
    return total([size, product([-1, less])])


def _factors(size: Size) -> tuple[int, list[Symbol]]:
    if isinstance(size, int):
        return size, []
    if size.op != "*":
        return 1, [size]
    number = size.arguments[0]
    assert isinstance(number, int)
    return number, [each for each in size.arguments if isinstance(each, Symbol)]


def _product(number: int, factors: list[Symbol]) -> Size:
    if not factors or not number:
        return number
    if number == 1 and len(factors) == 1:
        return factors[0]
    factors.sort(key=lambda factor: factor.serial)
    return opaque("*", number, *factors, natural=number > 0 and all(factor.natural for factor in factors))
