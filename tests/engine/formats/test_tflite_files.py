"""What a TFLite or Circle file can hold besides ops, and files that are wrong."""

import io
import struct
import zipfile

import flatbuffers
import numpy as np
import pytest
from circle_schema import circle
from flatbuffers import flexbuffers

import opweave
from opweave.builder.registry import find_op
from opweave.formats.tflite.schema import OP_NAMES
from opweave.model import MissingOpsError
from tests.support.models import assert_same, floats
from tests.support.tflite import Op, Subgraph, Tensor, const, model_bytes, save, table


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.tflite"


def negation(x=None, y=None, name="NEG"):
    x, y = x or Tensor(shape=(2,), name="x"), y or Tensor(name="y")
    return Subgraph([x], [y], [Op(name, [x], [y])])


def passing_on(weights, op="DENSIFY"):
    y = Tensor(weights.dtype if op == "DENSIFY" else np.float32, name="y")
    return Subgraph([], [y], [Op(op, [weights], [y])])


def edited(content, change):
    model = circle.Model.ModelT.InitFromPackedBuf(content)
    change(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def test_every_builtin_is_defined_but_those_that_the_docs_refuse():
    missing = {name for name in OP_NAMES.values() if find_op("tflite", name) is None and "STABLEHLO" not in name}
    assert missing == {
        *("CALL", "DELEGATE", "CONCAT_EMBEDDINGS", "SKIP_GRAM", "CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"),
        *("BCQ_FULLY_CONNECTED", "BCQ_GATHER", "RUN_MODEL", "ATTENTION"),
    }


def test_op_numbers_are_the_schemas():
    published = {code: name for name, code in vars(circle.BuiltinOperator.BuiltinOperator).items() if name.isupper()}
    assert {code: OP_NAMES[code] for code in published} == published


@pytest.mark.parametrize(("identifier", "kind"), [(b"TFL3", "tflite"), (b"CIR0", "circle")])
def test_content_decides_the_format_and_old_op_codes_are_read(tmp_path, identifier, kind):
    (tmp_path / "model.onnx").write_bytes(model_bytes(negation(), identifier=identifier, old_codes=True))
    model = opweave.load(tmp_path)
    assert model.report.format == kind
    assert_same(model.run({"x": [1, -2]})["y"], np.float32([-1, 2]))


def test_specs_give_free_sizes_scales_and_zero_points(file):
    x = Tensor(np.int8, (-1, 3), scale=0.5, zero_point=-3, name="x")
    model = opweave.load(save(file, negation(x, Tensor(np.uint8, scale=0.25, zero_point=9, name="y"), "QUANTIZE")))
    specs = [(spec.dtype, spec.shape, spec.scale, spec.zero_point) for spec in model.inputs + model.outputs]
    assert specs == [(np.int8, (None, 3), 0.5, -3), (np.uint8, (None, 3), 0.25, 9)]


def test_missing_and_repeated_names_are_made_unique(file):
    a, b, c, d = Tensor(shape=(1,)), Tensor(name="y"), Tensor(name="y"), Tensor(name="y_1")
    save(file, Subgraph([a], [b, c, d], [Op("NEG", [a], [b]), Op("SQUARE", [a], [c]), Op("ABS", [a], [d])]))
    answers = opweave.load(file).run({"tensor_0": [3]})
    assert {name: value.item() for name, value in answers.items()} == {"y": -3, "y_2": 9, "y_1": 3}


def test_signatures_pick_a_subgraph_and_give_aliases(file):
    graphs = negation(), negation(name="SQUARE")
    keys = "other", "serving_default"
    signatures = [(keys[i], i, {"in": g.inputs[0]}, {"out": g.outputs[0]}) for i, g in enumerate(graphs)]
    model = opweave.load(save(file, *graphs, signatures=signatures))
    assert (model.inputs[0].aliases, model.outputs[0].aliases) == (("in",), ("out",))
    assert_same(model.run({"in": [2, 3]}, outputs=["out", "y"])["out"], np.float32([4, 9]))
    assert_same(opweave.load(file, outputs=["out"], signature="other").run({"x": [2, 3]})["y"], np.float32([-2, -3]))
    with pytest.raises(opweave.InputError, match="'x' is given twice"):
        model.run({"in": [2, 3], "x": [2, 3]})
    with pytest.raises(opweave.ModelError, match="no signature 'third'; it has 'other', 'serving_default'"):
        opweave.load(file, signature="third")


def test_an_inner_tensor_is_served_without_the_unknown_ops_after_it(file):
    graph, z = negation(), Tensor(name="z")
    save(file, Subgraph(graph.inputs, [z], [*graph.ops, Op("Mystery", graph.outputs, [z])]))
    assert_same(opweave.load(file, outputs=["y"]).run({"x": [1, 2]})["y"], np.float32([-1, -2]))
    with pytest.raises(opweave.ModelError, match="no tensor 'w'"):
        opweave.load(file, outputs=["w"])


def metadata(*label_files):
    """ModelMetadata with one output for each name, whose file, if any, holds labels along its axis."""
    builder = flatbuffers.Builder()

    def holding(field, tables):
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        vector = builder.EndVector()
        builder.StartObject(field + 1)
        builder.PrependUOffsetTRelativeSlot(field, vector, 0)
        return builder.EndObject()

    def associated(name):
        text = builder.CreateString(name)
        builder.StartObject(3)
        builder.PrependUOffsetTRelativeSlot(0, text, 0)
        builder.PrependInt8Slot(2, 2, 0)
        return builder.EndObject()

    outputs = [holding(6, [associated(name)] if name else []) for name in label_files]
    builder.Finish(holding(3, [holding(3, outputs)]), b"M001")
    return bytes(builder.Output())


def labelled_model():
    x, outputs = Tensor(shape=(1, 2), name="x"), [Tensor(name=name) for name in "abc"]
    graph = Subgraph([x], outputs, [Op("NEG", [x], [y]) for y in outputs])
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("pets.txt", "cat\r\ngrey dog\n")
        archive.writestr("three.txt", "1\n2\n3")
    return model_bytes(graph, metadata=metadata(None, "pets.txt", "three.txt")), packed.getvalue()


def test_labels_in_the_zip_go_to_the_output_that_they_fit(file):
    model, packed = labelled_model()
    file.write_bytes(model + packed)
    assert [spec.labels for spec in opweave.load(file).outputs] == [(), ("cat", "grey dog"), ()]
    file.write_bytes(model)
    assert not any(spec.labels for spec in opweave.load(file).outputs)
    file.write_bytes(model + packed[:-30])
    with pytest.raises(opweave.ModelError, match="truncated or damaged: the zip"):
        opweave.load(file)


def block_sparse(columns):
    """A 4x4 matrix in blocks of 2x2, of which each row of blocks has one."""

    def indices(side, values):
        return {f"array{side}Type": 3, f"array{side}": table("Uint8Vector", values=values)}

    listed = table("DimensionMetadata", format=1, **indices("Segments", [0, 1, 2]), **indices("Indices", columns))
    dense = table("DimensionMetadata", denseSize=2)
    levels = [dense, listed, dense, dense]
    sparsity = table("SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=levels)
    return Tensor(np.float32, (4, 4), np.arange(1, 9, dtype=np.float32), name="w", fields={"sparsity": sparsity})


def test_block_sparse_weights(file):
    want = np.float32([[0, 0, 1, 2], [0, 0, 3, 4], [5, 6, 0, 0], [7, 8, 0, 0]])
    assert_same(opweave.load(save(file, passing_on(block_sparse([1, 0])))).run({})["y"], want)


def test_int4_weights_have_the_first_in_the_low_bits(file):
    weights = Tensor("int4", (3,), np.uint8([0x7F, 0x08]), scale=0.5)
    assert_same(opweave.load(save(file, passing_on(weights, "DEQUANTIZE"))).run({})["y"], np.float32([-0.5, 3.5, -4]))


def with_data_after(content, offset):
    def move(model):
        model.buffers[1] = table("Buffer", offset=offset, size=8)

    return edited(content, move).ljust(1024, b"\0") + struct.pack("<2f", 5, 6)


def test_data_may_follow_the_flatbuffer(file):
    file.write_bytes(with_data_after(model_bytes(passing_on(const(floats(2)))), 1024))
    assert_same(opweave.load(file).run({})["y"], np.float32([5, 6]))


def test_every_truncation_is_refused(file):
    content = model_bytes(passing_on(const(floats(8))))
    # The last bytes may be padding.
    for size in range(1, len(content) - 3):
        file.write_bytes(content[:size])
        with pytest.raises(opweave.ModelError, match="truncated or damaged"):
            opweave.load(file)


def test_a_changed_byte_gives_an_answer_or_one_of_our_errors(file):
    x, y = Tensor(shape=(1, 3, 3, 1), name="x"), Tensor(name="y")
    op = Op("CONV_2D", [x, const(floats(1, 2, 2, 1))], [y], {"strideH": 1, "strideW": 1})
    content, refused = model_bytes(Subgraph([x], [y], [op])), 0
    for at, byte in enumerate(content):
        file.write_bytes(content[:at] + bytes([byte ^ 0x81]) + content[at + 1 :])
        try:
            opweave.load(file, threads=1).run({"x": floats(1, 3, 3, 1)})
        except opweave.Error:
            refused += 1
    assert len(content) / 2 < refused < len(content)


def recursive():
    x, y = Tensor(bool, name="x"), Tensor(bool, name="y")
    return Subgraph([x], [y], [Op("IF", [x, x], [y])])


def setting(path, **fields):
    return edited(model_bytes(negation()), lambda model: vars(path(model)).update(fields))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            model_bytes(passing_on(Tensor(shape=(3,), data=floats(2), name="w"))),
            "'w' needs 12 bytes, and its buffer has 8",
        ),
        (model_bytes(passing_on(Tensor(shape=(3,), name="w"))), "'w' has no data"),
        (model_bytes(passing_on(block_sparse([2, 0]))), "sparse tensor 'w' does not fit"),
        (
            model_bytes(passing_on(Tensor(shape=(2**30, 2**30), fields={"isVariable": True}))),
            "limit of 268435456 elements",
        ),
        (model_bytes(passing_on(const(np.int8([1, 2, 3]), scale=[1, 2]))), "has 2 scales along axis 0"),
        (model_bytes(passing_on(const(np.int8([1]), scale=-1))), "scale must be positive"),
        (with_data_after(model_bytes(passing_on(const(floats(2)))), 2**40), "refers to bytes 1099511627776"),
        (setting(lambda model: model.subgraphs[0].operators[0], inputs=[7]), "refers to tensor 7, and has 2"),
        (setting(lambda model: model.subgraphs[0].operators[0], opcodeIndex=5), "refers to op code 5"),
        (setting(lambda model: model.subgraphs[0].tensors[0], type=99), "has the type 99"),
        (model_bytes(recursive()), "nest deeper than the limit of 30"),
        (b"just some text", "lacks the identifier"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_its_cause(file, content, message):
    file.write_bytes(content)
    with pytest.raises(opweave.ModelError, match=message):
        opweave.load(file)


def test_all_unsupported_ops_are_listed_with_advice(file):
    x, listed, y, z = Tensor(name="x"), Tensor("variant"), Tensor(), Tensor(name="z")
    ops = [
        Op("FlexCTCLoss", [x], [listed]),
        Op("FlexXlaSort", [x], []),
        Op("edgetpu-custom-op", [listed], [y], custom_options=b"\xff" * 9),
        Op("Mystery", [y], [z]),
    ]
    with pytest.raises(MissingOpsError) as error:
        opweave.load(save(file, Subgraph([x], [z], ops)))
    for words in (
        *(op.name.replace("Flex", "tf.") for op in ops),
        "export without the delegate",
        "edgetpu_compiler",
        "write a plugin",
    ):
        assert words in str(error.value)


def test_a_plugin_gets_a_custom_ops_options(file):
    @opweave.Dialect("tflite").lowering
    def TestTimes(x: opweave.Value, *, factor: float) -> opweave.Value:
        return x * factor

    graph = negation(name="TestTimes")
    graph.ops[0].custom_options = bytes(flexbuffers.Dumps({"factor": 3}))
    assert_same(opweave.load(save(file, graph)).run({"x": [1, 2]})["y"], np.float32([3, 6]))
