"""Products and sums beside convolutions are folded, and the answers stay those of onnxruntime on the plain model."""

import pytest

from opweave.rewrites.passes import Target
from tests.engine.rewrites.test_rewrites import rewritten, run_lowered
from tests.support.models import assert_same, floats, onnxruntime_answers, parse

WEIGHTS = {"w": floats(4, 4, 3, 3), "g": floats(6, 2, 3, 3), "c": floats(4, 1, 1), "k": floats(1), "row": floats(6)}
# Each body, and how many of its Mul and Add must stay.
BODIES = {
    "after": ("t = Conv(x, w) u = Mul(c, t) v = Add(u, k) y = Mul(v, k)", 0),
    "after a transposed one": ("t = ConvTranspose(x, w) u = Add(t, c) y = Mul(u, c)", 0),
    "before a grouped one": ("t = Mul(x, c) u = Add(t, k) v = Mul(u, k) y = Conv<group = 2>(v, g)", 0),
    "before padding": ("t = Add(x, c) y = Conv<pads = [1, 1, 1, 1]>(t, w)", 1),
    "scaled before padding": ("t = Mul(x, k) u = Add(t, c) y = Conv<pads = [1, 1, 1, 1]>(u, w)", 0),
    "read twice": ("t = Conv(x, w) u = Mul(t, c) y = Sub(u, t)", 1),
    "not by channel": ("t = Conv(x, w) y = Mul(t, row)", 1),
}


@pytest.mark.parametrize("name", BODIES)
def test_folding(name, tmp_path):
    (body, left), feeds = BODIES[name], {"x": floats(2, 4, 5, 8)}
    model = parse(f"g (float[n, 4, 5, 8] x) => (y) {{ {body} }}", **WEIGHTS)
    lowered = rewritten(model, Target(channel_block=4), tmp_path)
    got = run_lowered(lowered, feeds)
    assert_same(got, onnxruntime_answers(model, feeds)["y"], rtol=1e-4, atol=1e-4)
    assert sum(node.op in ("Mul", "Add") for node in lowered.graph.nodes) == left
