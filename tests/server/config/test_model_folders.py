"""The files around a model are data, stay inside its folder, and may be saved by any editor."""

import io
import pickle
import zipfile

import numpy as np
import pytest

import opweave
from opweave import TensorSpec
from opweave_server.backends.samples import read_samples
from opweave_server.config.pbtxt import read_spec
from opweave_server.config.task import find_task
from tests.support.models import with_header
from tests.support.server import Server, data, index, parameters, tensor, write_files

GRAPH = '# négation\ng (float[n, 2] "größe") => (float[n, 2] "猫") {\n  "猫" = Neg("größe")\n}\n'
FILES = {
    "1/Modell ü.ONNXTXT": with_header(GRAPH),
    "config.pbtxt": """# Modèle
output [{ name: "猫" label_filename: "étiquettes 1.txt" }]
model_warmup { inputs { key: "größe" value { data_type: TYPE_FP32 dims: [1, 2] input_data_file: "row" } } }
""",
    "étiquettes 1.txt": "café\ngolden retriever\n",
    "warmup/row": bytes(8),
}
STYLES = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
    "unended": str.rstrip,
}


def write(folder, style="clean"):
    return write_files(folder, {n: c if isinstance(c, bytes) else STYLES[style](c).encode() for n, c in FILES.items()})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root, elsewhere = tmp_path_factory.mktemp("my models"), write(tmp_path_factory.mktemp("elsewhere"))
    np.savez(elsewhere / "1/io.npz", **{"in:größe": np.float32([[1, 2]])})
    for style in STYLES:
        write(root / style, style)
    for name, file in {"labels": "étiquettes 1.txt", "warmup": "warmup/row", "samples": "1/io.npz"}.items():
        (write(root / name) / file).unlink(missing_ok=True)
        (root / name / file).symlink_to(elsewhere / file)
    (write(root / "latin") / "étiquettes 1.txt").write_bytes("tea\ncafé".encode("latin-1"))
    # As the kubelet lays a volume out.
    for entry in list(write(root / "volume/..2026_01_01").iterdir()):
        (root / "volume" / entry.name).symlink_to(f"..data/{entry.name}")
    (root / "volume/..data").symlink_to("..2026_01_01")
    with Server(root) as running:
        yield running


@pytest.mark.parametrize("name", [*STYLES, "volume"])
def test_files_as_people_save_them(server, name):
    outputs = [{"name": "猫", "parameters": {"classification": 2}}]
    reply = server.post(
        f"/v2/models/{name}/infer", {"inputs": [tensor([1, 2], [1, 2], name="größe")], "outputs": outputs}
    )
    assert data(reply) == ["-1.000000:0:café", "-2.000000:1:golden retriever"]


@pytest.mark.parametrize("name", ["labels", "warmup", "samples"])
def test_no_link_leads_outside(server, name):
    assert "is a link that leads outside the model's folder" in index(server)[name, "1"][1]


def test_another_encoding_is_named(server):
    assert "étiquettes 1.txt:2: this is not UTF-8" in index(server)["latin", "1"][1]


def test_a_tokenizer_may_not_be_a_link_to_elsewhere(tmp_path):
    write_files(tmp_path, {"m/config.pbtxt": parameters(text_pooling="mean"), "elsewhere.json": "{}"})
    (tmp_path / "m/tokenizer.json").symlink_to(tmp_path / "elsewhere.json")
    ids = TensorSpec("input_ids", np.dtype(np.int64), (None, None))
    with pytest.raises(opweave.ModelError, match="is a link that leads outside"):
        find_task(read_spec(tmp_path / "m"), tmp_path / "m/model.onnx", [ids], [])


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_a_pickle_is_never_loaded(tmp_path):
    np.savez(tmp_path / "io.npz", x=np.array([Touches(tmp_path / "ran")]))
    (tmp_path / "model.onnx").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    for read, name in (read_samples, "io.npz"), (opweave.load, "model.onnx"):
        with pytest.raises(opweave.ModelError, match="pickle"):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_an_array_that_is_only_claimed(tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
    )
    with zipfile.ZipFile(tmp_path / "io.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(opweave.ModelError, match=r"too short for its shape \[1099511627776\]"):
        read_samples(tmp_path / "io.npz")
