"""A model's files stay inside its folder, however they are named or linked."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opweave
from tests.support import ovx, paddle_models
from tests.support.models import parse

W = np.arange(300, dtype=np.float32)


def save_onnx(folder):
    model = parse("g (float[300] x) => (y) { y = Add(x, w) }", w=W)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w")


def save_paddle(folder):
    ops = [paddle_models.op("elementwise_add", "X=x Y=w", "Out=y")]
    paddle_models.save(folder, {"x": ("f4", [300])}, ops, ["y"], {"w": W})


def save_joined(folder):
    save_paddle(folder)
    (folder / "w").rename(folder / "__params__")


def save_acuity(folder):
    x, y = ovx.Tensor(np.float32, (300,)), ovx.Tensor(np.float32, (300,))
    ovx.save_export(folder, [x], [y], [ovx.Op("ADD", [x, ovx.const(W)], [y])])


def check(folder):
    model = opweave.load(folder)
    (answer,) = model.run({model.inputs[0].name: np.ones(300, np.float32)}).values()
    np.testing.assert_array_equal(answer, W + 1)


def move_and_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.symlink_to(file.rename(target))


@pytest.fixture(params=[save_onnx, save_paddle, save_joined, save_acuity])
def save(request):
    return lambda folder: (folder.mkdir(parents=True), request.param(folder), sorted(folder.iterdir()))[2]


def test_no_link_leads_outside(tmp_path, save):
    folder = tmp_path / "model"
    for file in save(folder):
        if not opweave.formats.is_model_file(file):
            move_and_link(file, tmp_path / "elsewhere")
            with pytest.raises(opweave.ModelError, match=f"{file.name} is a link that leads outside"):
                opweave.load(folder)
            (tmp_path / "elsewhere").replace(file)
    check(folder)


def test_a_kubernetes_volume(tmp_path, save):
    files = save(tmp_path / "..2026_01_01")
    (tmp_path / "..data").symlink_to("..2026_01_01")
    for file in files:
        (tmp_path / file.name).symlink_to(f"..data/{file.name}")
    check(tmp_path)


@pytest.mark.parametrize("blob", ["models--a--b/blobs/{}", "blobs/{}/hash"], ids=["own blobs", "shared blobs"])
def test_the_hubs_cache(tmp_path, save, blob):
    folder = tmp_path / "models--a--b/snapshots/commit/onnx"
    for index, file in enumerate(save(folder)):
        move_and_link(file, tmp_path / blob.format(index))
    check(folder)


def test_versions_share_their_weights(tmp_path):
    (tmp_path / "2").mkdir()
    save_onnx(tmp_path / "2")
    move_and_link(tmp_path / "2/w", tmp_path / "1/w")
    check(tmp_path / "2")


@pytest.mark.parametrize("name", ["../w", "{}/w"])
def test_the_name_of_a_paddle_weight(tmp_path, name):
    name = name.format(tmp_path)
    ops = [paddle_models.op("elementwise_add", f"X=x Y={name}", "Out=y")]
    with pytest.raises(opweave.ModelError, match="weights are missing"):
        opweave.load(paddle_models.save(tmp_path / "model", {"x": ("f4", [300])}, ops, ["y"], {name: W}))


@pytest.mark.parametrize("place", ["initializer", "constant", "default"])
@pytest.mark.parametrize("add", ["Add", "mir.add"])
def test_no_tensor_is_read_from_the_working_directory(tmp_path, monkeypatch, add, place):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_bytes(W.tobytes())
    values = onnx.TensorProto(name="w", dims=[1], data_type=onnx.TensorProto.FLOAT, data_location=1)
    values.external_data.add(key="location", value="private")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([0])), [1])
    model = parse(f"g (float[1] x) => (y) {{ a = {add}(x, w)  y = Neg(a) }}")
    if place == "initializer":
        model.graph.sparse_initializer.append(sparse)
    elif place == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        header = '<domain: "test", opset_import: ["": 21]>'
        model.functions.append(
            onnx.parser.parse_function(header + "f () => (w) { w = Constant <value: tensor = @v> () }")
        )
        model.functions[0].attribute_proto.append(helper.make_attribute("v", values))
        model.graph.node.insert(0, helper.make_node("f", [], ["w"], domain="test"))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(opweave.ModelError, match="kept in 'private'"):
        opweave.load(tmp_path / "model", outputs=["a"])


def test_names_in_capitals_and_a_folder_with_spaces(tmp_path, save):
    for file in save(folder := tmp_path / "Mes modèles (2)"):
        # A weight that the model names is found under exactly that name.
        if file.name != "w":
            file.rename(file.with_name(file.name.upper()))
    check(folder)
