"""The one symbolic shape inference. It applies each op's rule, and goes through the bodies of If, Loop and Scan.

Only the shapes of the graph's inputs are believed. A file's other declared shapes serve for ops that have no rule.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opweave.analysis.contents import content_of
from opweave.analysis.effects import RULES, Call, Content, Effect, Facts, Items, Mixes, NoRule, from_front
from opweave.analysis.rules import kernels
from opweave.analysis.symbols import Size, Sizes, Symbol, count_in, fresh, named, opaque, turn
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Shape

CONTROL_OPS = ("If", "Loop", "Scan")
# A loop's body is read again until its variables' shapes settle, so both numbers bound the time that this takes.
_MOST_ROUNDS, _MOST_NESTED_LOOPS = 4, 3


class _Known(NamedTuple):
    shape: Sizes | None
    content: Content | None = None


def infer(graph: Graph, opset: int) -> Facts:
    """The facts of a graph whose inputs are as declared. Free sizes that have one name are taken to be equal."""
    facts = Facts(opset)
    facts.shapes.update((value, symbolic(value.shape)) for value in (*graph.inputs, *graph.defaults))
    return extend(facts, graph)


def symbolic(shape: Shape | None) -> Sizes | None:
    if shape is None:
        return None
    return tuple(size if isinstance(size, int) else named(size) if size else fresh() for size in shape)


def extend(facts: Facts, graph: Graph, loops: int = 0) -> Facts:
    """Add the facts of a graph's nodes to those of its inputs."""
    for node in graph.nodes:
        call = Call(node, facts)
        facts.read.pop(node, None)
        try:
            effect = _control(call, loops) if is_control(node) else _apply(call)
            if len(effect.shapes) < len(node.outputs) and any(node.outputs[len(effect.shapes) :]):
                raise NoRule("has more results than its rule knows")
        except NoRule as reason:
            _without_rule(facts, node, reason)
        except (ValueError, TypeError, LookupError, ArithmeticError):
            # Whether the node is valid is for onnxruntime to say. A branch that never runs need not be.
            _without_rule(facts, node, NoRule("has inputs or attributes that its rule does not cover"))
        else:
            facts.effects[node] = effect
            for index, result in enumerate(node.outputs):
                if result:
                    facts.shapes[result] = effect.shapes[index]
                    facts.contents[result] = effect.contents[index] if index < len(effect.contents) else None
    return facts


def is_control(node: Node) -> bool:
    return node.op in CONTROL_OPS and not node.domain and not node.kernel


def _apply(call: Call) -> Effect:
    node = call.node
    if node.kernel:
        if node.kernel.mixes_rows:
            raise Mixes("works on the whole batch at once")
        if node.kernel.rows is None:
            raise NoRule("runs in a kernel that does not say what it does to rows")
        stated = RULES.get(f"{kernels.STATED}.{node.kernel.rows}")
        return stated(call) if stated else kernels.by_signature(call, node.kernel.rows)
    if (rule := RULES.get(node.qualified_op)) is None or node.domain == kernels.STATED:
        raise NoRule("is an op with no rule")
    effect = rule(call)
    if not effect.contents and not node.domain:
        effect.contents = [content_of(call, effect)]
        if node.op == "Identity" and (constant := call.constant(0)) is not None:
            call.facts.constants[node.results[0]] = constant
    return effect


def _without_rule(facts: Facts, node: Node, reason: NoRule) -> None:
    facts.effects[node] = reason.with_traceback(None)
    facts.read.pop(node, None)
    for result in node.results:
        declared = result.shape and tuple(size if isinstance(size, int) else None for size in result.shape)
        facts.shapes[result], facts.contents[result] = symbolic(declared), None


def taken_branches(node: Node, facts: Facts) -> list[Graph]:
    """Those of an If's branches that can run."""
    (condition,), branches = node.inputs, [node.attributes["else_branch"], node.attributes["then_branch"]]
    content = facts.content(condition) if condition else None
    flag = content.item() if isinstance(content, np.ndarray) and content.size == 1 else None
    return [branches[bool(flag)]] if isinstance(flag, int) else branches


def _control(call: Call, loops: int) -> Effect:
    node, facts = call.node, call.facts
    if node.op == "If":
        ways = [_run(facts, branch, [], loops) for branch in taken_branches(node, facts)]
        results = [_either(*each) for each in zip(node.outputs, ways[0], ways[-1], strict=True)]
    elif loops >= _MOST_NESTED_LOOPS:
        raise NoRule("is nested too deeply")
    else:
        results = _loop(call, loops + 1) if node.op == "Loop" else _scan(call, loops + 1)
    shapes = [result.shape for result in results if result.shape is not None]
    if len(shapes) < len(results):
        raise NoRule("has a result of unknown rank")
    return Effect(shapes, contents=[result.content for result in results])


def _known(facts: Facts, value: Value | None) -> _Known:
    return _Known(facts.shape(value), facts.content(value)) if value else _Known(())


def _run(facts: Facts, body: Graph, inputs: Sequence[_Known], loops: int) -> list[_Known]:
    for value, known in zip(body.inputs, inputs, strict=True):
        facts.shapes[value], facts.contents[value] = known
    extend(facts, body, loops)
    return [_known(facts, value) for value in body.outputs]


def _either(value: Value | None, a: _Known, b: _Known) -> _Known:
    """What is known of a value that is one or the other."""
    if isinstance(a.content, Items) and isinstance(b.content, Items) and a.shape and b.shape:
        written = [known for known in (a, b) if known.content == Items(blank=False)] or [a]
        first, last = ((known.shape or ())[1:] for known in (written[0], written[-1]))
        length = a.shape[0] if a.shape[0] == b.shape[0] else _varying(value, 0, a.shape[0], b.shape[0])
        return _Known((length, *first), written[0].content) if first == last else _Known(None)
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return _Known(None)
    sizes = enumerate(zip(a.shape, b.shape, strict=True))
    shape = tuple(x if x == y else _varying(value, axis, x, y) for axis, (x, y) in sizes)
    arrays = isinstance(a.content, np.ndarray), isinstance(b.content, np.ndarray)
    same = np.array_equal(np.asarray(a.content), np.asarray(b.content)) if any(arrays) else a.content == b.content
    return _Known(shape, a.content if same and shape == a.shape else None)


def _varying(value: Value | None, axis: int, a: Size, b: Size) -> Size:
    marks = [size.marks if isinstance(size, Symbol) else frozenset() for size in (a, b)]
    already = isinstance(a, Symbol) and a.op == "varying" and a.arguments[:2] == (value, axis) and marks[0] >= marks[1]
    return a if already else opaque("varying", value, axis, a, b)


def _settled(
    facts: Facts, body: Graph, before: list[_Known], carried: list[_Known], after: list[_Known], loops: int
) -> tuple[list[_Known], list[_Known]]:
    """What holds for a body's variables in every turn, and for its further outputs.

    `before` and `after` are its other inputs. A Loop's condition counts as a variable.
    """
    variables = body.inputs[len(before) : len(before) + len(carried)]
    for _ in range(_MOST_ROUNDS):
        results = _run(facts, body, [*before, *carried, *after], loops)
        wider = list(map(_either, variables, carried, results))
        if all(a.shape == b.shape and a.content is b.content for a, b in zip(carried, wider, strict=True)):
            return carried, results[len(carried) :]
        carried = wider
    raise NoRule("has variables whose shapes do not settle")


def _stacked(known: _Known, turns: Size, axis: int = 0) -> _Known:
    if known.shape is None:
        return known
    axis = from_front(axis, len(known.shape) + 1)
    return _Known((*known.shape[:axis], turns, *known.shape[axis:]))


def _is_true(content: Content | None) -> bool:
    return isinstance(content, np.ndarray) and content.size == 1 and content.item() == 1


def _rows_looped_over(call: Call) -> Symbol | None:
    """The number of rows, for a loop that has a turn for each and carries nothing from one to the next."""
    trips = call.content(0)
    rows = trips.item() if isinstance(trips, np.ndarray) and trips.size == 1 else 0
    starts = len(call.node.inputs) <= 2 and (call.input(1) is None or _is_true(call.content(1)))
    return rows if starts and isinstance(rows, Symbol) and count_in(rows, "rows") == rows else None


def _loop(call: Call, loops: int) -> list[_Known]:
    facts, body = call.facts, call.get("body")
    carried = [_known(facts, value) for value in call.node.inputs[2:]]
    condition = _Known(_known(facts, call.input(1)).shape)
    if rows := _rows_looped_over(call):
        inputs = [_Known((), np.array(turn(call.node, rows), object)), _Known(condition.shape, np.array(1, object))]
        going, *made = _run(facts, body, inputs, loops)
        if _is_true(going.content):
            return [_stacked(known, rows) for known in made]
    carried, scanned = _settled(facts, body, [_Known(())], [condition, *carried], [], loops)
    turns = opaque("turns", call.node)
    return [*carried[1:], *(_stacked(known, turns) for known in scanned)]


def scan_axes(node: Node, side: str, length: int) -> list[int]:
    """The axis of each of a Scan's scanned inputs or outputs, which may count from the back."""
    attributes: Mapping[str, Sequence[int]] = node.attributes
    return [*map(int, attributes.get(f"scan_{side}_axes", ()))] or [0] * length


def _scan(call: Call, loops: int) -> list[_Known]:
    facts, node, scanned = call.facts, call.node, call.get("num_scan_inputs")
    if facts.opset < 9:
        raise NoRule("has the batch axis that Scan had in opset 8")
    states, items, turns = len(node.inputs) - scanned, [], list[Size]()
    for index, axis in enumerate(scan_axes(node, "input", scanned), states):
        shape = list(call.shape(index))
        turns.append(shape.pop(axis))
        items.append(_Known(tuple(shape)))
    carried = [_known(facts, value) for value in node.inputs[:states]]
    carried, made = _settled(facts, call.get("body"), [], carried, items, loops)
    axes = scan_axes(node, "output", len(made))
    return [*carried, *(_stacked(known, turns[0], axis) for known, axis in zip(made, axes, strict=True))]
