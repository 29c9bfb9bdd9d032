"""The region kernels against onnxruntime's ops of the same meaning."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from opweave.kernels.detection import regions

RNG = np.random.default_rng(0)
MAP = RNG.normal(size=(2, 3, 9, 11)).astype(np.float32)
BOXES = np.float32([[0, 0, 10, 8], [1.3, 2.2, 6.1, 7.4], [4, 4, 4.2, 4.1], [-3, -2.2, 14, 12], [8.6, 1, 13, 3]])
IMAGES = np.array([0, 1, 1, 0, 1])


def onnx_op(name, feeds, **attributes):
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), None) for k, v in feeds.items()
    ]
    node = helper.make_node(name, list(feeds), ["y"], **attributes)
    graph = helper.make_graph([node], name, inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


@pytest.mark.parametrize("samples", [0, 1, 3])
def test_roi_align(samples):
    options = {"output_height": 2, "output_width": 3, "coordinate_transformation_mode": "output_half_pixel"}
    expected = onnx_op("RoiAlign", {"x": MAP, "r": BOXES, "i": IMAGES}, sampling_ratio=samples, **options)
    pooled = regions.roi_align(MAP, BOXES, IMAGES, size=[2, 3], samples=[samples, samples])
    np.testing.assert_allclose(pooled, expected, atol=1e-5)


def test_roi_max_pool():
    rois = np.column_stack([IMAGES, BOXES]).astype(np.float32)
    expected = onnx_op("MaxRoiPool", {"x": MAP, "r": rois}, pooled_shape=[2, 3])
    np.testing.assert_array_equal(regions.roi_max_pool(MAP, BOXES, IMAGES, size=[2, 3]), expected)


def test_a_box_outside_the_batch_is_refused():
    with pytest.raises(ValueError, match="outside the batch"):
        regions.roi_max_pool(MAP, BOXES, IMAGES - 1, size=[2, 3])
