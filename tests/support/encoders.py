"""Small transformer encoders, in the forms that exporters give them."""

import numpy as np

from tests.support.models import floats, save_text

WIDTH, HEADS, WORDS, POSITIONS = 64, 4, 50, 256
STYLES = ["traced", "fused", "norm first"]
"""Opset 11 with spelled-out norms and measured shapes; opset 20 with -1 in shapes; that, with norms ahead of layers."""
_NUMBERS = f"""<int64 first = {{0}}, int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}},
    int64[1] rest = {{-1}}, int64[2] middle = {{1, 2}}, int64[2] split = {{{HEADS}, {WIDTH // HEADS}}},
    int64[1] width = {{{WIDTH}}}, float unit = {{1}}, float square = {{2}}, float tiny = {{1e-5}},
    float lowest = {{-3.4e38}}, float root = {{4}}>"""


def save_encoder(file, style="fused", layers=2):
    """From `input_ids` and `attention_mask` to `tokens`, and to `pooled`, which is made from the first token."""
    traced, nodes = style == "traced", []
    weights = {"words": floats(WORDS, WIDTH), "places": floats(POSITIONS, WIDTH, seed=1)}

    def add(op, *inputs):
        nodes.append(f"v{len(nodes)} = {op}({', '.join(inputs)})")
        return f"v{len(nodes) - 1}"

    def weight(*shape):
        weights[name := f"w{len(weights)}"] = floats(*shape, seed=len(weights)) / np.float32(shape[0] ** 0.5)
        return name

    def dense(x, inputs=WIDTH, outputs=WIDTH):
        return add("Add", weight(outputs), add("MatMul", x, weight(inputs, outputs)))

    def norm(x):
        if not traced:
            return add("LayerNormalization", x, add("Add", unit_gain, weight(WIDTH)), weight(WIDTH))
        centred = add("Sub", x, add("ReduceMean <axes = [-1]>", x))
        variance = add("ReduceMean <axes = [2]>", add("Pow", centred, "square"))
        return add("Div", centred, add("Sqrt", add("Add", variance, "tiny")))

    def reshaped(x, sizes):
        shape = add("Shape", x if traced else "input_ids")
        length = add("Slice", shape, "one", "two") if traced else "rest"
        return add("Reshape", x, add("Concat <axis = 0>", add("Gather", shape, "zero"), length, sizes))

    def attention(x):
        orders = "0, 2, 1, 3", "0, 2, 3, 1", "0, 2, 1, 3"
        q, k, v = (add(f"Transpose <perm = [{order}]>", reshaped(dense(x), "split")) for order in orders)
        scores = add("Softmax <axis = 3>", add("Add", add("Div", add("MatMul", q, k), "root"), hidden))
        return dense(reshaped(add("Transpose <perm = [0, 2, 1, 3]>", add("MatMul", scores, v)), "width"))

    def feed_forward(x):
        return dense(add("Relu" if traced else "Gelu", dense(x, outputs=2 * WIDTH)), inputs=2 * WIDTH)

    weights[unit_gain := "gain"] = np.ones(WIDTH, np.float32)
    mask = add("Cast <to = 1>", "attention_mask")
    mask = add("Unsqueeze <axes = [1, 2]>", mask) if traced else add("Unsqueeze", mask, "middle")
    hidden = add("Mul", add("Sub", "unit", mask), "lowest")
    length = add("Gather", add("Shape", "input_ids"), "one")
    x = add("Add", add("Gather", "words", "input_ids"), add("Slice", "places", "zero", length))
    for block in [attention, feed_forward] * layers:
        x = add("Add", x, block(norm(x))) if style == "norm first" else norm(add("Add", block(x), x))
    pooled = add("Gemm <transB = 1>", add("Gather <axis = 1>", x, "first"), weight(WIDTH, WIDTH), weight(WIDTH))
    text = f"""g (int64[n, s] input_ids, int64[n, s] attention_mask)
        => (float[n, s, {WIDTH}] tokens, float[n, {WIDTH}] pooled)
        {_NUMBERS} {{ {"  ".join(nodes)}  tokens = Identity({x})  pooled = Tanh({pooled}) }}"""
    return save_text(file, text, 11 if traced else 20, **weights)


def sentence(*masks):
    """A request with these rows as its mask."""
    mask = np.array(masks, np.int64)
    return {"input_ids": np.random.default_rng(mask.size).integers(0, WORDS, mask.shape), "attention_mask": mask}
