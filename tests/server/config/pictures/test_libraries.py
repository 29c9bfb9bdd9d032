"""The steps that each library's files describe, against that library or against OpenCV."""

import cv2
import numpy as np
import onnx
import pytest

from opweave import ModelError, TensorSpec
from opweave.graph.types import Quantization
from opweave_server.protocol.errors import RequestError
from tests.support import record_pictures
from tests.support.models import assert_same, parse
from tests.support.pictures import answer, noise, specs, task_in, tensors_for

VIT = {"preprocessor_config.json": {"image_processor_type": "ViTImageProcessor", "size": 8}}
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
NORMALIZE = {"mean": MEAN.tolist(), "std": DEVIATION.tolist()}


@pytest.mark.parametrize("index", range(len(record_pictures.FILES)))
def test_tensors_are_those_of_transformers_and_timm(tmp_path, index):
    task = task_in(tmp_path, [record_pictures.FILES[index]])
    # The libraries resize with torchvision, which rounds differently from Pillow, and the record is float16.
    tolerance = 2.2 * max(task.images[0].normalization.scale)
    with np.load(record_pictures.RECORD) as record:
        for place, picture in enumerate(record_pictures.pictures()):
            assert_same(tensors_for(task, picture)["x"][0], np.float32(record[f"{index}_{place}"]), atol=tolerance)


def test_files_with_a_byte_order_mark_and_crlf_read_the_same(tmp_path):
    text = '\ufeff{\r\n"image_processor": {"feature_extractor_type": "ViTFeatureExtractor", "size": 8}\r\n}\r\n'
    assert "stretched to 8x8" in task_in(tmp_path, {"processor_config.json": text}).describe()


@pytest.mark.parametrize("interp", [0, 1, 2])
def test_paddle_detection(tmp_path, interp):
    steps = [
        {"type": "Resize", "target_size": [40, 70], "keep_ratio": True, "interp": interp},
        {"type": "NormalizeImage", "is_scale": True, **NORMALIZE},
        {"type": "Permute"},
        {"type": "PadStride", "stride": 32},
    ]
    files = {"infer_cfg.yml": {"Preprocess": steps, "label_list": ["cat", "dog"], "draw_threshold": 0.6}}
    inputs = specs(image=(None, 3, None, None), scale_factor=(None, 2), im_shape=(None, 2))
    task, picture = task_in(tmp_path, files, inputs, specs(boxes=(None, 6))), noise(97, 61, 3)
    resized = cv2.resize(picture, None, fx=40 / 61, fy=40 / 61, interpolation=interp)
    padded = np.zeros((64, 64, 3), np.float32)
    padded[:, :40] = (resized / 255 - MEAN) / DEVIATION
    tensors = tensors_for(task, picture)
    assert_same(tensors["image"][0], padded.transpose(2, 0, 1), atol=0.02)
    assert_same(tensors["scale_factor"], np.float32([[40 / 61] * 2]))
    assert tensors["im_shape"].tolist() == [[64, 40]]
    rows = [[0, 0.55, 1, 2, 3, 4], [1, 0.75, 5.5, -3, 70, 20], [-1, 0.9, 0, 0, 0, 0]]
    box = {"xmin": 5, "ymin": 0, "xmax": 61, "ymax": 20}
    assert answer(task, picture, {"boxes": rows}) == [{"label": "dog", "score": 0.75, "box": box}]
    assert answer(task, picture, {"boxes": [[-1.0]]}) == []


def paddlex(*steps):
    topk = {"Topk": {"topk": 1, "label_list": [0, 90, 180]}}
    return {"inference.yml": {"PreProcess": {"transform_ops": list(steps)}, "PostProcess": topk}}


def test_paddlex_classifier(tmp_path):
    steps = {"ResizeImage": {"resize_short": 24}}, {"CropImage": {"size": 20}}
    task = task_in(
        tmp_path, paddlex(*steps, {"NormalizeImage": {"scale": "1./255.", **NORMALIZE}}, {"ToCHWImage": None})
    )
    picture = noise(61, 97, 3)
    expected = (cv2.resize(picture, (38, 24))[2:22, 9:29] / np.float32(255) - MEAN) / DEVIATION
    assert_same(tensors_for(task, picture)["x"][0], expected.transpose(2, 0, 1), atol=0.02)
    assert answer(task, picture, {"logits": [[0.25, 0.5, 0.25]]}) == [{"label": "90", "score": 0.5}]


def ultralytics(folder, output, parameters=(), **metadata):
    model = parse("g (float[1] x) => (y) { y = Neg(x) }")
    onnx.helper.set_model_props(
        model, {"task": "detect", "names": "{0: 'cat', 1: 'dog'}", "imgsz": "[32, 32]"} | metadata
    )
    onnx.save(model, folder / "yolo.onnx")
    return task_in(folder, outputs=specs(output0=output), model=folder / "yolo.onnx", **dict(parameters))


def test_ultralytics_letterbox_and_end_to_end_boxes(tmp_path):
    task, picture = ultralytics(tmp_path, (1, 300, 6), end2end="True"), noise(42, 64, 3)
    expected = cv2.copyMakeBorder(cv2.resize(picture, (32, 21)), 5, 6, 0, 0, cv2.BORDER_CONSTANT, value=[114] * 3)
    assert_same(tensors_for(task, picture)["x"][0], expected.transpose(2, 0, 1) / np.float32(255), atol=0.005)
    box = {"xmin": 2, "ymin": 4, "xmax": 20, "ymax": 30}
    assert answer(task, picture, {"output0": [[[1, 7, 10, 20, 0.75, 1]]]}) == [
        {"label": "dog", "score": 0.75, "box": box}
    ]


def test_yolo_suppresses_within_a_class_and_passes_over_extras(tmp_path):
    anchors = [[9, 9, 8, 8, 0.75, 0, 5], [9, 9.5, 8, 8, 0.625, 0, 5], [9, 9, 8, 8, 0.5625, 0.875, 5]]
    task = ultralytics(tmp_path, (1, 7, None), task="pose")
    found = answer(task, noise(32, 32, 3), {"output0": np.transpose(anchors)[None]})
    assert [(each["label"], each["score"]) for each in found] == [("dog", 0.875), ("cat", 0.75)]


@pytest.mark.parametrize("values", [6, 7, 8], ids=["RT-DETR", "YOLOv5", "another"])
def test_a_yolo_with_its_anchors_first_is_not_misread(tmp_path, values):
    assert "is not [batch, 4 + classes, anchors]" in ultralytics(tmp_path, (1, 100, values)).head
    with pytest.raises(RequestError, match="does not fit its object-detection"):
        answer(ultralytics(tmp_path, (1, None, None)), noise(32, 32, 3), {"output0": np.ones((1, 100, values))})


def test_a_size_alone_keeps_the_letterbox_of_the_files(tmp_path):
    task, picture = ultralytics(tmp_path, (1, 6, None), {"image_size": "64x64"}), noise(42, 128, 3)
    expected = cv2.copyMakeBorder(cv2.resize(picture, (64, 21)), 21, 22, 0, 0, cv2.BORDER_CONSTANT, value=[114] * 3)
    assert_same(tensors_for(task, picture)["x"][0], expected.transpose(2, 0, 1) / np.float32(255), atol=0.005)


def test_a_size_alone_keeps_the_crop_of_the_files(tmp_path):
    def tensor(size, **parameters):
        files = {"config.json": {"pretrained_cfg": {"input_size": [3, size, size], "crop_pct": 0.5}}}
        return tensors_for(task_in(tmp_path, files, **parameters), noise(60, 90, 3))["x"]

    assert_same(tensor(8, image_size="16x16"), tensor(16))


def test_metadata_is_never_evaluated(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert "is not a literal" in ultralytics(tmp_path, (1, 6, 100), names=code).head
    assert "image_mean" in task_in(tmp_path, paddlex({"NormalizeImage": {"scale": code}})).reason
    tagged = f"a: !!python/object/apply:builtins.open [{tmp_path / 'ran'}, w]"
    assert "inference.yml" in task_in(tmp_path, {"inference.yml": tagged}).reason
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "image_mean is needed, because no file says"),
        ({"preprocessor_config.json": {"image_processor_type": "Novel"}}, "does not know the image processor 'Novel'"),
        ({"preprocessor_config.json": "{"}, "not valid JSON"),
        ({"preprocessor_config.json": VIT["preprocessor_config.json"] | {"size": -1}}, "-1 is not a number of pixels"),
        ({"preprocessor_config.json": VIT["preprocessor_config.json"] | {"size": 9}}, "image_size is needed"),
        ({"config.json": {"pretrained_cfg": {}}}, "the field 'input_size' is missing"),
        (paddlex({"DetResizeForTest": {}}), "does not know the step 'DetResizeForTest'"),
    ],
)
def test_nothing_is_guessed(tmp_path, files, cause):
    reason = task_in(tmp_path, files, specs(x=(1, 3, 8, 8))).reason
    assert cause in reason
    assert "the parameter image_" in reason


def test_other_models_have_no_picture_task(tmp_path):
    for shape in (None, 64), (None, 8, 4, 4), (None,) * 4:
        assert task_in(tmp_path, inputs=specs(x=shape)) is None


def test_parameters_override_files(tmp_path):
    picture = noise(8, 8, 3)
    task = task_in(tmp_path, VIT, image_scale="1", image_channels="bgr", image_head="sigmoid", image_labels="a,b,c")
    assert_same(tensors_for(task, picture)["x"][0], np.float32(picture[..., ::-1] - 127.5).transpose(2, 0, 1))
    assert answer(task, picture, {"logits": [[-1.0, 0, -2]]}, top_k=1) == [{"label": "b", "score": 0.5}]
    assert "image_head" in task_in(tmp_path, VIT).head
    with pytest.raises(ModelError, match="image_head is detr, but no output"):
        task_in(tmp_path, VIT, image_head="detr")


@pytest.mark.parametrize(("dtype", "shift"), [(np.uint8, 0), (np.int8, 128)])
def test_a_quantised_input_takes_the_levels_as_its_integers(tmp_path, dtype, shift):
    quantization = Quantization.of(np.float32(1 / 128), dtype(100), np.dtype(dtype))
    inputs, picture = [TensorSpec("x", np.dtype(dtype), (1, 8, 8, 3), quantization=quantization)], noise(8, 8, 3)
    assert_same(tensors_for(task_in(tmp_path, inputs=inputs), picture)["x"][0], dtype(picture.astype(int) - shift))


def test_transparency_is_dropped_as_the_library_does_or_else_goes_over_white(tmp_path):
    clear, inputs = np.zeros((8, 8, 4), np.uint8), specs(x=(1, 3, 8, 8))
    assert (tensors_for(task_in(tmp_path, inputs=inputs, image_format="picture"), clear)["x"] == 255).all()
    assert (tensors_for(task_in(tmp_path, VIT, inputs), clear)["x"] == -1).all()


def test_embeddings(tmp_path):
    tokens, picture = {"last_hidden_state": [[[1.0, 2], [3, 6]]]}, noise(8, 8, 3)
    outputs = specs(last_hidden_state=(None, None, 2))
    assert "no file says how to pool" in task_in(tmp_path, VIT, outputs=outputs).head
    assert answer(task_in(tmp_path, VIT, outputs=outputs, image_head="mean_embedding"), picture, tokens) == [2, 4]
    dinov2 = VIT | {"config.json": {"model_type": "dinov2"}}
    assert answer(task_in(tmp_path, dinov2, outputs=outputs), picture, tokens) == [1, 2]
    pooled = task_in(tmp_path, VIT, outputs=[*outputs, *specs(pooler_output=(None, 2))])
    assert answer(pooled, picture, {"pooler_output": [[7.0, 8]]}) == [7, 8]


def test_rt_detr_gives_a_box_for_each_class_over_the_threshold(tmp_path):
    files = VIT | {"config.json": {"architectures": ["RTDetrForObjectDetection"], "id2label": {"0": "a", "1": "b"}}}
    task = task_in(tmp_path, files, outputs=specs(logits=(None, 2, 2), pred_boxes=(None, 2, 4)))
    outputs = {"logits": [[[1.0, 2], [-1, -2]]], "pred_boxes": [[[0.5, 0.5, 0.5, 0.25], [0, 0, 0, 0]]]}
    box = {"xmin": 8, "ymin": 6, "xmax": 24, "ymax": 10}
    assert answer(task, noise(16, 32, 3), outputs) == [
        {"label": label, "score": pytest.approx(1 / (1 + np.exp(-logit))), "box": box}
        for label, logit in (("b", 2), ("a", 1))
    ]


@pytest.mark.parametrize(
    ("form", "code"),
    [("nv12", cv2.COLOR_YUV2RGB_NV12), ("nv21", cv2.COLOR_YUV2RGB_NV21), ("yuv420", cv2.COLOR_YUV2RGB_I420)],
)
def test_frames_are_video_range_as_in_opencv(tmp_path, form, code):
    frame = noise(12, 8).clip(16, 235)
    task = task_in(tmp_path, inputs=specs(x=(1, 8, 8, 3)), image_format=form)
    assert_same(task.prepare({"x": frame[None]})["x"][0], np.float32(cv2.cvtColor(frame, code)), atol=1)


def test_full_range_frames(tmp_path):
    frame = noise(8, 8, 3)
    task = task_in(tmp_path, inputs=specs(x=(1, 8, 8, 3)), image_format="yuv444", image_range="full")
    expected = cv2.cvtColor(frame[..., [0, 2, 1]].copy(), cv2.COLOR_YCrCb2RGB)
    assert_same(task.prepare({"x": frame.transpose(2, 0, 1)[None]})["x"][0], np.float32(expected), atol=1)
