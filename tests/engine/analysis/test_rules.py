"""Each op's rule against onnxruntime: the rows are put on every axis of every operand in turn."""

import itertools
import re

import numpy as np
import pytest

from opweave.analysis.effects import RULES, Mixes, NoRule
from opweave.analysis.flow import Flow, Place
from opweave.analysis.symbols import count
from tests.support.proofs import Probe, assert_parts, assert_shapes

SIZE = 4
"""Of every axis, and so of the batch: a rule that takes one axis for another is then not saved by a failure."""
TYPES = {"f": "float", "i": "int64", "j": "int32", "b": "bool", "s": "string", "u": "uint8"}
MS, ML = "com.microsoft.", "ai.onnx.ml."
TREE = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_values = [0., 0., 0.], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0]"""
FOUR = "[1., -2., 3., 0.5]"


def each(ops, arguments, domain=""):
    return [f"{domain}{op}{arguments}" for op in ops.split()]


# An operand is a letter for its type, its rank, and a letter to tell it from others. [1, 2] is a constant of integers,
# {1.5} one of floats, W2x4 random weights, and q and z a scale and a zero point.
EXAMPLES = [
    *each("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid", "(f2)"),
    *each("HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid", "(f2)"),
    *each("Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Dropout Shape Size Transpose NonZero", "(f2)"),
    *each("Gelu QuickGelu FastGelu", "(f2)", MS),
    *each("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Pow PRelu Sub Sum", "(f3, f2)"),
    *each("And Or Xor", "(b2, b1)"),
    *each("BitwiseAnd BitwiseOr BitwiseXor", "(i2, i1)"),
    *each("ReduceSum ReduceL1 ReduceL2 ReduceSumSquare ReduceMean ReduceMin ReduceMax ReduceProd", "(f3, [-2])"),
    *each("ReduceLogSum ReduceLogSumExp ReduceSum", " <keepdims = 0> (f3, [0])"),
    *each("ArgMax ArgMin Softmax LogSoftmax Hardmax LpNormalization Flatten", " <axis = 1> (f3)"),
    *each("AveragePool LpPool MaxPool", " <kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1> (f4)"),
    *each("AveragePool MaxPool", ' <kernel_shape = [3], strides = [3], auto_pad = "SAME_UPPER"> (f3)'),
    *each("GlobalAveragePool GlobalLpPool GlobalMaxPool MeanVarianceNormalization", "(f4)"),
    *each("DepthToSpace SpaceToDepth", " <blocksize = 2> (f4)"),
    *each("LayerNormalization", " <axis = 1> (f3, f2)"),
    *each("SimplifiedLayerNormalization LayerNormalization", "(f3, f1)"),
    *each("SkipLayerNormalization SkipSimplifiedLayerNormalization", "(f3, f3a, f1)", MS),
    *each("QLinearAdd QLinearMul", "(u2, q, z, u1, q, z, q, z)", MS),
    *each("QLinearSigmoid QLinearLeakyRelu QLinearGlobalAveragePool", "(u4, q, z, q, z)", MS),
    *each("QuantizeLinear", "(f2, q, z)", MS),
    *each("DequantizeLinear", "(u2, q, z)", MS),
    *each("Binarizer Normalizer", "(f2)", ML),
    *each("MatMul", "(f3, f3a)"),
    "MatMul(f2, f1)",
    "MatMul(f1, f3)",
    "MatMul(f2, f4)",
    "MatMulInteger(u2, u2a, z, z)",
    "QLinearMatMul(u3, q, z, u2, q, z, q, z)",
    f"{MS}MatMulIntegerToFloat(u2, u2a, q, f1)",
    f"{MS}FusedMatMul <transA = 1, transB = 1> (f3, f2)",
    f'{MS}FusedGemm <activation = "Relu"> (f2, f2a, f1)',
    f'{MS}FusedConv <activation = "Relu"> (f3, W2x4x3)',
    f"{MS}QLinearAveragePool <kernel_shape = [2, 2]> (u4, q, z, q, z)",
    f"{MS}BiasGelu(f2, f1)",
    f"{MS}MurmurHash3 <positive = 0> (j2)",
    f"{MS}Attention <num_heads = 2> (f3, W4x12, W12, j2)",
    f"2 {MS}EmbedLayerNormalization(j2, j2a, W9x4, W9x4, W9x4, W4, W4, j2b)",
    "Gemm <transA = 1> (f2, f2a, f2b)",
    "Gemm <transB = 1> (f2, f2a, f1)",
    'Einsum <equation = "...ij,...jk->...ik"> (f3, f3a)',
    'Einsum <equation = "bi,ji"> (f2, f2a)',
    'Einsum <equation = "abc,cb->ba"> (f3, f2)',
    "Not(b2)",
    "BitwiseNot(i2)",
    'BitShift <direction = "LEFT"> (u2, u1)',
    "Mod <fmod = 1> (f2, f1)",
    "Where(b1, f2, f3)",
    "Cast <to = 9> (f2)",
    "CastLike(i2, f1)",
    "Clip(f2, {-0.5}, {0.5})",
    "StringConcat(s2, s1)",
    'RegexFullMatch <pattern = "a.*"> (s2)',
    'StringNormalizer <case_change_action = "UPPER", locale = "C"> (s1)',
    "QuantizeLinear <axis = 0> (f2, f1, u1)",
    "DequantizeLinear(u2, f1, u1)",
    "DequantizeLinear <block_size = 1> (u2, f2)",
    "ReduceSum <noop_with_empty_axes = 1> (f2)",
    "CumSum(f3, [1])",
    "CumSum <reverse = 1> (f2, [0])",
    "2 TopK <axis = 1> (f3, [2])",
    "2 MaxPool <kernel_shape = [2]> (f3) !",
    "InstanceNormalization(f3, f1, f1a)",
    "GroupNormalization <num_groups = 2> (f3, W4, W4)",
    "LRN <size = 3> (f4)",
    "BatchNormalization(f3, W4, W4, f1, f1a)",
    "Trilu(f3)",
    "ReverseSequence(f3, i1)",
    "ReverseSequence <batch_axis = 0, time_axis = 1> (f3, i1)",
    "Det(f3)",
    "Reshape(f3, [0, -1])",
    "Reshape(f3, [-1, 4])",
    "Reshape(f3, [4, -1, 2, 2])",
    "Reshape(f3, [2, -1, 4])",
    "Unsqueeze(f2, [0, -1])",
    "u = Unsqueeze(f2, [1])  Squeeze(u, [-2])",
    "Transpose <perm = [1, 2, 0]> (f3)",
    "s = Shape(f3)  Expand(f2, s)",
    "s = Shape(f2)  ConstantOfShape(s)",
    "s = Shape <end = 1> (f2)  n = Squeeze(s)  o = Size({1.})  r = Range(o, n, o)  Identity(f2)",
    "Tile(f2, [1, 2])",
    "Concat <axis = 1> (f3, f3a)",
    "2 Split <axis = 1, num_outputs = 2> (f3)",
    "2 Split(f2, [1, 3])",
    "Slice(f3, [1, 0], [3, 9000000000], [-1, 0])",
    "Slice(f2, [-9], [-9000000000], [1], [-1])",
    "Slice(f2, [-1], [-9000000000], [1], [-2])",
    'Pad <mode = "reflect"> (f3, [0, 1, 0, 0, 2, 0])',
    "Gather <axis = 1> (f3, i2)",
    "Gather(f2, i1)",
    "GatherElements <axis = 1> (f2, i2)",
    "u = Unsqueeze(i2, [-1])  GatherND <batch_dims = 1> (f3, u)",
    "u = Unsqueeze(i1, [-1])  GatherND(f2, u)",
    "ScatterElements <axis = 1> (f2, i2, f2a)",
    "u = Unsqueeze(i1, [-1])  ScatterND(f2, u, f2a)",
    "OneHot <axis = 1> (i2, [5], {0., 1.})",
    "Compress <axis = 1> (f2, b1)",
    "RoiAlign <sampling_ratio = 2> (f4, f2, i1)",
    "g = Slice(f4a, [0], [2], [3])  GridSample(f4, g)",
    "u = Unsqueeze(f2, [-1])  DFT(u)",
    "u = Unsqueeze(f2, [-1])  o = Size({1.})  STFT(u, o, W2)",
    "Conv <pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]> (f4, W2x4x3x2, W2)",
    "Conv <group = 2, pads = [1, 1]> (f3, W6x2x3)",
    "ConvTranspose <group = 2, strides = [2], pads = [1, 0], output_padding = [1]> (f3, W4x3x3)",
    "ConvInteger(u3, u3a)",
    "QLinearConv(u3, q, z, u3a, q, z, q, z)",
    'Resize <mode = "linear"> (f4, "", {1., 1., 1.5, 2.})',
    'Resize <mode = "linear"> (f3, "", {1., 1., 2.}) !',
    'Resize <mode = "cubic"> (f2, "", {1., 2.}) !',
    'Resize <axes = [1]> (f3, "", "", [7])',
    "2 RNN <hidden_size = 4> (f3, W1x4x4, W1x4x4)",
    'h = Unsqueeze(f2, [0])  2 GRU <hidden_size = 4> (f3, W1x12x4, W1x12x4, "", j1, h)',
    '3 LSTM <hidden_size = 2, direction = "bidirectional"> (f3, W2x8x4, W2x8x2)',
    "s = SplitToSequence <keepdims = 0, axis = 1> (f3)  o = Size({1.})  SequenceAt(s, o)",
    """s = SplitToSequence <keepdims = 0> (f3)  n = SequenceLength(s)  t = SequenceErase(s)  v = SequenceInsert(t, f2)
        ConcatFromSequence <axis = 1, new_axis = 1> (v)""",
    "s = SequenceEmpty()  t = SequenceInsert(s, f2)  v = SequenceInsert(t, f2a)  ConcatFromSequence <axis = 1> (v)",
    f"{ML}Scaler <offset = {FOUR}, scale = {FOUR}> (f2)",
    f"{ML}Imputer <imputed_value_floats = {FOUR}, replaced_value_float = nan> (f2)",
    f"{ML}LinearRegressor <coefficients = {FOUR}, intercepts = [1.]> (f2)",
    f"{ML}SVMRegressor <coefficients = {FOUR}, rho = [1.], kernel_params = [0., 0., 0.]> (f2)",
    f"2 {ML}LinearClassifier <coefficients = {FOUR}, intercepts = [1.], classlabels_ints = [0, 1]> (f2)",
    f"""2 {ML}SVMClassifier <coefficients = [1., -1.], support_vectors = [1., 2., 3., 4., 0., 1., 0., 1.], rho = [0.],
        vectors_per_class = [1, 1], kernel_params = [1., 0., 3.], classlabels_ints = [0, 1]> (f2)""",
    f"""{ML}TreeEnsembleRegressor <{TREE}, n_targets = 2, target_treeids = [0, 0], target_nodeids = [1, 2],
        target_ids = [0, 1], target_weights = [1., 2.]> (f2)""",
    f"""2 {ML}TreeEnsembleClassifier <{TREE}, classlabels_int64s = [0, 1], class_treeids = [0, 0],
        class_nodeids = [1, 2], class_ids = [0, 0], class_weights = [0.2, 0.9]> (f2)""",
    f"{ML}OneHotEncoder <cats_int64s = [0, 2, 3]> (i2)",
    f"{ML}LabelEncoder <keys_int64s = [0, 2], values_floats = [5., 6.]> (i2)",
    f'{ML}CategoryMapper <cats_int64s = [0], cats_strings = ["a"]> (s2)',
    f"{ML}FeatureVectorizer <inputdimensions = [4, 4]> (f2, f2a)",
    f"{ML}ArrayFeatureExtractor(f2, i1)",
    f"{ML}ArrayFeatureExtractor(f1, i2)",
    *(
        f"""t = {MS}Tokenizer <mark = 0, mincharnum = 1, pad_value = "#", separators = [" "]> (s1)  u = Flatten(t)
        TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts = [0],
        ngram_indexes = [0, 1], pool_strings = ["a", "{word}"]> (u) {never}"""
        for word, never in (("b", ""), ("#", "!"))
    ),
]
# Other opsets, and ops that onnxruntime only takes with operands in layouts of its own.
ELSEWHERE = {
    "Scatter": (9, "Scatter <axis = 1> (f2, i2, f2a)"),
    "Upsample": (9, "Upsample(f4, {1., 1., 2., 2.})"),
    "Softmax": (11, "Softmax(f3)"),
    "Slice": (9, "Slice <starts = [1], ends = [3], axes = [1]> (f2)"),
    "Pad": (9, "Pad <pads = [0, 1, 0, 0]> (f2)"),
    "ReduceSum": (11, "ReduceSum <axes = [1]> (f3)"),
    "RMSNormalization": (23, "RMSNormalization(f3, f1)"),
    "Attention": (23, "Attention(f4, f4a, f4b, f4c)"),
    "Swish": (24, "Swish(f2)"),
    "NonMaxSuppression": (21, "NonMaxSuppression(f3, f3a, [2]) !"),
    "MatMulNBits": (21, f"{MS}MatMulNBits <K = 4, N = 2, bits = 4, block_size = 16> (f3, P2x1x8, W2)"),
    "MatMulBnb4": (21, f"{MS}MatMulBnb4 <K = 4, N = 4, block_size = 16, quant_type = 1> (f3, P8, W1)"),
}


def build(folder, example, opset):
    """The last node gets one result, or as many as the number before it says. `!` marks one that always mixes."""
    weights, rng = {"q": np.float32(0.1), "z": np.uint8(3)}, np.random.default_rng(0)

    def constant(array):
        weights[name := f"c{len(weights)}"] = array
        return name

    def random(match):
        shape = tuple(map(int, match[2].split("x")))
        return constant(rng.standard_normal(shape, "f") if match[1] == "W" else rng.integers(0, 255, shape, np.uint8))

    text = re.sub(r"(?<!= )\[([-\d, ]+)\]", lambda m: constant(np.int64(m[1].split(","))), example.rstrip("! "))
    text = re.sub(r"\{(.*?)\}", lambda m: constant(np.float32(m[1].split(","))), text)
    text = re.sub(r"\b([WP])([\dx]+)\b", random, text)
    *earlier, last = re.split(r"(?<=\))\s\s+", text)
    results, last = re.match(r"(\d? ?)(.*)", last, re.S).groups()
    nodes = "  ".join([*earlier, f"{', '.join(f'y{n}' for n in range(int(results or 1)))} = {last}"])
    operands = sorted(set(re.findall(r"\b[fijbsu]\d[a-c]?\b", text)))
    inputs = ", ".join(f"{TYPES[name[0]]}[{', '.join('?' * int(name[1]))}] {name}" for name in operands)
    return Probe(folder, f"g ({inputs}) => (y0) {{ {nodes} }}", opset, **weights), operands


def operand(name, rng):
    shape = (SIZE,) * int(name[1])
    if name[0] == "s":
        return rng.choice(np.array(["a", "b a", "a a b c", "c"], object), shape)
    dtype = TYPES[name[0]].replace("float", "float32")
    return (
        rng.standard_normal(shape) if name[0] == "f" else rng.integers(0, 2 if name[0] == "b" else 4, shape)
    ).astype(dtype)


def spoilt(array, axis, part, value):
    """The floats of all other rows are set to a value that survives a product with 0."""
    if array.dtype.kind != "f":
        return array
    result, own = np.full_like(array, value), (slice(None),) * axis + (part,)
    result[own] = array[own]
    return result


@pytest.mark.parametrize(
    ("opset", "example"), [*((21, example) for example in EXAMPLES), *ELSEWHERE.values()], ids=lambda x: str(x)[:40]
)
def test_a_rule_is_true_of_its_op(tmp_path, opset, example):
    probe, names = build(tmp_path, example, opset)
    rng, rows, compared = np.random.default_rng(1), count("rows", "rows"), 0
    arrays = {name: operand(name, rng) for name in names}
    together = probe.run(arrays)
    assert together
    for axes in itertools.product(*([None, *range(int(name[1]))] for name in names)):
        held = {name: axis for name, axis in zip(names, axes, strict=True) if axis is not None}
        facts = probe.facts({n: tuple(rows if held.get(n) == a else SIZE for a in range(int(n[1]))) for n in names})
        flow = Flow(facts, {value: (Place(held[value.name]),) for value in probe.graph.inputs if value.name in held})
        flow.follow(probe.graph)
        if not held:
            assert not any(isinstance(effect, NoRule) for effect in facts.effects.values())
        if flow.stops:
            continue
        assert_shapes(facts, together, sizes := {rows: SIZE})
        for part in slice(0, 1), slice(1, SIZE):
            cut = {name: arrays[name][(slice(None),) * axis + (part,)] for name, axis in held.items()}
            alone = probe.run(arrays | cut)
            assert alone, f"it fails alone with rows on {held}"
            compared += assert_parts(flow, together, alone, part, sizes)
            for value in np.nan, np.inf:
                if hostile := probe.run(
                    arrays | {name: spoilt(arrays[name], held[name], part, value) for name in held}
                ):
                    assert_parts(flow, hostile, alone, part, sizes)
    assert compared or example.endswith("!") or example.startswith(("Shape", "Size", "NonZero", "MeanVariance"))


def test_every_rule_has_an_example():
    shown = {
        op for text in (*EXAMPLES, *(text for _, text in ELSEWHERE.values())) for op in re.findall(r"[\w.]+", text)
    }
    for op in RULES.keys() - shown - {f"{ML}TreeEnsemble"}:
        # Kernels' rules are tested with their models. Any other must always say that its op mixes.
        if not op.startswith("kernel."):
            with pytest.raises(Mixes):
                RULES[op](None)
