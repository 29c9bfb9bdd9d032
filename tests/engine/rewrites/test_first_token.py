"""A layer whose first token alone is read computes only that, and answers as onnxruntime does on the file."""

import json
import shutil

import pytest

from opweave.formats import Selection
from opweave.loading import load_with
from opweave.rewrites.first_token import keep_first_token
from opweave.runtime.profile import Profiler
from opweave.runtime.session import Settings
from tests.engine.formats.test_safetensors import ARCHIVE, recorded
from tests.support.encoders import STYLES, save_encoder, sentence
from tests.support.models import assert_same, floats, onnxruntime_answers, save_text
from tests.support.passes import after_passes


def tokens_in_products(profiler):
    """How many tokens each matrix product of the first run worked on."""
    events = [e["args"] for e in json.loads((profiler.folder / profiler.sessions[0].end_profiling()).read_text())]
    products = [e for e in events if e.get("op_name") in ("MatMul", "FusedMatMul")]
    return [e["output_type_shape"][0]["float"][-2] for e in products]


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_the_last_layer_of_an_exported_encoder(tmp_path, style, packing):
    file, profiler = save_encoder(tmp_path / "m.onnx", style), Profiler(tmp_path)
    model = load_with(file, Selection(["pooled"]), Settings(packing=packing, profiler=profiler))
    feeds = sentence([1, 1, 1, 0, 0], [0, 1, 0, 1, 1])
    assert_same(model.run(feeds)["pooled"], onnxruntime_answers(file, feeds)["pooled"], 1e-4, 1e-5)
    # The query, both products of attention, its projection, and the two of the feed-forward block.
    assert tokens_in_products(profiler).count(1) == 6
    assert bool(model.report.lengths_input) == packing


@pytest.mark.parametrize("case", ["BertForSequenceClassification", "ViTForImageClassification"])
def test_the_last_layer_of_a_checkpoint(tmp_path, case):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    (feeds, want), profiler = recorded(tmp_path / case), Profiler(tmp_path)
    model = load_with(tmp_path / case, Selection(), Settings(profiler=profiler))
    assert_same(model.run(feeds)["logits"], want["logits"], 1e-4, 2e-5)
    assert tokens_in_products(profiler).count(1) >= 6


FIRST = "y = Gather <axis = 1> (t, first)"


@pytest.mark.parametrize(
    ("nodes", "narrowed"),
    [
        ("y = Slice(h, zero, one, one)", True),
        (f"t = Softmax(h)  {FIRST}", True),
        (f"m = ReduceMean(h, two)  t = Sub(h, m)  {FIRST}", True),
        (f"t = Add(h, places)  {FIRST}", True),
        (f"s = Shape(h)  c = Cast <to = 1> (s)  k = ReduceSum(c, zero)  t = Mul(h, k)  {FIRST}", True),
        (f"s = Shape <start = 1, end = 2> (h)  k = Cast <to = 1> (s)  t = Div(h, k)  {FIRST}", True),
        (f"u = Transpose <perm = [0, 2, 1]> (x)  t = MatMul(h, u)  {FIRST}", True),
        ("y = Gather <axis = 1> (h, one)", False),
        ("y = Gather <axis = 2> (h, first)", False),
        ("y = Slice(h, zero, two, one)", False),
        (f"t = Softmax <axis = 1> (h)  {FIRST}", False),
        (f"t = LayerNormalization <axis = 1> (h, places)  {FIRST}", False),
        (f"m = ReduceMean(h, one)  t = Sub(h, m)  {FIRST}", False),
        (f"m = ReduceMean(h)  t = Sub(h, m)  {FIRST}", False),
        (f"t = Transpose <perm = [0, 2, 1]> (h)  {FIRST}", False),
        (f"u = Transpose <perm = [0, 2, 1]> (h)  t = MatMul(h, u)  {FIRST}", False),
        (f"t = Reshape(h, folded)  {FIRST}", False),
        (f"t = CumSum <reverse = 1> (h, second)  {FIRST}", False),
    ],
)
def test_only_what_takes_each_token_alone_is_narrowed(tmp_path, nodes, narrowed):
    text = f"""g (float[n, s, 4] x) => (y) <int64 first = {{0}}, int64 second = {{1}}, int64[1] zero = {{0}},
        int64[1] one = {{1}}, int64[1] two = {{2}}, int64[3] folded = {{0, 2, 6}}> {{ h = MatMul(x, w)  {nodes} }}"""
    file, feeds = save_text(tmp_path / "m.onnx", text, w=floats(4, 4), places=floats(3, 4)), {"x": floats(2, 3, 4)}
    model = after_passes(file, keep_first_token)
    assert_same(model.run(feeds)["y"], onnxruntime_answers(file, feeds)["y"], 1e-4, 1e-5)
    assert (model.ops[0] == "Slice") == narrowed
