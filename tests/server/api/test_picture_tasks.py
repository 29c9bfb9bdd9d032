"""Pictures in, and labels, boxes and masks out, with the clients that people use."""

import base64
import json
import shutil

import numpy as np
import pytest
import urllib3
from huggingface_hub import InferenceClient
from PIL import Image

from tests.support.models import save_text
from tests.support.pictures import CASES, noise, saved
from tests.support.server import Server, opweave, parameters

ANSWERS = list(map(json.loads, (CASES / "answers.jsonl").read_text().splitlines()))
TALL = (CASES / "tall.jpg").read_bytes()
TALL_TEXT = base64.b64encode(TALL).decode()


def reference(model):
    return next(case for case in ANSWERS if case["model"] == model and case["args"]["image"] == "tall.jpg")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    save_text(root / "bare.onnx", "g (float[n, 3, 8, 8] x) => (float[n, 3, 8, 8] y) { y = Neg(x) }")
    save_text(root / "camera/model.onnx", "g (float[n, 3, 8, 8] x) => (float[n, 3, 1, 1] y) { y = GlobalMaxPool(x) }")
    config = parameters(image_format="nv12", image_head="scores") + 'output { name: "y" label_filename: "labels.txt" }'
    (root / "camera/config.pbtxt").write_text(config)
    (root / "camera/labels.txt").write_text("red\ngreen\nblue\n")
    with Server(CASES / "models", root) as server:
        yield server


def assert_boxes(found, case):
    """`found` has a label, a score and four corners for each box."""
    assert [score for _, score, _ in found] == sorted((score for _, score, _ in found), reverse=True)
    limits = (Image.open(CASES / case["args"]["image"]).size[:: -1 if "exif" in case["args"]["image"] else 1]) * 2
    for box in case["expect"]:
        twins = [
            each
            for each in found
            if each[:2] == (box["label"], pytest.approx(box["score"], abs=case["atol"]))
            and np.abs(np.clip(box["box"], 0, limits) - each[2]).max() <= case["pixels"]
        ]
        assert twins or box.get("optional"), box
        found = [each for each in found if each not in twins[:1]]
    assert not found


@pytest.mark.parametrize("case", ANSWERS, ids=lambda case: f"{case['model']}-{case['args']['image']}")
def test_the_hugging_face_client(served, case):
    client = InferenceClient(f"http://{served.addresses['http']}/models/{case['model']}", token="unused")
    found = getattr(client, case["method"])(**case["args"] | {"image": CASES / case["args"]["image"]})
    if case["method"] == "object_detection":
        assert_boxes([(e.label, e.score, [e.box.xmin, e.box.ymin, e.box.xmax, e.box.ymax]) for e in found], case)
    elif case["method"] == "image_classification":
        scores = {each["label"]: each["score"] for each in case["expect"]}
        assert [each.score for each in found] == pytest.approx(list(scores.values())[:5], abs=case["atol"])
        assert [each.score for each in found] == pytest.approx([scores[each.label] for each in found], abs=case["atol"])
    else:
        classes = sum((np.asarray(each.mask) > 0) * (1 + case["expect"]["labels"].index(each.label)) for each in found)
        assert np.mean(classes - 1 != np.asarray(Image.open(CASES / case["expect"]["file"]))) < case["atol"]


def test_a_list_of_pictures_gets_a_list_of_answers(served):
    reply = served.post("/models/tiny-resnet?top_k=1", {"inputs": [TALL_TEXT] * 11})
    assert [[each["label"] for each in labels] for labels in reply.json] == [["harp"]] * 11


def test_a_model_for_camera_frames_has_a_task_too(served):
    reply = served.post("/models/camera", saved(np.full((5, 5, 3), [1, 9, 4], np.uint8)))
    assert [(each["label"], each["score"]) for each in reply.json] == [("green", 9), ("blue", 4), ("red", 1)]


def test_v1_and_v2_take_pictures_and_still_take_tensors(served, transport):
    logits = served.infer(transport, "tiny-resnet", {"picture": np.array([TALL, TALL], object)})["logits"]
    best = np.exp(logits).max(axis=1) / np.exp(logits).sum(axis=1)
    assert best.tolist() == pytest.approx([reference("tiny-resnet")["expect"][0]["score"]] * 2, abs=0.01)
    (row,) = served.post("/v1/models/tiny-resnet:predict", {"instances": [{"b64": TALL_TEXT}]}).json["predictions"]
    assert row == pytest.approx(logits[0].tolist(), abs=1e-3)
    picture = {"name": "picture", "datatype": "BYTES", "shape": [1], "data": [TALL_TEXT]}
    request = {"inputs": [picture], "outputs": [{"name": "logits", "parameters": {"classification": 1}}]}
    assert served.post("/v2/models/tiny-resnet/infer", request).json["outputs"][0]["data"][0].endswith(":harp")
    assert served.post("/v2/models/tiny-detr/infer", {"inputs": [picture]}).status == 200
    assert [each["datatype"] for each in served.get("/v2/models/tiny-resnet").json["inputs"]] == ["FP32"]
    assert served.infer(transport, "bare", {"x": np.ones((1, 3, 8, 8), np.float32)})["y"].max() == -1


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/models/tiny-resnet", TALL[:2000], "damaged"),
        ("/models/tiny-resnet", {"inputs": "A cat sleeps."}, "neither a JPEG"),
        ("/models/tiny-resnet", {"inputs": {"question": "?"}}, "takes a picture"),
        ("/models/tiny-resnet", {"inputs": []}, "from 1 to 64 pictures"),
        ("/models/tiny-resnet", {"inputs": [""] * 65}, "from 1 to 64 pictures"),
        ("/models/tiny-resnet?top_k=0", TALL, "'top_k' is 0"),
        ("/models/tiny-resnet?function_to_apply=tanh", TALL, "'function_to_apply' is 'tanh'"),
        ("/models/tiny-yolo?threshold=50", TALL, "'threshold' is 50"),
        ("/models/tiny-segformer?subtask=panoptic", TALL, "'subtask' is 'panoptic'"),
        ("/models/bare", TALL, "image_mean is needed"),
        ("/v1/models/bare:predict", {"instances": [{"b64": TALL_TEXT}]}, "image_mean is needed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(served, path, body, cause):
    reply = served.post(path, body)
    assert reply.status == 400
    assert cause in reply.json["error"]


@pytest.mark.parametrize("model", ["tiny-timm", "tiny-yolo", "tiny-segformer", "tiny-ssd"])
def test_pictures_of_extreme_shapes(served, model):
    for shape in (1, 1), (1, 20000), (20000, 1):
        assert served.post(f"/models/{model}", saved(noise(*shape))).status == 200


def test_what_was_found_is_shown(served):
    found = "image-classification, 8 labels: short side to 67 (bicubic), centred in 64x64"
    assert found in served.output
    assert found in served.post("/ui/api/model?name=tiny-timm").json["versions"][0]["task"]
    assert found in opweave("inspect", CASES / "models/tiny-timm").stdout


def deepstack(server, route, **fields):
    body, content_type = urllib3.encode_multipart_formdata(fields)
    return server.post(f"/v1/vision/{route}", body, {"Content-Type": content_type})


def test_deepstack(served):
    assert deepstack(served, "custom/list").json == {"success": True, "models": ["tiny-detr", "tiny-ssd", "tiny-yolo"]}
    reply = deepstack(served, "custom/tiny-yolo", image=("image", TALL), min_confidence="0.5").json
    corners = ["x_min", "y_min", "x_max", "y_max"]
    found = [(each["label"], each["confidence"], [each[key] for key in corners]) for each in reply["predictions"]]
    assert_boxes(found, reference("tiny-yolo"))
    assert deepstack(served, "custom/tiny-yolo", image=("image", TALL), min_confidence="0").json["count"] == 20


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("detection", {"image": TALL}, "are all detectors"),
        ("custom/tiny-timm", {"image": TALL}, "is not a detector"),
        ("custom/tiny-yolo", {"picture": TALL}, "field 'image'"),
        ("custom/tiny-yolo", {"image": TALL[:500]}, "damaged"),
        ("custom/tiny-yolo", {"image": TALL, "min_confidence": "high"}, "'min_confidence' is 'high'"),
        ("custom/tiny-yolo", {"image": TALL, "min_confidence": "nan"}, "'min_confidence' is nan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deepstack_errors(served, route, fields, cause):
    reply = deepstack(served, route, **fields)
    assert (reply.status, reply.json["success"]) == (400, False)
    assert cause in reply.json["error"]


def test_deepstack_takes_its_key_from_the_form(tmp_path):
    shutil.copy(CASES / "models/tiny-ssd.tflite", tmp_path)
    (tmp_path / "keys").write_text("a-key-of-some-length infer\n")
    with Server(tmp_path / "tiny-ssd.tflite", "--api-keys", tmp_path / "keys") as server:
        refused = deepstack(server, "detection", image=TALL, api_key="")
        assert (refused.status, refused.json["success"]) == (401, False)
        assert deepstack(server, "detection", image=TALL, api_key="a-key-of-some-length").json["predictions"]


def test_a_small_file_of_many_pixels_counts_against_the_memory_bound():
    large, photo = saved(Image.new("1", (8192, 8192))), saved(Image.new("RGB", (3000, 2000)), "JPEG")
    with Server(CASES / "models", "--max-memory", "200M") as server:
        for path, body in [
            ("/models/tiny-resnet", large),
            ("/v1/models/tiny-resnet:predict", {"instances": [{"b64": base64.b64encode(large).decode()}]}),
        ]:
            reply = server.post(path, body)
            assert reply.status == 413
            assert "decoding a picture of 8192x8192" in reply.json["error"]
        # Each of these needs most of the room, so each must have given it back.
        assert [server.post("/models/tiny-resnet", photo).status for _ in range(3)] == [200] * 3
        reply = server.post("/models/tiny-segformer", saved(Image.new("RGB", (3000, 2400)), "JPEG"))
        assert reply.status == 413
        assert "the answer for 3000x2400" in reply.json["error"]
