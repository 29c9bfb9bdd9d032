"""Small files that claim much. Each is loaded in one child process, under a cap on memory and CPU time."""

import json
import re
import subprocess
import sys

import flatbuffers
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opweave
from tests.support import nd4j, ovx, paddle_models, tflite
from tests.support.graphdef import X, text_node
from tests.support.models import parse, save_text, with_header

CHILD = """
import json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import opweave
for path in sys.argv[1:]:
    try:
        opweave.load(path, threads=1)
        print(json.dumps("it loaded"), flush=True)
    except opweave.ModelError as error:
        print(json.dumps(str(error)), flush=True)
"""
ELEMENTS, NESTING, OPS = "limit of 268435456 elements", "limit of 30", "limit of 200000 ops"
HUGE = [1 << 20, 1 << 20]


def saved(file, content):
    file.write_bytes(content.encode() if isinstance(content, str) else content.SerializeToString())
    return file


def onnx_weight(folder, op, sparse):
    model = parse(f"g (float[1] x) => (y) {{ y = {op}(x, w) }}")
    if sparse:
        parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, HUGE))
    else:
        model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=HUGE, raw_data=b"1234")
    return saved(folder / "m.onnx", model)


def nested_ifs(depth):
    body = "y0 = Neg(x)"
    for n in range(depth):
        other = f"else_branch = e{n} () => (float[1] z{n}) {{ z{n} = Abs(x) }}"
        body = f"y{n + 1} = If(c) <then_branch = t{n} () => (float[1] y{n}) {{ {body} }}, {other}>"
    return f"g (float[1] x) => (float[1] y{depth}) {{ c = Cast <to = 9> (x)  {body} }}"


def growing_loops(depth):
    body = "w0 = Concat <axis = 0> (v0, v0)"
    for n in range(depth):
        edges = f"(int64 i{n}, bool c{n}, float[] v{n}) => (bool d{n}, float[] w{n})"
        body = f"w{n + 1} = Loop(one, , x) <body = b{n} {edges} {{ d{n} = Identity(c{n})  {body} }}>"
    return with_header(f"g (float[1] x) => (w{depth}) <int64 one = {{1}}> {{ {body} }}")


def doubling_functions(depth):
    header = '<domain: "test", opset_import: ["": 21, "test": 1]>'
    calls = [f"{header} f{n} (x) => (y) {{ a = test.f{n + 1}(x)  y = test.f{n + 1}(a) }}" for n in range(depth)]
    return " ".join(
        ["g (float[1] x) => (y) { y = test.f0(x) }", *calls, f"{header} f{depth} (x) => (y) {{ y = Neg(x) }}"]
    )


def tf_functions(folder, depth, calls):
    def call(name, given, n):
        return text_node(name, "PartitionedCall", given, f=f'func {{ name: "f{n}" }}', Tout="list { type: DT_FLOAT }")

    def function(n):
        nodes = [call(f"c{at}", "x", n + 1) for at in range(calls)] if n < depth else [text_node("c0", "Neg", "x")]
        inputs = [f"c{at}:output:0" for at in range(len(nodes))]
        body = "".join([*nodes, text_node("y", "AddN", *inputs)]).replace("node {", "node_def {")
        signature = f'signature {{ name: "f{n}" input_arg {{ name: "x" }} output_arg {{ name: "y" }} }}'
        return f'function {{ {signature} {body} ret {{ key: "y" value: "y:sum:0" }} }}'

    return saved(folder / "m.pbtxt", f"{X}{call('y', 'x', 0)} library {{ {''.join(map(function, range(depth + 1)))} }}")


def tf_fills(folder):
    """Each is within the limit, and together they are not."""
    fill = "tensor { dtype: DT_INT8 tensor_shape { dim { size: 100000000 } } int_val: 1 }"
    return saved(folder / "m.pbtxt", "".join(text_node(f"c{n}", "Const", value=fill) for n in range(99)))


def tf_switches(folder):
    chain = [text_node(f"s{n + 1}", "Switch", f"s{n}", "s0") for n in range(40)]
    return saved(folder / "m.pbtxt", "".join([text_node("s0", "Placeholder", dtype="type: DT_BOOL"), *chain]))


def tflite_aliases(folder):
    """Each of its 20,000 op codes is the same table, with the same long name."""
    builder = flatbuffers.Builder()
    name = builder.CreateString("a" * 1_000_000)
    builder.StartObject(4)
    builder.PrependInt8Slot(0, 32, 0)
    builder.PrependUOffsetTRelativeSlot(1, name, 0)
    code = builder.EndObject()
    builder.StartVector(4, 20_000, 4)
    for _ in range(20_000):
        builder.PrependUOffsetTRelative(code)
    codes = builder.EndVector()
    builder.StartObject(2)
    builder.PrependUOffsetTRelativeSlot(1, codes, 0)
    builder.Finish(builder.EndObject(), b"TFL3")
    (folder / "m.tflite").write_bytes(builder.Output())
    return folder


def tflite_tensor(folder, weight):
    x, y = tflite.Tensor(np.float32, [1]), tflite.Tensor(np.float32, [1])
    return tflite.save(folder / "m.tflite", tflite.Subgraph([x], [y], [tflite.Op("ADD", [x, weight], [y])]))


def paddle_weight(folder):
    ops, weights = [paddle_models.op("elementwise_add", "X=x Y=w", "Out=y")], {"w": np.float32([1])}
    paddle_models.save(folder, {"x": ("f4", [1])}, ops, ["y"], weights)
    described = paddle_models.message("Tensor", dtype=5, dims=HUGE).SerializeToString()
    (folder / "w").write_bytes(bytes(16) + len(described).to_bytes(4, "little") + described + bytes(4))
    return folder


def paddle_blocks(folder, depth, uses):
    paddle_models.save(folder, {"x": ("f4", [1])}, [paddle_models.op("subgraph", "", "", sub_block=1)], ["x"])
    program = paddle_models.message("Program").FromString((folder / "__model__").read_bytes())
    for index in range(1, depth + 1):
        program.blocks.add(ops=[paddle_models.op("subgraph", "", "", sub_block=index + 1)] * uses * (index < depth))
    return saved(folder / "__model__", program)


def samediff_weight(folder):
    file = nd4j.save_samediff(folder / "m.fb", {}, {"w": np.ones(777, np.float32)}, nd4j.node("y", (1, 3), "w"))
    file.write_bytes(file.read_bytes().replace(np.int64([1, 777]).tobytes(), np.int64([1, 1 << 40]).tobytes()))
    return file


def acuity(folder, old, new):
    x, y = ovx.Tensor(np.float32, (7,)), ovx.Tensor(np.float32, (7,))
    file = ovx.save_export(folder, [x], [y], [ovx.Op("ADD", [x, ovx.const(np.ones(7, np.float32))], [y])])
    file.write_text(file.read_text().replace(old, new))
    return file


MACROS = "".join(f"\n#define M{n} M{n + 1} M{n + 1}" for n in range(40)) + "\n#define M40\nM0 return graph;"
CLAIMS = {
    "onnx dense": (lambda f: onnx_weight(f, "Add", sparse=False), "damaged.*1048576"),
    "onnx sparse": (lambda f: onnx_weight(f, "Add", sparse=True), ELEMENTS),
    "mixed dense": (lambda f: onnx_weight(f, "mir.add", sparse=False), "damaged.*1048576"),
    "mixed sparse": (lambda f: onnx_weight(f, "mir.add", sparse=True), ELEMENTS),
    "onnx nesting": (lambda f: saved(f / "m.onnx", parse(nested_ifs(31))), NESTING),
    "onnxtxt nesting": (lambda f: saved(f / "m.onnxtxt", with_header(nested_ifs(40))), NESTING),
    "growing loops": (lambda f: saved(f / "m.onnxtxt", growing_loops(28)), "limit of 8"),
    "onnx functions": (lambda f: saved(f / "m.onnx", parse(doubling_functions(25))), OPS),
    "onnxtxt functions": (lambda f: saved(f / "m.onnxtxt", with_header(doubling_functions(25))), OPS),
    "onnx calls": (lambda f: saved(f / "m.onnx", parse(doubling_functions(2000))), NESTING),
    "graphdef fills": (tf_fills, ELEMENTS),
    "graphdef functions": (lambda f: tf_functions(f, 25, 2), OPS),
    "graphdef calls": (lambda f: tf_functions(f, 40, 1), NESTING),
    "graphdef switches": (tf_switches, NESTING),
    "graphdef results": (lambda f: saved(f / "m.pbtxt", X + text_node("y", "Unpack", "x", num="i: 9999999999")), OPS),
    "tflite aliases": (tflite_aliases, "limit of 16 times"),
    "tflite state": (
        lambda f: tflite_tensor(f, tflite.Tensor(np.float32, HUGE, fields={"isVariable": True})),
        ELEMENTS,
    ),
    "tflite dense": (lambda f: tflite_tensor(f, tflite.Tensor(np.float32, HUGE, np.float32([1]))), "buffer has 4"),
    "paddle weight": (paddle_weight, "needs 4398046511104 bytes"),
    "paddle nesting": (lambda f: paddle_blocks(f, 40, 1), NESTING),
    "paddle blocks": (lambda f: paddle_blocks(f, 20, 9), OPS),
    "samediff weight": (samediff_weight, "has 777 elements"),
    "acuity weight": (lambda f: acuity(f, "size[0] = 7", "size[0] = 1 << 40"), "needs 4398046511104 bytes"),
    "acuity macros": (lambda f: acuity(f, "return graph;", MACROS), "limit of 1000000 tokens"),
    "acuity squares": (lambda f: acuity(f, "return graph;", "int a = 3;" + "a = a * a;" * 99), "64 bits"),
    "acuity index": (lambda f: acuity(f, "input.tensors[1]", "input.tensors[999999999]"), "limit of 4096"),
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    paths = [make(tmp_path_factory.mktemp("claim")) for make, _ in CLAIMS.values()]
    done = subprocess.run([sys.executable, "-c", CHILD, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(zip(CLAIMS, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("name", CLAIMS)
def test_a_claim_is_refused_by_name_under_a_cap(verdicts, name):
    assert re.search(CLAIMS[name][1], verdicts[name])


@pytest.mark.parametrize("binary", [True, False])
def test_nesting_up_to_the_limit_runs(load_text, binary):
    assert load_text(nested_ifs(30), binary=binary).run({"x": [2.0]})["y30"] == -2


def test_functions_within_the_limit_run(tmp_path):
    assert opweave.load(tf_functions(tmp_path, 4, 2)).run({"x": [1.0]})["y"] == -16


BIG = 1 << 30


@pytest.mark.parametrize(
    ("op", "sizes", "attributes"),
    [
        ("nearest_interp X=x OutSize=n", [BIG, BIG], {}),
        ("bilinear_interp_v2 X=x OutSize=n", [BIG, BIG], {}),
        ("fill_constant ShapeTensor=n", [BIG, BIG], {}),
        ("uniform_random ShapeTensor=n", [BIG, BIG], {}),
        ("tile X=x RepeatTimes=n", [BIG, BIG], {}),
        ("expand_v2 X=x Shape=n", [BIG, BIG, 2, 2], {}),
        ("pad2d X=x Paddings=n", [BIG] * 4, {"mode": "edge"}),
        ("range Start=zero End=n Step=one", [BIG], {}),
        ("linspace Start=zero Stop=one Num=n", [BIG], {}),
    ],
)
def test_a_size_that_a_request_gives_to_a_paddle_op(tmp_path, op, sizes, attributes):
    kind, slots = op.split(" ", 1)
    inputs, weights = (
        {"x": ("f4", [1, 1, 2, 2]), "n": ("i4", [len(sizes)])},
        {"zero": np.int32([0]), "one": np.int32([1])},
    )
    model = opweave.load(
        paddle_models.save(tmp_path, inputs, [paddle_models.op(kind, slots, "Out=y", **attributes)], ["y"], weights)
    )
    with pytest.raises(opweave.InputError, match=f"paddle.{kind}.*{ELEMENTS}"):
        model.run({"x": np.ones((1, 1, 2, 2), np.float32), "n": sizes})


@pytest.mark.parametrize(
    ("op", "sizes", "cause"),
    [("SEGMENT_SUM", [0, BIG], ELEMENTS), ("BROADCAST_TO", [1 << 26, 1, 1], "does not broadcast")],
)
def test_a_size_that_a_request_gives_to_a_tflite_op(tmp_path, op, sizes, cause):
    x, n, y = tflite.Tensor(shape=(2, 9999), name="x"), tflite.Tensor(np.int32, [len(sizes)], name="n"), tflite.Tensor()
    model = opweave.load(tflite.save(tmp_path / "m.tflite", tflite.Subgraph([x, n], [y], [tflite.Op(op, [x, n], [y])])))
    with pytest.raises(opweave.InputError, match=f"tflite.{op}.*{cause}"):
        model.run({"x": np.ones((2, 9999), np.float32), "n": sizes})


@pytest.mark.parametrize("method", [0, 1, 2])
def test_a_resize_that_a_file_makes_huge(tmp_path, method):
    text = f"g (float[1, 1, 2, 2] x) => (y) {{ y = ovx.RESIZE <type = {method}, size = [60000, 60000]> (x) }}"
    with pytest.raises(opweave.ModelError, match="would pass the limit"):
        opweave.load(save_text(tmp_path / "m.onnxtxt", text))


RUNNING_CHILD = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import opweave
for path, feeds in json.load(sys.stdin):
    try:
        print(json.dumps(f"it gave {opweave.load(path, threads=1).run(feeds)['y'].shape}"), flush=True)
    except opweave.Error as error:
        print(json.dumps(str(error)), flush=True)
"""


def tflite_request(op, feeds, weights=(), **options):
    def make(folder):
        arrays = {name: np.array(given) for name, given in feeds.items()}
        dtypes = {"f": np.float32, "i": np.int32}
        inputs = [tflite.Tensor(dtypes[a.dtype.kind], a.shape, name=name) for name, a in arrays.items()]
        y = tflite.Tensor(name="y")
        node = tflite.Op(op, [*inputs, *map(tflite.const, weights)], [y], options)
        return tflite.save(folder / "m.tflite", tflite.Subgraph(inputs, [y], [node]))

    return make, feeds


def tf_request(op, feeds):
    def placeholder(name, array):
        dtype = "DT_FLOAT" if array.dtype.kind == "f" else "DT_INT32" if op.startswith("Resize") else "DT_INT64"
        shape = f"shape {{ {'dim { size: -1 } ' * array.ndim}}}"
        return text_node(name, "Placeholder", dtype=f"type: {dtype}", shape=shape)

    inputs = "".join(placeholder(name, np.array(given)) for name, given in feeds.items())
    return lambda folder: saved(folder / "m.pbtxt", inputs + text_node("y", op, *feeds)), feeds


def paddle_resize(op, size):
    inputs, ops = (
        {"x": ("f4", [1, 1, 1, 4096]), "n": ("i4", [2])},
        [paddle_models.op(op, "X=x OutSize=n", "Out=y")],
    )
    return lambda folder: paddle_models.save(folder, inputs, ops, ["y"]), {"x": [[[[1.0] * 4096]]], "n": size}


def sparse_lookup(bags):
    """Of means, which take the most work."""
    feeds = {"ids": [1], "at": [[0] * (len(bags) + 1)], "n": [*bags, 1], "weights": [2.0]}
    return tflite_request("EMBEDDING_LOOKUP_SPARSE", feeds, [np.ones((2, 4), np.float32)], combiner=1)


PIXEL, STRIP, ROWS = [[[[1.0] * 3]]], [[[[1.0]] * 4096]], [[1.0], [2.0]]
TF_SEGMENTS = [f"Segment{name}" for name in ("Sum", "Prod", "Max", "Min", "Mean")]
REQUESTS = {
    **{
        f"{op} {size}": (request(op, {"x": PIXEL, "n": size}), verdict)
        for request, ops in (
            (tflite_request, ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]),
            (tf_request, ["ResizeBilinear", "ResizeNearestNeighbor"]),
        )
        for op in ops
        for size, verdict in (
            ([1 << 14, 1 << 14], ELEMENTS),
            ([BIG, BIG], ELEMENTS),
            ([-BIG, -BIG], "not positive"),
            ([0, 2], "not positive"),
            ([500, 600], "it gave (1, 500, 600, 3)"),
        )
    },
    # The result is small, and the image between the two axes' steps is not.
    "tflite steps": (tflite_request("RESIZE_NEAREST_NEIGHBOR", {"x": STRIP, "n": [1 << 20, 1]}), ELEMENTS),
    "tf steps": (tf_request("ResizeNearestNeighbor", {"x": STRIP, "n": [1 << 20, 1]}), ELEMENTS),
    "paddle nearest steps": (paddle_resize("nearest_interp", [1 << 20, 1]), ELEMENTS),
    "paddle bicubic steps": (paddle_resize("bicubic_interp_v2", [1 << 20, 1]), ELEMENTS),
    "lookup past": (sparse_lookup([1 << 28]), ELEMENTS),
    "lookup wraps": (sparse_lookup([1 << 22] * 3), ELEMENTS),
    "lookup negative": (sparse_lookup([-2, -2]), "a size is negative"),
    "lookup below": (sparse_lookup([1 << 11, 1 << 11]), "it gave (2048, 2048, 4)"),
    "scatter wraps": (tflite_request("SCATTER_ND", {"at": [[0, 0, 0]], "x": [1.0], "n": [1 << 22] * 3}), ELEMENTS),
    "tflite unsorted": (tflite_request("UNSORTED_SEGMENT_MAX", {"x": ROWS, "ids": [0, 1], "n": [BIG]}), ELEMENTS),
    "tf unsorted": (tf_request("UnsortedSegmentMax", {"x": ROWS, "ids": [0, 1], "n": BIG}), ELEMENTS),
    **{
        f"{op} {last}": (tf_request(op, {"x": ROWS, "ids": [0, last]}), ELEMENTS)
        for op in TF_SEGMENTS
        for last in (1 << 28, 2**63 - 1)
    },
    # Half a GiB of zeros, which leaves no room under the cap for several int64 arrays of that length.
    **{
        f"{op} below": (tf_request(op, {"x": ROWS, "ids": [0, (1 << 27) - 1]}), f"it gave ({1 << 27}, 1)")
        for op in ("SegmentMax", "SegmentMean")
    },
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    calls = [(str(make(tmp_path_factory.mktemp("request"))), feeds) for (make, feeds), _ in REQUESTS.values()]
    done = subprocess.run(
        [sys.executable, "-c", RUNNING_CHILD], input=json.dumps(calls), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(zip(REQUESTS, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("name", REQUESTS)
def test_a_size_that_a_request_gives_under_a_cap(answers, name):
    assert REQUESTS[name][1] in answers[name]


@pytest.mark.parametrize(("op", "first"), [("SegmentMax", -1), ("SegmentMin", -4), ("SegmentMean", -2.5)])
def test_segments_that_are_mostly_empty(tmp_path, op, first):
    make, feeds = tf_request(op, {"x": [[-1.0], [-4.0], [-np.inf]], "ids": [3, 3, 999]})
    wanted = np.zeros((1000, 1), np.float32)
    wanted[3], wanted[999] = first, -np.inf
    np.testing.assert_array_equal(opweave.load(make(tmp_path)).run(feeds)["y"], wanted, strict=True)


@pytest.mark.parametrize(
    "call", ["output_shape = [1, 60000, 60000, 1]", "scales = [1.0, 30000.0, 30000.0, 1.0]"], ids=["shape", "scales"]
)
def test_a_mir_resize_that_a_file_makes_huge(tmp_path, call):
    text = f"g (float[1, 2, 2, 1] x) => (y) {{ y = mir.resizeIm <{call}> (x) }}"
    with pytest.raises(opweave.ModelError, match=ELEMENTS):
        opweave.load(save_text(tmp_path / "m.onnxtxt", text))


@pytest.mark.parametrize("size", [{"out_h": 60000, "out_w": 60000}, {"scale": 30000.0}])
def test_a_paddle_resize_that_a_file_makes_huge(tmp_path, size):
    ops = [paddle_models.op("nearest_interp", "X=x", "Out=y", align_corners=False, **size)]
    with pytest.raises(opweave.ModelError, match=ELEMENTS):
        opweave.load(paddle_models.save(tmp_path, {"x": ("f4", [1, 1, 2, 2])}, ops, ["y"]))
