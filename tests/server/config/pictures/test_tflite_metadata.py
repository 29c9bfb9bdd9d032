"""The parts of TFLite's metadata that the sample detector does not have. Field numbers are the schema's."""

import io
import math
import zipfile

import flatbuffers
import numpy as np
import pytest

from tests.support.pictures import answer, noise, specs, task_in, tensors_for
from tests.support.tflite import Op, Subgraph, Tensor, model_bytes


def written(builder, value):
    """A map is a table by field number, in which an int is a byte and a float a float32."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [written(builder, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    offsets = {field: written(builder, each) for field, each in value.items() if not isinstance(each, int | float)}
    builder.StartObject(8)
    for field, each in value.items():
        scalars = {int: builder.PrependInt8Slot, float: builder.PrependFloat32Slot}
        scalars.get(type(each), builder.PrependUOffsetTRelativeSlot)(field, offsets.get(field, each), 0)
    return builder.EndObject()


IMAGE = {3: {0: 2, 1: {}}, 4: [{0: 1, 1: {0: np.float32([100]), 1: np.float32([50])}}]}


def described(folder, shapes, outputs, files):
    x, ys = Tensor(shape=(1, 8, 8, 3), name="x"), [Tensor(name=name) for name in shapes]
    builder, packed = flatbuffers.Builder(), io.BytesIO()
    builder.Finish(written(builder, {3: [{2: [IMAGE], 3: outputs}]}), b"M001")
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    metadata = bytes(builder.Output()) if outputs else None
    model = model_bytes(Subgraph([x], ys, [Op("NEG", [x], [y]) for y in ys]), metadata=metadata)
    (folder / "m.tflite").write_bytes(model + packed.getvalue())
    return task_in(folder, (), specs(x=(1, 8, 8, 3)), specs(**shapes), folder / "m.tflite")


def test_a_classifier_with_calibrated_scores(tmp_path):
    output = {4: [{0: 2, 1: {0: 1, 1: 0.125}}], 6: [{0: "en.txt", 2: 2}, {0: "fr.txt", 2: 2}, {0: "curves", 2: 4}]}
    files = {"en.txt": "\ufeffa\r\nb\r\nc\r\n", "fr.txt": "x\ny\nz", "curves": "0.9,2,1\n\n1,1,0,0.5\n"}
    task, picture = described(tmp_path, {"y": (1, 3)}, [output], files), noise(8, 8, 3)
    np.testing.assert_allclose(tensors_for(task, picture)["x"][0], (picture - 100.0) / 50, atol=1e-6)
    found = answer(task, picture, {"y": [[0.25, 0.5, 0.25]]})
    first = pytest.approx(0.9 / (1 + math.exp(-(2 * math.log(0.25) + 1))))
    assert [(each["label"], each["score"]) for each in found] == [("a", first), ("b", 0.125), ("c", 0.125)]


def test_a_detector_with_its_own_order_threshold_and_form_of_box(tmp_path):
    shapes = {"s": (1, 3), "b": (1, 3, 4), "n": (1,), "c": (1, 3)}
    outputs = [
        {0: "score", 4: [{0: 3, 1: {0: 0.25}}]},
        {0: "location", 3: {0: 3, 1: {0: np.uint32([0, 1, 2, 3]), 1: 3, 2: 1}}},
        {0: "number of detections"},
        {0: "category", 6: [{0: "labels", 2: 3}]},
    ]
    task = described(tmp_path, shapes, outputs, {"labels": "cat\ndog"})
    given = {"s": [[0.375, 0.125, 1]], "b": [[[4, 4, 2, 6]] * 3], "n": [2], "c": [[1, 0, 0]]}
    box = {"xmin": 12, "ymin": 2, "xmax": 20, "ymax": 14}
    assert answer(task, noise(16, 32, 3), given) == [{"label": "dog", "score": 0.375, "box": box}]


def test_a_segmenter_has_its_classes_last(tmp_path):
    task = described(tmp_path, {"y": (1, 2, 2, 3)}, [{3: {0: 2, 1: {}}, 6: [{0: "l", 2: 2}]}], {"l": "a\nb\nc"})
    found = answer(task, noise(9, 9, 3), {"y": np.eye(3)[[[[0, 2], [0, 2]]]]})
    assert [each["label"] for each in found] == ["a", "c"]


def test_an_older_ultralytics_export_has_a_literal_and_boxes_from_0_to_1(tmp_path):
    files = {"temp_meta.txt": "{'task': 'detect', 'names': {0: 'cat'}, 'imgsz': [8, 8]}"}
    task = described(tmp_path, {"y": (1, 5, None)}, [], files)
    (found,) = answer(task, noise(32, 32, 3), {"y": [[[0.5], [0.5], [0.5], [0.25], [0.75]]]})
    assert found == {"label": "cat", "score": 0.75, "box": {"xmin": 8, "ymin": 12, "xmax": 24, "ymax": 20}}
