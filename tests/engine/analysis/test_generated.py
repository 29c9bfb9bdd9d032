"""Random graphs, many of which mix. Whatever the proof lets through must be right beside hostile neighbours."""

import numpy as np
import pytest

from opweave.analysis.flow import Flow, Place
from opweave.analysis.padding import PaddingFlow
from opweave.analysis.symbols import count
from tests.support.proofs import Probe, assert_parts, assert_shapes

GRAPHS = 400
WIDTH, LONGEST = 4, 4
CONSTANTS = {
    **{f"n{n}": np.int64(n) for n in range(4)},
    **{f"l{n}": np.int64([n]) for n in range(5)},
    "back": np.int64([-1]),
    "end": np.int64([1 << 62]),
    "middle": np.int64([1, 2]),
    "yes": np.array(True),
    "one": np.float32(1),
    "zero": np.float32(0),
    "low": np.float32(-3e38),
    "inf": np.float32(-np.inf),
    "weak": np.float32(-5),
    "limit": np.float32(2),
    "W": np.random.default_rng(0).standard_normal((WIDTH, WIDTH), "f"),
    "table": np.random.default_rng(1).standard_normal((9, WIDTH), "f"),
}
PRELUDE = """e = Gather(table, ids)  m = Cast <to = 1> (mask)  column = Unsqueeze(m, l2)  line = Unsqueeze(m, l1)
    shape = Shape(ids)  rows = Gather(shape, n0)  length = Gather(shape, n1)  R = Unsqueeze(rows, l0)
    L = Unsqueeze(length, l0)  numbers = Range(n0, rows, n1)  positions = Range(n0, length, n1)"""
# X and Y are earlier values, A and B axes, S a size, and names with $ the step's own. Steps need not be valid.
STEPS = [
    "$ = Add(X, Y)",
    "$ = Mul(X, Y)",
    "$ = Div(X, Y)",
    "$ = Tanh(X)",
    "$ = Log(X)",
    "$ = MatMul(X, W)",
    "$ = MatMul(X, Y)",
    "$ = Mul(X, column)",
    "$ = Mul(X, line)",
    "$ = Softmax <axis = #A> (X)",
    "$ = CumSum <reverse = #F> (X, nA)",
    "$ = ReduceSum <keepdims = #F> (X, lA)",
    "$ = ReduceMax <keepdims = #F> (X, lA)",
    "$ = ReduceMean <keepdims = #F> (X, lA)",
    "$a = Mul(X, column)  $ = ReduceSum <keepdims = #F> ($a, l1)",
    "$ = Transpose <perm = [1, 0, 2]> (X)",
    "$ = Transpose <perm = [0, 2, 1]> (X)",
    "$ = Transpose(X)",
    "$ = Flatten <axis = #A> (X)",
    "$ = Unsqueeze(X, lA)",
    "$ = Squeeze(X, lA)",
    "$ = Concat <axis = #A> (X, Y)",
    "$ = Slice(X, lA, S, lB)",
    "$ = Slice(X, back, end, lA)",
    "$ = Gather <axis = #A> (X, nB)",
    "$ = Gather <axis = #A> (X, ids)",
    "$ = Gather <axis = #A> (X, positions)",
    "$ = Gather <axis = #A> (X, numbers)",
    "$a = Concat <axis = 0> (S, S)  $ = Reshape(X, $a)",
    "$a = Concat <axis = 0> (S, S, S)  $ = Reshape(X, $a)",
    "$a = Concat <axis = 0> (S, S, S)  $ = Expand(X, $a)",
    "$a = Concat <axis = 0> (S, l1, l1)  $b = Abs($a)  $ = Tile(X, $b)",
    "$a = Shape(Y)  $ = Reshape(X, $a)",
    "$a = Shape(X)  $b = Flatten <axis = #A> (X)  $c = Tanh($b)  $ = Reshape($c, $a)",
    "$a = Cast <to = 1> (S)  $ = Div(X, $a)",
    "$a = Slice(table, l0, S)  $ = Add(X, $a)",
    "$a = Sub(length, positions)  $b = Gather(table, $a)  $ = Add(X, $b)",
    "$a = Cast <to = 1> (numbers)  $b = Unsqueeze($a, middle)  $ = Add(X, $b)",
    "$a = Transpose <perm = [0, 2, 1]> (X)  $b = Unsqueeze(W, l2)  $ = Conv <strides = [#P]> ($a, $b)",
    # A gather, and a scatter, at row * length + position.
    *(
        f"""$a = Mul(numbers, length)  $b = Unsqueeze($a, l1)  $c = Add($b, {index})
        $d = Flatten <axis = 2> (X)  {last}"""
        for index in ("ids", "positions")
        for last in ("$ = Gather($d, $c)", "$e = Unsqueeze($c, l2)  $ = ScatterND($d, $e, Y)")
    ),
    # The same with a coordinate for each axis, which keeps the rows apart only if the first counts them.
    *(
        f"""$a = Unsqueeze(numbers, l1)  $b = Expand($a, shape)  $c = Expand(positions, shape)
        $d = Unsqueeze({first}, l2)  $e = Unsqueeze({second}, l2)  $f = Concat <axis = 2> ($d, $e)  {last}"""
        for first, second in (("$b", "ids"), ("$b", "$c"), ("$b", "$b"), ("$c", "ids"))
        for last in ("$ = GatherND(X, $f)", '$ = ScatterND <reduction = "add"> (X, $f, Y)')
    ),
    # Attention, with masks that hide the padding and masks that do not.
    *(
        f"""$k = Transpose <perm = [0, 2, 1]> (Y)  $s = MatMul(X, $k)  {hide}  $p = Softmax($t)  $ = MatMul($p, Y)"""
        for hide in (
            *(f"$a = Sub(one, line)  $b = Mul($a, {low})  $t = Add($s, $b)" for low in ("low", "weak", "inf")),
            *(f"$a = Cast <to = 9> ({mask})  $t = Where($a, $s, inf)" for mask in ("line", "column")),
            "$a = Mul(line, column)  $b = Cast <to = 9> ($a)  $t = Where($b, $s, low)",
        )
    ),
    *(
        f"""{flag}  $ = If($f) <then_branch = a () => ($t) {{ $t = Neg(X) }},
        else_branch = b () => ($u) {{ $u = Abs(Y) }}>"""
        for flag in ("$f = Greater(rows, n1)", "$f = Greater(length, n2)", "$a = ReduceMax(X)  $f = Less($a, limit)")
    ),
    *(
        f"""$ = Loop({turns}, yes, X) <body = b (int64 $i, bool $go, $h) => ($on, $next) {{ {turn} }}>"""
        for turns, turn in (
            ("length", "$next = Add($h, Y)  $on = Identity($go)"),
            ("rows", "$next = Add($h, Y)  $on = Identity($go)"),
            ("n3", "$next = Transpose($h)  $on = Identity($go)"),
            ("n3", "$next = Concat <axis = #A> ($h, X)  $on = Identity($go)"),
            ("n3", "$next = Add($h, one)  $a = ReduceMax <keepdims = 0> ($next)  $on = Less($a, limit)"),
        )
    ),
    # A loop over the rows, which torch makes of an embedding bag.
    *(
        f"""$f = Flatten <axis = 2> (X)  $n = Mul(rows, length)  $o = Range(n0, $n, length)  $u = Unsqueeze($n, l0)
        $starts = Concat <axis = 0> ($o, $u)  $ends = Slice($starts, l1, end)
        $ = Loop(rows, yes) <body = b (int64 $i, bool $go) => ($on, $row) {{ $on = Identity($go)  {turn} }}>"""
        for turn in (
            "$row = Gather <axis = #A> (X, $i)",
            "$a = Gather(X, $i)  $b = Cast <to = 1> ($i)  $row = Add($a, $b)",
            "$a = Gather(X, $i)  $row = Add($a, Y)",
            *(
                f"""$a = Gather($starts, {first})  $b = Gather($ends, $i)  $c = Unsqueeze($a, l0)
                $d = Unsqueeze($b, l0)  $e = Slice($f, $c, $d)  $row = ReduceSum($e, l0)"""
                for first in ("$i", "n0")
            ),
        )
    ),
    """$a = ReduceSum <keepdims = 0> (X, lB)  $z, $ = Scan($a, X) <num_scan_inputs = 1, scan_input_axes = [#A],
        body = b ($h, $x) => ($next, $out) { $next = Add($h, $x)  $out = Neg($next) }>""",
]


def random_step(rng, name, values):
    text = STEPS[rng.integers(len(STEPS))].replace("$", name)
    for word, options in ("X", values[-3:]), ("Y", values), ("S", ["R", "L", "back", "l1", "l2", "l4"]):
        for mark in "(", " ":
            for end in ",", ")":
                first, *parts = text.split(f"{mark}{word}{end}")
                text = first + "".join(f"{mark}{rng.choice(options)}{end}{part}" for part in parts)
    a, b = rng.integers(0, 3, 2)
    for old, new in ("#A", a), ("nA", f"n{a}"), ("lA", f"l{a}"), ("nB", f"n{b}"), ("lB", f"l{b}"):
        text = text.replace(old, str(new))
    return text.replace("#F", str(rng.integers(2))).replace("#P", str(rng.integers(1, 3)))


def request(rng, rows, length, hostile=False):
    ids, x = rng.integers(0, length, (rows, length)), rng.standard_normal((rows, length, WIDTH), "f")
    if hostile:
        ids = rng.integers(-1, length + 1, ids.shape)
        x = x * 1e4 if rng.integers(2) else np.where(x > 0.5, np.nan, x)
    mask = np.arange(length) < rng.integers(1, length + 1, (rows, 1))
    return {"ids": ids, "x": x, "mask": mask.astype(np.int64)}


def random_graph(folder, rng):
    """Steps are added for as long as the graph loads, and runs on a square batch."""
    values, nodes, probe, square = ["x", "e"], PRELUDE, None, request(rng, WIDTH, LONGEST)
    for attempt in range(6):
        step = random_step(rng, f"v{attempt}", values)
        text = f"g (int64[?, ?] ids, float[?, ?, ?] x, int64[?, ?] mask) => (e) {{ {nodes}  {step} }}"
        try:
            longer = Probe(folder, text, **CONSTANTS)
        except Exception:
            continue
        answers = {value.name: array for value, array in (longer.run(square) or {}).items()}
        if answers and answers[f"v{attempt}"].ndim and all(0 < array.size < 5000 for array in answers.values()):
            values.append(f"v{attempt}")
            nodes, probe = f"{nodes}  {step}", longer
    return probe, nodes


def follow_prefix(flow, graph):
    """Follows the graph, and forgets everything from the first node on that counts against the proof."""
    nodes = graph.nodes
    for index, node in enumerate(nodes):
        flow.follow(type(graph)(nodes=[node]))
        if flow.stops:
            return {value for earlier in nodes[:index] for value in earlier.results}
    return set(graph.outputs)


def check(probe, rng):
    rows, length = count("rows", "rows"), count("length", "length")
    facts = probe.facts({"ids": (rows, length), "mask": (rows, length), "x": (rows, length, WIDTH)})
    inputs, compared = {value.name: value for value in probe.graph.inputs}, np.zeros(2, int)
    by_rows = Flow(facts, dict.fromkeys(inputs.values(), (Place(0),)))
    by_length = PaddingFlow(facts, dict.fromkeys(inputs.values(), (Place(1),)), inputs["mask"], length)
    proved = [follow_prefix(flow, probe.graph) for flow in (by_rows, by_length)]
    for before, own, after, size in (1, 1, 2, 4), (0, 2, 2, 2), (1, 1, 0, 1), (2, 3, 1, 3):
        mine = request(rng, own, size, hostile=rng.integers(4) == 0)
        neighbours = [request(rng, before, size, True), mine, request(rng, after, size, True)]
        batch = {name: np.concatenate([each[name] for each in neighbours]) for name in mine}
        padded = {name: np.pad(a, [(0, 0), (0, 1), (0, 0)][: a.ndim]) for name, a in mine.items()}
        alone = probe.run(mine)
        trials = (
            (by_rows, batch, slice(before, before + own)),
            (by_length, padded, slice(size)),
        )
        for index, (flow, feeds, part) in enumerate(trials):
            if (together := probe.run(feeds)) is None:
                continue
            assert alone or flow.stops, "it fails alone, and not in a batch"
            together = {value: array for value, array in together.items() if value in proved[index]}
            sizes = dict(zip((rows, length), feeds["ids"].shape, strict=True))
            assert_shapes(facts, together, sizes)
            if alone:
                made = {value: array for value, array in together.items() if value.name.startswith("v")}
                compared[index] += assert_parts(flow, made, alone, part, sizes)
    return compared, bool(by_rows.stops)


@pytest.mark.parametrize("seed", range(4))
def test_what_is_proved_is_true(tmp_path, seed):
    rng, compared, stopped = np.random.default_rng(seed), np.zeros(2, int), 0
    for _ in range(GRAPHS // 4):
        probe, nodes = random_graph(tmp_path, rng)
        try:
            counts, stops = check(probe, rng) if probe else (0, False)
        except AssertionError as error:
            raise AssertionError(f"{nodes.removeprefix(PRELUDE)}\n{error}") from None
        compared, stopped = compared + counts, stopped + stops
    assert min(compared) > GRAPHS / 4 and stopped > GRAPHS / 20
