"""Kernels, which state their rule where they are registered. docs/reference/python.md describes its forms."""

import numpy as np

from opweave.analysis.effects import (
    Call,
    Content,
    Effect,
    Link,
    Links,
    Lod,
    NoRule,
    Offsets,
    Use,
    rule,
)
from opweave.analysis.rules.pointwise import elementwise
from opweave.analysis.symbols import Size, Sizes, count, opaque, product
from opweave.graph.ir import Value

STATED = "kernel"
"""The domain in the table of the rules that kernels name. Any other statement is a signature."""


def _declared(call: Call, index: int, leading: Sizes) -> Sizes:
    """A result's shape: these sizes, and then those that its kernel declares."""
    result = call.node.outputs[index] if index < len(call.node.outputs) else Value(shape=())
    if result is None or result.shape is None:
        raise NoRule("has a result of unknown rank")
    shape = [n if isinstance(n, int) else opaque("declared", result, axis) for axis, n in enumerate(result.shape)]
    return (*leading, *shape[len(leading) :])


def _by_first(call: Call, index: int, label: int) -> tuple[Value | None, Links]:
    return call.input(index), [label, *[Use.MIXED] * (len(call.shape(index)) - 1)]


def _lod(call: Call, index: int) -> Lod:
    if not isinstance(lod := call.content(index), Lod):
        raise NoRule("takes sequences that are not a request's own")
    call.account_for(index)
    return lod


def by_signature(call: Call, signature: str) -> Effect:
    """Each word says what the first axis of an input or a result counts, as in `n, n, _ -> n`.

    `_` is an input that must be the same for all rows, as further inputs must. The last word also stands for further
    results. `s:t` is a LoD of `s` sequences in `t` rows, and `*:t` one of any depth. A word that only results have is a
    count that the kernel finds for each request.
    """
    takes, gives = ([word.strip() for word in side.split(",")] for side in signature.split("->"))
    gives += gives[-1:] * (len(call.node.outputs) - len(gives))
    counts: dict[str, Size] = {}
    lods: dict[str, Lod] = {}
    links = []
    for index, word in enumerate(takes):
        if word == "_" or call.input(index) is None:
            continue
        if ":" in word:
            lod = lods[word] = _lod(call, index)
            names = word.removeprefix("*:").split(":")
            sizes = lod.counts[-len(names) :] if word.startswith("*") else lod.counts
        else:
            names, sizes = [word], call.shape(index)[:1]
        if len(names) != len(sizes) or any(
            counts.setdefault(*pair) != pair[1] for pair in zip(names, sizes, strict=True)
        ):
            raise NoRule("has inputs whose numbers of rows or sequences are not known to agree")
        if ":" not in word:
            links.append(_by_first(call, index, list(counts).index(word)))
    if any(call.input(index) is None and ":" in word for index, word in enumerate(takes)):
        raise NoRule("takes all rows for one sequence")
    linked = {own[0] for _, own in links}
    shapes, contents, layouts, recounted = [], list[Content | None](), [], []
    for index, word in enumerate(gives):
        names = word.split(":")
        for name in names if word not in lods else ():
            counts.setdefault(name, count(name, "rows", is_given=False))
        is_lod = len(names) > 1
        shapes.append(_declared(call, index, () if is_lod else (counts[word],)))
        contents.append(lods.get(word) or Lod(tuple(counts[name] for name in names)) if is_lod else None)
        label = None if is_lod else list(counts).index(word)
        layouts.append([label, *[None] * (len(shapes[-1]) - 1)])
        if label not in linked or lods or any(":" in each for each in gives):
            recounted.append(index)
    if recounted and ":" not in signature:
        raise NoRule("finds a number of rows that nothing divides among the requests")
    return Effect(shapes, links, layouts, contents=contents, recounted=recounted)


@rule("elementwise", STATED)
def each_element(call: Call) -> Effect:
    effect = elementwise(call)
    return Effect([*effect.shapes] * len(call.node.outputs), effect.links)


@rule("assertion", STATED)
def assertion(call: Call) -> Effect:
    """The inputs after the condition only go into the message."""
    for index in range(1, len(call.node.inputs)):
        if call.input(index) is not call.input(0):
            call.account_for(index)
    return Effect([()] * len(call.node.outputs))


@rule("matrices", STATED)
def each_matrix(call: Call) -> Effect:
    stack = call.shape()[:-2]
    links: list[tuple[Value | None, Links]] = []
    for index, value in enumerate(call.node.inputs):
        if value and len(shape := call.shape(index)) > 2:
            if shape[:-2] != stack:
                raise NoRule("broadcasts its matrices")
            own: list[Link] = [*range(len(stack)), Use.MIXED, Use.MIXED]
            links.append((value, own))
    return Effect([_declared(call, index, stack) for index in range(len(call.node.outputs))], links)


def _lod_effect(call: Call, counts: Sizes, implied: bool = False) -> Effect:
    return Effect([_declared(call, 0, ())], contents=[Lod(counts, implied)], recounted=[0])


@rule("lod_input", STATED)
def lod_input(call: Call) -> Effect:
    """A level that the requests of a batch do not give has no content."""
    contents = [call.content(index) for index in range(1, len(call.node.inputs))]
    levels = [level for level in contents if isinstance(level, Offsets)]
    if not levels or (call.get("declared") and len(levels) < len(contents)):
        raise NoRule("has levels that a batch would not give")
    for index in range(len(call.node.inputs)):
        call.account_for(index)
    return _lod_effect(call, (*(level.sequences for level in levels), call.shape()[0]), not call.get("declared"))


@rule("lod_output", STATED)
def lod_output(call: Call) -> Effect:
    counts, levels = _lod(call, 1).counts, call.get("count")
    if len(counts) <= levels or counts[-1] != call.shape()[0]:
        raise NoRule("gives the whole batch as one sequence")
    offsets = list(map(Offsets, counts[-levels - 1 : -1], counts[-levels:]))
    shapes = [_declared(call, index, ()) for index in range(levels)]
    return Effect(shapes, [_by_first(call, 0, 0)], contents=offsets, recounted=range(levels))


@rule("lod_even", STATED)
def lod_even(call: Call) -> Effect:
    if not isinstance(call.content(0), np.ndarray):
        raise NoRule("has sizes that are not known")
    sequences, length = call.sizes(0) or []
    if not isinstance(length, int) and length.marks:
        raise NoRule("has sequences whose length changes in a batch")
    return _lod_effect(call, (sequences, product([sequences, length])))


@rule("sequence_pool", STATED)
def sequence_pool(call: Call) -> Effect:
    *upper, sequences, rows = _lod(call, 1).counts
    if rows != call.shape()[0]:
        raise NoRule("has a LoD that is not of its rows")
    left = Lod((*(upper or [sequences]), sequences)) if upper or call.get("by_row") else None
    shapes = [(sequences, *call.shape()[1:]), _declared(call, 1, ())]
    return Effect(shapes, [_by_first(call, 0, 0)], contents=[None, left], recounted=[0, 1])


@rule("sequence_expand", STATED)
def sequence_expand(call: Call) -> Effect:
    own, reference = _lod(call, 1) if call.input(1) else None, _lod(call, 3).counts
    level = call.get("level") % (len(reference) - 1)
    groups, picked = reference[level : level + 2]
    by_sequence = own is not None and len(own.counts) == 2
    if own and (own.implied or own.counts[-1] != call.shape()[0]):
        raise NoRule("expands rows or sequences, as each request's LoD has it")
    if groups != (own.counts[0] if own and by_sequence else call.shape()[0]):
        raise NoRule("has inputs whose numbers of sequences are not known to agree")
    call.account_for(2)
    rows = count("expanded", "rows", is_given=False) if by_sequence else picked
    contents = [None, Lod((picked, rows)) if by_sequence else None]
    shapes = [(rows, *call.shape()[1:]), _declared(call, 1, ())]
    return Effect(shapes, [_by_first(call, 0, 0)], contents=contents, recounted=[0, 1])
