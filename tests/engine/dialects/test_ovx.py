"""ovxlib's ops and attributes that no case shows, against plain NumPy, OpenCV and onnxruntime."""

import cv2
import numpy as np
import pytest

import opweave
from opweave.kernels.indexing.hashing import projected_bits
from tests.support.models import assert_same, floats, onnxruntime_answers, parse
from tests.support.ovx import Op, Tensor, const, run_op, save_onnx

F32, I32 = np.float32, np.int32


@pytest.fixture
def run(tmp_path):
    return lambda *arguments, **attributes: run_op(tmp_path, *arguments, **attributes)


def standard(text, x, **weights):
    graph = parse(f"g (float{list(x.shape)} x) => (y) {{ y = {text} }}", **weights)
    return onnxruntime_answers(graph, {"x": x})["y"]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_results_round_half_to_even_and_saturate(run):
    x = F32([-300, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 300])
    for result in Tensor(np.int8, scale=1.0), Tensor(np.int8):
        assert run("DATACONVERT", [x], [result]).tolist() == [-128, -2, -2, 0, 0, 2, 2, 127]
    assert run("CAST", [x], [np.int8]).tolist() == [-128, -2, -1, 0, 0, 1, 2, 127]
    assert run("ADD", [np.uint8([200]), np.uint8([100])], [np.uint8]).tolist() == [255]
    assert run("ADD", [I32([2**30 + 1]), I32([2])], [I32]).tolist() == [2**30 + 3]


def test_plumbing(run):
    x = floats(2, 3)
    for y in run("NOOP", [x], [F32] * 3):
        assert_same(y, x)
    assert run("EXTRA_ENDING", [x], [Tensor(np.uint8, (1, 4))], value=0x04030201, length=3).tolist() == [[1, 2, 3, 0]]
    with pytest.raises(opweave.ModelError, match=r"NBG.*compiled for one NPU.*export\.data"):
        run("NBG", [x], url="network_binary.nb")


def test_imageprocess(run):
    x = floats(1, 3, 8, 9)
    attributes = {"crop.enable": 1, "crop.start": [1, 2, 0, 0], "crop.length": [6, 5, 3, 1], "reverse_channel": 1}
    attributes |= {"resize.type": "VSI_NN_IMAGEPROCESS_RESIZE_BILINEAR", "resize.length": [4, 7, 3, 1]}
    attributes |= {"mean.type": "VSI_NN_IMAGEPROCESS_MEAN_CHANNEL", "mean.mean_value": [1.0, 2, 3], "mean.scale": 0.5}
    resized = cv2.resize(x[0, ::-1, 2:7, 1:7].transpose(1, 2, 0).copy(), (4, 7))
    assert_same(
        run("IMAGEPROCESS", [x], **attributes)[0], ((resized - F32([1, 2, 3])) / 2).transpose(2, 0, 1), atol=1e-5
    )
    assert_same(run("IMAGEPROCESS", [x]), x.transpose(0, 3, 1, 2))


def test_convolutions(run):
    x, w, bias = floats(2, 4, 5, 6), floats(4, 3, 2, 3, seed=1), floats(6)
    want = standard("ConvTranspose <group = 2, strides = [1, 2], pads = [1, 0, 0, 1]> (x, w, b)", x, w=w, b=bias)
    assert_same(
        run("DECONVOLUTION", [x, w.swapaxes(0, 1), bias], group=2, stride=[2, 1], pad=[0, 1, 1, 0]), want, atol=1e-5
    )
    w = floats(1, 8, 2, 2)
    mirrored = np.pad(x, [(0, 0), (0, 0), (0, 1), (2, 0)], "reflect")
    want = standard("Conv <group = 4, dilations = [1, 2]> (x, w)", mirrored, w=w.swapaxes(0, 1))
    got = run("CONV2D", [x, w], multiplier=2, dilation=[2, 1], pad=[2, 0, 0, 1], pad_mode="VSI_NN_PAD_MODE_REFLECT")
    assert_same(got, want, atol=1e-5)


def test_a_quantised_net_runs_in_integer_kernels(tmp_path, session_ops):
    x, summed, y = (Tensor(np.int8, shape, scale=0.5) for shape in ((1, 8, 6, 6), None, None))
    kernel = const(np.ones((1, 8, 3, 3), np.int8), scale=np.linspace(0.1, 0.2, 8), axis=1)
    ops = [Op("CONV2D", [x, kernel, const(np.ones(8, I32))], [summed], {"multiplier": 1}), Op("RELU", [summed], [y])]
    counts = session_ops(save_onnx(tmp_path / "net.onnx", [x], [y], ops))
    assert (counts["QLinearConv"], counts["DequantizeLinear"]) == (1, 0)


def test_pools(run):
    x, window = floats(2, 2, 5, 6), {"ksize": [3, 2], "stride": [2, 2], "pad": [1, 1, 1, 0]}
    window["round_type"], onnx = "VSI_NN_ROUND_FLOOR", "kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 0, 1]"
    for kind, counts in ("AVG", 1), ("AVG_ANDROID", 0):
        want = standard(f"AveragePool <{onnx}, count_include_pad = {counts}> (x)", x)
        assert_same(run("POOL", [x], type=f"VX_NN_POOLING_{kind}", **window), want)
    y, index = run("MAXPOOLWITHARGMAX", [x], [F32, I32], **window)
    assert_same(y, standard(f"MaxPool <{onnx}> (x)", x))
    assert_same(x.ravel()[index], y)


@pytest.mark.parametrize(("kind", "flag"), [("CUBIC", cv2.INTER_CUBIC), ("AREA", cv2.INTER_AREA), ("BILINEAR", 1)])
def test_resize(run, kind, flag):
    x, options = floats(1, 10, 15, 3), {"half_pixel_centers": 1, "cubic_coeff_a": -0.75, "factor": 0.4}
    y = run("RESIZE", [x], type=f"VSI_NN_INTERPOLATION_{kind}", layout="VSI_NN_RESIZE_LAYOUT_NHWC", **options)
    assert_same(y[0], cv2.resize(x[0], (6, 4), interpolation=flag), atol=1e-5)


def test_slices_and_repeats_count_from_the_innermost_axis(run):
    x = floats(3, 4, 5)
    ranges = {"begin_dims": [3, 1, 0], "end_dims": [0, 2, 2], "stride_dims": [-2, 1, 1]}
    assert_same(run("STRIDED_SLICE", [x], end_mask=1, shrink_axis_mask=2, **ranges), x[:2, 1, 3::-2])
    assert_same(run("REPEAT", [x], axis=1, repeat_host=[0, 2, 0, 0, 1]), x.repeat([0, 2, 0, 0, 1], axis=2))
    y = run("EXPAND_BROADCAST", [x[0]], shape=[5, 2, 4], dimensions=[0, 2])
    assert_same(y, np.stack([x[0]] * 2, axis=1))


def lstm_steps(x, w, r, bias, h, c, forget_bias=0):
    outputs = []
    for item in x:
        into, forget, new, out = (item @ w[at].T + h @ r[at].T + bias[at] for at in range(4))
        c = sigmoid(forget + forget_bias) * c + sigmoid(into) * np.tanh(new)
        outputs.append(h := sigmoid(out) * np.tanh(c))
    return np.stack(outputs), c


def test_lstm_takes_any_number_of_steps_in_onnxruntimes_lstm(tmp_path, session_ops):
    w, r, bias = floats(4, 3, 5), floats(4, 3, 3, seed=1), floats(4, 3, seed=2)
    x, y, zeros = Tensor(shape=("steps", 2, 5)), Tensor(), np.zeros((2, 3), F32)
    operands = [x, None, None, *map(const, [*w, *r]), None, None, None, *map(const, bias)]
    file = save_onnx(tmp_path / "lstm.onnx", [x], [y], [Op("LSTM", operands, [y], {"forget_bias": 1.0})])
    assert session_ops(file)["LSTM"] == 1
    for given in floats(1, 2, 5), floats(7, 2, 5):
        want, _ = lstm_steps(given, w, r, bias, zeros, zeros, forget_bias=1)
        assert_same(opweave.load(file).run({"input0": given})["output0"], want, atol=1e-5)


@pytest.mark.parametrize("reset_after", [0, 1])
@pytest.mark.parametrize("gates", ["SIGMOID", "HARD_SIGMOID"])
def test_gru(run, tmp_path, session_ops, reset_after, gates):
    x, h, w, r, bias = floats(2, 4, 5), floats(2, 3), floats(3, 3, 5), floats(3, 3, 3, seed=1), floats(6, 3, seed=2)
    options = {"recurrent_activation": f"VSI_NN_ACT_{gates}", "reset_after": reset_after}
    y = run("GRU", [x, h, *w, *r, *bias], **options)
    assert session_ops(tmp_path / "op.onnx")["GRU"] == (gates == "SIGMOID")
    gate = sigmoid if gates == "SIGMOID" else lambda v: np.clip(v / 5 + 0.5, 0, 1)
    for item in x.swapaxes(0, 1):
        update, reset = (gate(item @ w[at].T + h @ r[at].T + bias[at] + bias[3 + at]) for at in (0, 1))
        back = reset * (h @ r[2].T + bias[5]) if reset_after else (reset * h) @ r[2].T + bias[5]
        h = update * h + (1 - update) * np.tanh(item @ w[2].T + bias[2] + back)
    assert_same(y, h, atol=1e-5)


def test_quantized_16bit_lstm(run):
    rng = np.random.default_rng(0)
    x, h, w, r = (rng.integers(0, 256, shape, np.uint8) for shape in ((2, 2), (2, 3), (4, 3, 2), (4, 3, 3)))
    bias, c = rng.integers(-9999, 9999, (4, 3), I32), rng.integers(-2000, 2000, (2, 3), np.int16)
    unit = {"scale": 1 / 128, "zero_point": 128}
    operands = [*(const(each, **unit) for each in (x, *w, *r)), *(const(each, scale=2**-14) for each in bias)]
    results = [Tensor(np.int16, scale=2**-11), Tensor(np.uint8, **unit)]
    got = run("QUANTIZED_16BIT_LSTM", [*operands, const(c, scale=2**-11), const(h, **unit)], results)
    both = np.concatenate([r, w], axis=2) / 128 - 1
    y, c = lstm_steps([x / 128 - 1], both[..., :2], both[..., 2:], bias / 2**14, h / 128 - 1, c / 2**11)
    assert_same(got[0], np.int16(np.rint(c * 2**11)), atol=1)
    assert_same(got[1], np.uint8(np.rint(y[0] * 128 + 128)), atol=1)


def test_sparse_lsh_packs_the_dense_bits_with_no_offset(run):
    seeds, items = floats(4, 3), I32([[1, 2], [30, 40], [500, 600]])
    bits = projected_bits(seeds, items, None).astype(I32)
    assert_same(run("LSH_PROJECTION", [seeds, items], [I32], type="VSI_NN_LSH_PROJECTION_DENSE"), bits.ravel())
    weights = const(np.uint8([0, 9, 14]), scale=0.5, zero_point=10)
    weighted = projected_bits(seeds, items, F32([-5, -0.5, 2])).astype(I32).ravel()
    assert_same(run("LSH_PROJECTION", [seeds, items, weights], [I32], type="VSI_NN_LSH_PROJECTION_DENSE"), weighted)
    assert_same(
        run("LSH_PROJECTION", [seeds, items], [I32], type="VSI_NN_LSH_PROJECTION_SPARSE"), bits @ I32([4, 2, 1])
    )


# The first two overlap by 0.6, and the third is apart.
BOXES = F32([[0, 0, 4, 4], [1, 0, 5, 4], [10, 10, 12, 12]])


@pytest.mark.parametrize(("method", "decayed"), [(0, []), (1, [0.8 * 0.4]), (2, [0.8 * np.exp(-0.36 / 0.5)])])
def test_box_with_nms_limit(run, method, decayed):
    scores = F32([[1, 0.9, 0], [1, 0.8, 0], [1, 0.5, 0.95], [1, 0, 0.7]])
    rois = np.tile(BOXES[[0, 1, 2, 0]], 3)
    options = {"score_threshold": 0.1, "nms_score_threshold": 0.1, "iou_threshold": 0.5, "sigma": 0.5}
    options |= {"max_num_bbox": -1, "nms_kernel_method": method}
    kept, boxes, classes, images = run(
        "BOX_WITH_NMS_LIMIT", [scores, rois, I32([0, 0, 0, 2])], [F32, F32, I32, I32], **options
    )
    assert_same(kept, F32([0.9, 0.5, *decayed, 0.95, 0.7]))
    assert_same(boxes, BOXES[[0, 2, *[1] * len(decayed), 2, 0]])
    assert (classes.tolist(), images.tolist()) == ([1] * (len(kept) - 2) + [2, 2], [0] * (len(kept) - 1) + [2])


def test_generate_proposals(run):
    scores, deltas = F32([0.9, 0.8, 0.1, 0.2, 0.1, 0.7]).reshape(1, 1, 2, 3), np.zeros((1, 1, 2, 12), F32)
    deltas[0, 0, 1, 8:] = 0.5, 0, np.log(2), 0
    options = {"height_stride": 20, "width_stride": 20, "pre_nms_top_n": 4, "post_nms_top_n": 3, "iou_threshold": 0.5}
    kept, boxes, images = run(
        "GENERATE_PROPOSALS", [scores, deltas, BOXES, F32([[40, 33]])], [F32, F32, I32], **options
    )
    assert_same(kept, F32([0.9, 0.7, 0.2]))
    assert_same(boxes, F32([[0, 0, 4, 4], [30, 10, 33, 12], [20, 0, 24, 4]]))
    assert images.tolist() == [0, 0, 0]


@pytest.mark.parametrize(("regular", "rows", "classes"), [(0, [0, 2], [1, 1, 0]), (1, [0, 1, 2], [1, 2, 1])])
def test_detection_postprocess(run, regular, rows, classes):
    scores = F32([[[1, 0.9, 0], [1, 0, 0.8], [1, 0.5, 0]]] * 2)
    anchors = np.hstack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2]])
    options = dict.fromkeys(("dy", "dx", "dh", "dw", "is_bg_in_label", "maximum_class_per_detection"), 1)
    options |= {"max_num_detections": 3, "maximum_detection_per_class": 2, "iou_threshold": 0.5, "nms_type": regular}
    got = run("DETECTION_POSTPROCESS", [scores, np.zeros((2, 3, 4), F32), anchors], [F32, F32, I32, I32], **options)
    assert_same(got[0][1, : len(rows)], F32([0.9, 0.8, 0.5])[rows])
    assert_same(got[1][1, : len(rows)], BOXES[rows])
    assert (got[2].tolist(), got[3].tolist()) == ([classes] * 2, [len(rows)] * 2)


def test_proposal_makes_faster_rcnns_anchors(run):
    logits, deltas = floats(1, 6, 3, 4), floats(1, 12, 3, 4, seed=1) / 5
    options = {"feat_stride": 16, "pre_nms_topn": 20, "post_nms_topn": 5, "nms_thresh": 0.7}
    anchors = F32([[-15, -4, 30, 19], [-8, -8, 23, 23], [-3, -14, 18, 29]])
    want = run("PROPOSAL", [logits, deltas, F32([64, 48, 1, 1]), anchors], **options)
    options |= {"anchor.ratio": [0.5, 1, 2], "anchor.scale": [2.0], "anchor.base_size": 16}
    assert_same(
        run("PROPOSAL", [logits, deltas], **options, **{"im_info.size": [64, 48], "im_info.scale": [1, 1]}), want
    )
