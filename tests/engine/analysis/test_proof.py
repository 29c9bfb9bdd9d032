"""What the proof says of whole models: the forms that exporters write, and the ways in which models mix."""

import pickle

import numpy as np
import pytest

import opweave
from opweave.analysis.proof import Axis
from opweave.batching.merging import Merger
from tests.support.models import floats, save_text

CONSTANTS = """<int64 n0 = {0}, int64 n1 = {1}, int64[1] l0 = {0}, int64[1] l1 = {1}, int64[1] l2 = {2},
    int64[1] back = {-1}, int64[2] middle = {1, 2}, float one = {1}, float zero = {0}, float limit = {50},
    float low = {-3e38}, float weak = {-10000}, bool yes = {1}, int64[1] endless = {9223372036854775807}>"""
TOKENS = "int64[n, s] ids, int64[n, s] mask"
SIZES = """e = Gather(table, ids)  shape = Shape(ids)  rows = Gather(shape, n0)  length = Gather(shape, n1)
    numbers = Range(n0, rows, n1)  positions = Range(n0, length, n1)  column = Unsqueeze(numbers, l1)"""
ATTEND = "k = Transpose <perm = [0, 2, 1]> (e)  s = MatMul(e, k)  t = Add(s, bias)  p = Softmax(t)  y = MatMul(p, e)"
WEAK = "h = Sub(one, mask)  line = Unsqueeze(h, l1)  bias = Mul(line, weak)"
FLAG = "c = Cast <to = 9> (kept)  line = Unsqueeze(c, l1)  bias = Where(line, zero, low)"
rules = opweave.Dialect("rules")
rules.kernel(returns=opweave.like("x", same_shape=True), name="silent")(lambda x: x)
rules.kernel(returns=opweave.like("x", same_shape=True), name="stated", rows="n, _ -> n")(lambda x, k: x)
rules.kernel(returns=opweave.like("x", same_shape=True), name="check", rows="assertion", pure=False)(lambda x: x)
rules.kernel(returns=opweave.like("x", same_shape=True), name="mixing", mixes_rows=True)(lambda x: x)


@pytest.fixture
def traits(tmp_path):
    def load(inputs, nodes, suffix="onnx"):
        text = f"g ({inputs}) => (y) {CONSTANTS} {{ {nodes} }}"
        file = save_text(tmp_path / f"model.{suffix}", text, table=floats(9, 4), w=floats(4, 4))
        if suffix == "onnxtxt":
            file.write_text(file.read_text().replace('"mir": 1', '"rules": 1'))
        return opweave.load(file).report.traits

    return load


@pytest.mark.parametrize(
    "mask",
    [
        "kept = Identity(mask)",
        # The two ways in which torch exports `mask[rows, positions]`.
        "f = Reshape(mask, back)  a = Mul(column, length)  at = Add(positions, a)  kept = Gather(f, at)",
        """b = Max(column, positions)  grid = Shape(b)  r = Expand(column, grid)  q = Expand(positions, grid)
        u = Unsqueeze(r, back)  v = Unsqueeze(q, back)  at = Concat <axis = -1> (u, v)  kept = GatherND(mask, at)""",
    ],
)
def test_masked_attention_may_be_padded(traits, mask):
    proof = traits(TOKENS, f"{SIZES}  {mask}  {FLAG}  {ATTEND}").proof
    assert (proof.stop, proof.padding.inputs, proof.padding.outputs) == (None, {"ids": (1,), "mask": (1,)}, [(1,)])
    assert pickle.loads(pickle.dumps(proof)) == proof


def test_a_causal_mask_leaves_the_first_token_in_sight(traits):
    causal = """q = Unsqueeze(positions, l1)  past = LessOrEqual(positions, q)  c = Cast <to = 9> (mask)
        line = Unsqueeze(c, l1)  seen = And(past, line)  bias = Where(seen, zero, low)"""
    assert traits(TOKENS, f"{SIZES}  {causal}  {ATTEND}").proof.padding
    assert not traits(TOKENS, f"{SIZES}  {causal.replace('LessOrEqual', 'GreaterOrEqual')}  {ATTEND}").proof.padding


@pytest.mark.parametrize(
    ("inputs", "nodes", "node"),
    [
        (TOKENS, f"{SIZES}  r = Sub(length, positions)  p = Gather(table, r)  y = Add(e, p)", "Gather"),
        (TOKENS, f"{SIZES}  t = Transpose <perm = [0, 2, 1]> (e)  k = Unsqueeze(w, l2)  y = Conv(t, k)", "Conv"),
        (TOKENS, f"{SIZES}  y = Gather <axis = 1> (e, back)", "Gather"),
        # A request's own floats can outweigh this mask, and so can large weights.
        (
            "float[n, s, 4] e, float[n, s] mask",
            f"{WEAK}  {ATTEND}",
            "Softmax",
        ),
        *(
            (f"{inputs}, float[n, s] mask", f"{large}  {WEAK}  {ATTEND}", "Softmax")
            for inputs, large in (
                ("float[n, s, 4] x", "e = Clip(x, weak, limit)"),
                ("int64[n, s] ids", "big = Mul(table, weak)  e = Gather(big, ids)"),
                ("float[n, s, 4] x", "row = Gather(w, n0)  gain = Mul(row, weak)  e = LayerNormalization(x, gain)"),
            )
        ),
        # Padded tokens become NaN, which a weight of zero does not hide.
        (
            "float[n, s, 4] x, float[n, s] mask",
            f"norm = ReduceL2(x, back)  e = Div(x, norm)  kept = Identity(mask)  {FLAG}  {ATTEND}",
            "Softmax",
        ),
    ],
)
def test_what_padding_would_change_batches_at_equal_lengths(traits, inputs, nodes, node):
    proof = traits(inputs, nodes).proof
    assert proof.stop is None and proof.padding is None and proof.unpadded.startswith((node, "Shape", "Sub"))


@pytest.mark.parametrize(
    ("nodes", "node"),
    [
        ("f = Flatten <axis = 2> (e)  a = Mul(column, length)  at = Add(ids, a)  y = Gather(f, at)", "Gather"),
        (
            """f = Flatten <axis = 2> (e)  a = Mul(column, length)  b = Add(ids, a)  at = Unsqueeze(b, back)
            s = ScatterND(f, at, e)  size = Shape(e)  y = Reshape(s, size)""",
            "ScatterND",
        ),
        ("f = Flatten <axis = 2> (e)  s = CumSum(f, n0)  size = Shape(e)  y = Reshape(s, size)", "CumSum"),
        (
            """y = Loop(length, yes, e) <body = b (int64 i, bool go, h) => (on, next) {
            next = Add(h, one)  top = ReduceMax <keepdims = 0> (next)  on = Less(top, limit) }>""",
            "ReduceMax",
        ),
        (
            """y = Loop(length, yes, e) <body = b (int64 i, bool go, h) => (on, next) {
            next = Softmax <axis = 0> (h)  on = Identity(go) }>""",
            "Softmax",
        ),
    ],
)
def test_the_node_that_mixes_is_named(traits, nodes, node):
    stop = traits(TOKENS, f"{SIZES}  {nodes}").proof.stop
    assert stop.mixes and stop.reason.startswith(node)


def test_a_loop_over_time_that_fills_a_list(traits):
    nodes = """blank = SequenceEmpty()  h0 = Gather <axis = 1> (e, n0)
        last, all = Loop(length, yes, h0, blank) <body = b (int64 i, bool go, h, items) => (on, next, more) {
            x = Gather <axis = 1> (e, i)  g = MatMul(h, w)  next = Add(g, x)  more = SequenceInsert(items, next)
            on = Identity(go) }>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (all)"""
    assert traits(TOKENS, f"{SIZES}  {nodes}").proof.stop is None


def test_an_embedding_bag_as_torch_traces_it(traits):
    nodes = """all = Mul(rows, length)  offsets = Range(n0, all, length)  flat = Reshape(ids, back)  size = Shape(flat)
        starts = Concat <axis = 0> (offsets, size)  ends = Slice(starts, l1, endless)  bags = Size(ends)
        y = Loop(bags, yes) <body = b (int64 i, bool go) => (on, mean) {
            a = Gather(starts, i)  b = Gather(ends, i)  u = Unsqueeze(a, l0)  v = Unsqueeze(b, l0)
            bag = Slice(flat, u, v)  vectors = Gather(table, bag)  mean = ReduceMean <keepdims = 0> (vectors, l0)
            on = Identity(go) }>"""
    assert traits(TOKENS, f"{SIZES}  {nodes}").proof.stop is None
    assert traits(TOKENS, f"{SIZES}  {nodes.replace('(starts, i)', '(starts, n0)')}").proof.stop


@pytest.mark.parametrize("last", ["GatherND(e, at)", "ScatterND(e, at, e)"])
def test_coordinates_that_start_with_the_rows_own_number(traits, last):
    nodes = f"""{SIZES}  own = Expand(column, shape)  u = Unsqueeze(own, back)  v = Unsqueeze(ids, back)
        at = Concat <axis = -1> (u, v)  y = {last}"""
    assert traits(TOKENS, nodes).proof.stop is None
    for order in "(v, u)", "(u, u)":
        assert traits(TOKENS, nodes.replace("(u, v)", order)).proof.stop


@pytest.mark.parametrize(
    ("condition", "batches"),
    [
        ("a = Greater(n1, top)  b = GreaterOrEqual(least, n0)  c = And(a, b)", True),
        # A neighbour could make each of these true.
        ("c = Greater(top, n1)", False),
        ("c = Less(least, n0)", False),
        ("a = Greater(n1, top)  b = Less(least, n0)  c = And(a, b)", False),
        ("c = Less(least, top)", False),
    ],
)
def test_an_assertion_on_the_range_of_a_batch(traits, condition, batches):
    nodes = f"""top = ReduceMax <keepdims = 0> (x)  least = ReduceMin <keepdims = 0> (x)  {condition}
        passed = rules.check(c)  y = Neg(x)"""
    assert (traits("int64[n, 2] x", nodes, "onnxtxt").proof.stop is None) == batches


def test_a_request_is_held_to_the_sizes_that_the_proof_took_as_equal(traits):
    inputs = "float[n, s] a, float[n, s] b"
    assert not traits(inputs, "y = Add(a, b)").proof.equal
    nodes = "size = Shape <start = 1> (b)  target = Concat <axis = 0> (back, size)  y = Reshape(a, target)"
    proof = traits(inputs, nodes).proof
    assert proof.equal == [[Axis("a", 1), Axis("b", 1)]]
    merger = Merger(["a", "b"], False, proof.equal)
    groups = [merger.classify({"a": np.ones((2, a)), "b": np.ones((2, b))})[0] for a, b in ((3, 3), (3, 2), (0, 0))]
    assert [group is None for group in groups] == [False, True, True]


@pytest.mark.parametrize(
    ("node", "outcome"),
    [("stated(x, one)", None), ("stated(x, x)", True), ("silent(x)", False), ("mixing(x)", True)],
)
def test_a_kernel_states_its_rule(traits, node, outcome):
    stop = traits("float[n, 4] x", f"y = rules.{node}", "onnxtxt").proof.stop
    assert (stop and stop.mixes) == outcome


@pytest.mark.parametrize(
    ("inputs", "nodes", "harmless"),
    [
        ("float[n, 4] x", "h = MatMul(x, w)  y = Relu(h)", True),
        ("float[3, 4] x", "y = Softmax <axis = 0> (x)", True),
        ("float[n, s] x", "y = Relu(x)", False),
        ("float[n, 4] x", "t = Transpose(x)  y = MatMul(x, t)", False),
        ("float[n, 4] x, int64[2] size", "y = Expand(x, size)", False),
        ("int64[n, 4] x", "y = Mod(x, l2)", False),
        ("float[n, 4] x", "y = NonZero(x)", False),
    ],
)
def test_which_runs_are_harmless(traits, inputs, nodes, harmless):
    assert (traits(inputs, nodes).row_work is not None) == harmless
