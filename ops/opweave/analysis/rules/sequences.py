"""ONNX sequences, which TensorFlow's lists become. One is followed as a tensor whose first axis counts its items."""

from opweave.analysis.effects import Call, Effect, Items, Link, NoRule, Use, rule
from opweave.analysis.symbols import Sizes, opaque, product
from opweave.graph.ir import Value

_FILLED, _BLANK = Items(blank=False), Items(blank=True)


def _items(call: Call) -> Items:
    if not isinstance(items := call.content(0), Items):
        raise NoRule("takes a sequence whose items are not known")
    return items


def _sequence(call: Call, item: Sizes, links: list[tuple[Value | None, list[Link]]], items: Items = _FILLED) -> Effect:
    return Effect([(opaque("items", call.node), *item)], links, contents=[items])


def _whole(call: Call) -> tuple[Value | None, list[Link]]:
    return call.input(0), [Use.MOVED, *range(1, len(call.shape()))]


@rule("SequenceEmpty")
def empty(call: Call) -> Effect:
    return _sequence(call, (), [], _BLANK)


@rule("SplitToSequence")
def split(call: Call) -> Effect:
    shape, axis = call.shape(), call.axis(0)
    if call.input(1) or call.get("keepdims", 1):
        raise NoRule("makes items of several sizes")
    item = (*shape[:axis], *shape[axis + 1 :])
    links: list[Link] = [*range(1, axis + 1), Use.MOVED, *range(axis + 1, len(shape))]
    return Effect([(shape[axis], *item)], [(call.input(0), links)], contents=[Items(blank=0 in item)])


@rule("SequenceInsert")
def insert(call: Call) -> Effect:
    item = call.shape(1)
    links: list[tuple[Value | None, list[Link]]] = [(call.input(1), [*range(1, len(item) + 1)])]
    if _items(call).blank:
        return _sequence(call, item, links)
    if call.shape()[1:] != item:
        raise NoRule("joins items of several shapes")
    return _sequence(call, item, [_whole(call), *links])


@rule("SequenceErase")
def erase(call: Call) -> Effect:
    return _sequence(call, call.shape()[1:], [_whole(call)], _items(call))


@rule("SequenceLength")
def length(call: Call) -> Effect:
    """It cannot differ in a batch, since no rule lets the rows onto a sequence's first axis."""
    _items(call)
    call.account_for(0)
    return Effect([()])


def _item(call: Call) -> Sizes:
    if _items(call).blank:
        raise NoRule("reads a sequence before anything is written to it")
    return call.shape()[1:]


@rule("SequenceAt")
def at(call: Call) -> Effect:
    item = _item(call)
    links: list[Link] = [Use.MOVED, *range(len(item))]
    return Effect([item], [(call.input(0), links)])


@rule("ConcatFromSequence")
def concat(call: Call) -> Effect:
    item, items, stacks = _item(call), call.shape()[0], bool(call.get("new_axis"))
    axis = call.axis(0, len(item) + stacks)
    links: list[Link] = [Use.MOVED, *(n + (stacks and n >= axis) for n in range(len(item)))]
    if stacks:
        return Effect([(*item[:axis], items, *item[axis:])], [(call.input(0), links)])
    links[axis + 1] = Use.MOVED
    return Effect([(*item[:axis], product([items, item[axis]]), *item[axis + 1 :])], [(call.input(0), links)])
