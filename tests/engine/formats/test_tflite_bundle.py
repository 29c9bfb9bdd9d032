"""MediaPipe's bundles."""

import io
import zipfile

import numpy as np
import pytest

import opweave
from tests.support.server import Server
from tests.support.tflite import Op, Subgraph, Tensor, model_bytes


def model(op):
    x, y = Tensor(shape=(1,), name="x"), Tensor(shape=(1,), name="y")
    return model_bytes(Subgraph([x], [y], [Op(op, [x], [y])]))


def bundle(members, start=b"\0\0"):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return start + stream.getvalue()


NESTED = {"negate.tflite": model("NEG"), "inner.task": bundle({"square.tflite": model("SQUARE")}), "notes.txt": b"?"}


def answer(file, **options):
    return opweave.load(file, **options).run({"x": np.float32([3])})["y"]


@pytest.mark.parametrize("start", [b"", b"\0\0"])
def test_a_bundle_of_one(tmp_path, start):
    (tmp_path / "a.task").write_bytes(bundle({"in/b.tflite": model("NEG"), "__MACOSX/in/._b.tflite": b"?"}, start))
    assert answer(tmp_path) == answer(tmp_path, signature="b") == answer(tmp_path, signature="serving_default") == -3


def test_members_of_one_name(tmp_path):
    (tmp_path / "a.task").write_bytes(bundle({"p/m.tflite": model("NEG"), "q/m.tflite": model("SQUARE")}))
    assert (answer(tmp_path, signature="p_m"), answer(tmp_path, signature="q_m")) == (-3, 9)


def test_the_server_serves_each_model(tmp_path):
    (tmp_path / "hands.task").write_bytes(bundle(NESTED))
    (tmp_path / "one.task").write_bytes(bundle({"m.tflite": model("ABS")}))
    with Server(tmp_path) as server:
        for name, y in {"hands_negate": -3, "hands_square": 9, "one": 3}.items():
            assert server.post(f"/v1/models/{name}:predict", {"inputs": [3]}).json == {"outputs": [y]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (bundle(NESTED), "pick one with `signature`: negate, square"),
        (bundle(NESTED)[:-30], "truncated or damaged"),
        (bundle({"notes.txt": b"?"}), "holds no .tflite model"),
        (bundle({"zeros.tflite": bytes(1 << 20)}), "100 times its size"),
    ],
    ids=["several", "truncated", "none", "large"],
)
def test_refusals(tmp_path, content, cause):
    (tmp_path / "a.task").write_bytes(content)
    with pytest.raises(opweave.ModelError, match=cause):
        opweave.load(tmp_path)
