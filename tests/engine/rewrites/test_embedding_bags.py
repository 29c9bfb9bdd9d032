"""An EmbeddingBag in the form that torch's dynamo exporter gives it. onnxruntime's answers are the reference."""

import numpy as np
import pytest

import opweave
from tests.support.models import assert_same, floats, onnxruntime_answers, save_text

MODEL = """g (int64[n, s] x) => (float[n, 4] y)
    <int64 n0 = {0}, int64 n1 = {1}, int64 n2 = {2}, int64 n9 = {9}, int64[1] l0 = {0}, int64[1] flat = {-1}> {
    shape = Shape(x)  length = Gather(shape, n1)  size = Size(x)  starts = Range(n0, size, length)
    ids = Reshape(x, flat)  all = Shape(ids)  offsets = Concat <axis = 0> (starts, all)  bags = Size(starts)
    vectors = Gather(table, ids)  empty = SequenceEmpty()  going = Less(n0, bags)
    results, turns = Loop("", going, empty, n0) <body = b (int64 t, bool c, before, int64 i) => (on, more, next) {
        next = Add(i, n1)  on = Less(next, bags)  %s
        row = If(is_empty) <then_branch = p () => (z) { z = Identity(zeros) }, else_branch = q () => (r) { %s }>
        more = SequenceInsert(before, row) }>
    y = ConcatFromSequence <axis = 0> (results) }"""
BOUNDS = """at = Reshape(i, flat)  at1 = Add(at, n1)  at2 = Add(at, n2)  start = Slice(offsets, at, at1)
    end = Slice(offsets, at1, at2)  is_empty = Equal(start, end)  final = Sub(bags, n1)  is_last = Equal(i, final)
    bag = Slice(vectors, start, end)"""
PLACES = """first = Gather(offsets, i)  stop = Gather(offsets, next)  any = Less(first, stop)
    kept, k = Loop("", any, nothing, first) <body = d (int64 u, bool e, int64[?] places, int64 j) => (go, longer, j1) {
        id = Gather(ids, j)  negative = Less(id, n0)
        own = If(negative) <then_branch = f () => (a) { a = Add(id, n9) },
            else_branch = h () => (o) { o = Identity(id) }>
        pads = Equal(own, n2)  counts = Not(pads)  place = Reshape(j, flat)
        longer = If(counts) <then_branch = l () => (v) { v = Concat <axis = 0> (places, place) },
            else_branch = m () => (w) { w = Identity(places) }>
        j1 = Add(j, n1)  go = Less(j1, stop) }>
    count = Size(kept)  is_empty = Equal(count, n0)"""
MEAN = """r = If(is_last) <else_branch = d () => (mean) { mean = ReduceMean(bag, l0) }, then_branch = e () => (own) {
    sum = ReduceSum(bag, l0)  left = Sub(all, start)  some = Greater(left, n0)
    own = If(some) <then_branch = f () => (v) { by = Cast <to = 1> (left)  v = Div(sum, by) },
        else_branch = h () => (w) { w = Identity(sum) }> }>"""
MAX = """own = If(is_last) <then_branch = d () => (v) { v = Slice(vectors, start, all) },
    else_branch = e () => (w) { w = Identity(bag) }>  r = ReduceMax(own, l0)"""


def proof_of(tmp_path, text):
    """The proof, once the model is seen to answer as the file does."""
    weights = {"table": floats(9, 4), "zeros": np.zeros((1, 4), "f"), "nothing": np.zeros(0, np.int64)}
    model = opweave.load(file := save_text(tmp_path / "model.onnx", text, **weights))
    for x in [[1, 2, 8], [2, -7, 2], [-1, 0, 0]], [[5]]:
        feeds = {"x": np.int64(x)}
        assert_same(model.run(feeds)["y"], onnxruntime_answers(file, feeds)["y"])
    return model.report.traits.proof


@pytest.mark.parametrize(
    ("before", "row"),
    [
        *((BOUNDS, row) for row in ("r = ReduceSum(bag, l0)", MEAN, MAX)),
        *((PLACES, f"bag = Gather(vectors, kept)  r = Reduce{op}(bag, l0)") for op in ("Sum", "Mean", "Max")),
    ],
    ids=["sum", "mean", "max", "padded-sum", "padded-mean", "padded-max"],
)
def test_bags_of_one_size_batch(tmp_path, before, row):
    assert proof_of(tmp_path, MODEL % (before, row)).stop is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Slice(vectors, start, end)", "Slice(vectors, l0, end)"),
        ("Range(n0, size, length)", "Range(n0, size, n2)"),
        ("Sub(all, start)", "Sub(bags, start)"),
    ],
)
def test_a_loop_that_differs_stays(tmp_path, old, new):
    assert proof_of(tmp_path, (MODEL % (BOUNDS, MEAN)).replace(old, new)).stop
