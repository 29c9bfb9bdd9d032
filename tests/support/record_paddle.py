"""Saves small models with the Paddle that is installed, and records what Paddle Inference answers.

    python tests/support/record_paddle.py tests/cases/paddle

Run it once with paddlepaddle 2.6.2, which writes `.pdmodel`, and once with 3.3.1, which writes PIR.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.vision import ops

RNG = np.random.default_rng(0)
PIR = paddle.__version__.startswith("3")


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def chances(*shape):
    return RNG.random(shape, np.float32)


def corners(*shape, scale=1):
    low = chances(*shape, 2) * 0.5
    return np.concatenate([low, low + 0.2 + chances(*shape, 2) * 0.3], axis=-1) * np.float32(scale)


def nms(version, boxes, scores, counts=None, **attributes):
    """Paddle has no public function for these."""
    settings = {"score_threshold": 0.3, "nms_top_k": 12, "keep_top_k": 9, "nms_threshold": 0.4, "normalized": True}
    settings |= {"nms_eta": 1.0, "background_label": -1} | attributes
    if PIR:
        return list(paddle._C_ops.multiclass_nms3(boxes, scores, counts, *settings.values()))
    helper = paddle.base.layer_helper.LayerHelper("nms")
    slots = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    made = {slot: helper.create_variable_for_type_inference(dtype) for slot, dtype in list(slots.items())[:version]}
    inputs = {"BBoxes": boxes, "Scores": scores} | ({} if counts is None else {"RoisNum": counts})
    helper.append_op(type=f"multiclass_nms{version}", inputs=inputs, outputs=made, attrs=settings)
    return list(made.values())


def resized(x):
    forms = [{"size": [5, 13]}, {"scale_factor": 1.7}, {"scale_factor": [2, 3]}, {"size": [1, 4]}]
    forms.append({"size": paddle.shape(x)[2:] + 3})
    ways = [{"mode": "nearest"}, {"mode": "bicubic"}, {"mode": "bicubic", "align_corners": True}]
    ways += [{"mode": "bilinear", **more} for more in ({}, {"align_mode": 1}, {"align_corners": True})]
    return [F.interpolate(x, **form, **way) for form in forms for way in ways]


def pooled(x):
    forms = [(3, 2, 1), (2, 2, 0), ([3, 2], [2, 3], [1, 0]), (3, 2, "SAME")]
    results = [F.adaptive_avg_pool2d(x, [3, 5]), F.adaptive_max_pool2d(x, [3, 5]), F.adaptive_avg_pool2d(x, 1)]
    for form in forms:
        for ceil in (False, True):
            results.append(F.max_pool2d(x, *form, ceil_mode=ceil))
            results += [F.avg_pool2d(x, *form, ceil_mode=ceil, exclusive=flag) for flag in (False, True)]
    return results


def assigned(x):
    return [paddle.static.setitem(x * 1, np.s_[:, 1:3], 7.0), paddle.static.setitem(x * 2, np.s_[:, 0], x[:, 2])]


def pooled_volumes(x):
    last = x.transpose([0, 2, 3, 4, 1])
    results = [F.adaptive_avg_pool3d(x, [2, 3, 2]), F.adaptive_avg_pool3d(last, 1, "NDHWC")]
    results.append(F.max_pool3d(last, 3, 2, 1, data_format="NDHWC"))
    for form in (3, 2, 1), ([2, 3, 2], [1, 2, 3], [0, 1, 1]), (2, 2, "SAME"):
        for ceil in (False, True):
            results += [F.max_pool3d(x, *form, ceil_mode=ceil)]
            results += [F.avg_pool3d(x, *form, ceil_mode=ceil, exclusive=flag) for flag in (False, True)]
    return results


def put(x, i):
    x, i = x.reshape([3, 5]), i.reshape([4])
    rows, ways = i.tile([3, 1]), ("add", "mul", "mean", "amax", "amin")
    results = [x.put_along_axis(rows, x * 3, 1, way, own, broadcast=False) for way in ways for own in (True, False)]
    results += [x.put_along_axis(rows[:, :2], x[:, 3:], -1, broadcast=False), x.index_put([x > 0], x[0, :1])]
    results += [x.index_put([i, i - 1], x[0, :4], True), x.index_put([i[:2].unsqueeze(1), i[:3]], x[0, :3])]
    return [*results, x.index_put([i], x[1], True), x.index_put([x[:, 0] > -9, i[:1]], x[:, 1])]


def shuffled(x):
    last = x.transpose([0, 2, 3, 1])
    return [f(y, 2, form) for f in (F.channel_shuffle, F.pixel_unshuffle) for y, form in ((x, "NCHW"), (last, "NHWC"))]


def branched(x):
    return [paddle.static.nn.cond(flag, lambda: x * 2, lambda: x.tanh()) for flag in (x.sum() > 0, x.sum() <= 0)]


def looped(x):
    start = paddle.zeros([1], "int64")
    return paddle.static.nn.while_loop(lambda i, y: i < 4, lambda i, y: [i + 1, (y * x).tanh()], [start, x + 1])


def layer(make, call=lambda made, *inputs: made(*inputs)):
    return lambda *inputs: call(make(), *inputs)


def flat(results):
    return [x for part in results for x in flat(part)] if isinstance(results, list | tuple) else [results]


IMAGE, MATRIX, CUBE = floats(2, 4, 7, 10), floats(3, 5), floats(2, 3, 4)
ROIS, COUNTS = corners(5, scale=18), np.int32([2, 3])
UNARY = [F.gelu, F.silu, F.mish, F.softplus, F.elu, F.hardswish, F.hardsigmoid, F.hardtanh, F.log_softmax, F.swish]
UNARY += [F.leaky_relu, F.relu6, paddle.abs, paddle.sin, paddle.cos, paddle.tan, paddle.atan, paddle.erf, paddle.sign]
UNARY += [paddle.ceil, paddle.round, paddle.reciprocal, paddle.isnan, paddle.isinf, paddle.tril, paddle.triu]
BINARY = [paddle.minimum, paddle.maximum, paddle.remainder, paddle.not_equal, paddle.greater_equal, paddle.subtract]
REDUCTIONS = [paddle.sum, paddle.mean, paddle.max, paddle.min, paddle.prod, paddle.argmax, paddle.argmin]
MODELS = {
    "unary": (lambda x: [f(x * 3) for f in UNARY] + [F.gelu(x, True), x.abs().log2(), x.abs() ** 1.5], MATRIX),
    "halves": (lambda x: [x.round()], np.float32([0.5, 1.5, 2.5, -0.5, -2.5])),
    "binary": (lambda x, y: [f(x, y) for f in BINARY] + [x.abs() ** y, paddle.add_n([x, x])], MATRIX, floats(5)),
    "integers": (
        lambda x, y: [x // y, x % y, x.clip(-3, 4), x & y, x | y, ~x, x.astype("int32").sum(), x * 2 + 1],
        np.int64([7, -7, 9, -8]),
        np.int64([2, 2, -4, -3]),
    ),
    "choices": (
        lambda x: [x.clip(-0.5, 0.2), x.clip(min=x.mean()), paddle.where(x > 0, x, x * x), paddle.nonzero(x > 0)],
        CUBE,
    ),
    "masks": (lambda x: [x.masked_select(x > 0), (x > 0).any(1), (x > 0).all(), (x > 0).sum(-1)], CUBE),
    "reductions": (lambda x: [y for f in REDUCTIONS for y in (f(x), f(x, 1), f(x, -1, keepdim=True))], CUBE),
    "sorting": (
        lambda x: [x.topk(2, 1), x.topk(3, largest=False), x.argsort(1, True), x.sort(), x.cumsum(1), x.cumsum()],
        CUBE,
    ),
    "norms": (lambda x: [F.normalize(x), F.normalize(x, 1, -1), paddle.norm(x, np.inf, 1)], CUBE),
    "shapes": (
        lambda x: [
            [x.flatten(1), x.flatten(), x.unsqueeze([0, -1]), x.unsqueeze(1).squeeze([1, 2]), x.tile([2, 1, 1, 2])],
            [x[:, :1].expand([2, -1, 5, -1]), x[:, :1].expand_as(x), x.flip([0, 2]), x.roll(2, 1), x.roll(5)],
            [x.unstack(1), x.unbind(2), x.split([1, -1], 2), x.chunk(2, -1), paddle.stack([x, x], -1), x.numel()],
            [x.reshape([paddle.shape(x)[0], -1, 2]), x.reshape([0, -1]), paddle.concat([x, x * 2], -2)],
        ],
        CUBE,
    ),
    "slices": (lambda x: [x[-1], x[:, ::2], x[..., ::-1], x[:, 1:, -2], x[:, : paddle.shape(x)[0]], x[0, 1, 2]], CUBE),
    "backwards": (lambda x: [x.strided_slice([2], [3], [end], [-1]) for end in (-1, -3, -9, 0)], CUBE),
    "assigned": (assigned, MATRIX),
    "made": (
        lambda x: [
            [paddle.full_like(x, 2), paddle.ones_like(x, "int64"), paddle.arange(paddle.shape(x)[0]), paddle.eye(3, 4)],
            [paddle.linspace(0, 1, 5), paddle.meshgrid(x[0], x[:, 0]), paddle.full([paddle.shape(x)[0], 2], 1.5)],
        ],
        MATRIX,
    ),
    "indexing": (
        lambda x, i: [
            [x.gather(i), x.gather(i, 1), x.index_select(i, 1), x.gather_nd(i.reshape([-1, 2])), F.one_hot(i, 4)],
            [x.index_sample(i.tile([3, 1])), x.take_along_axis(i.tile([3, 1]), 1), x.scatter(i[:2], x[1:])],
            [x.scatter(i[1:], x, overwrite=False), x.scatter_nd_add(i[1:].unsqueeze(1), x), nn.Embedding(3, 2, 2)(i)],
        ],
        MATRIX,
        np.int64([2, 0, 1, 0]),
    ),
    "products": (
        lambda x: [x.matmul(x, transpose_y=True), x.bmm(x.transpose([0, 2, 1])), paddle.einsum("abc,adc->bd", x, x)],
        CUBE,
    ),
    "pads": (
        lambda x: [F.pad(x, [1, 2, 0, 3], m, 0.5) for m in ("constant", "reflect", "replicate", "circular")],
        IMAGE,
    ),
    "resized": (resized, floats(1, 1, 7, 10)),
    "pooled": (pooled, floats(1, 2, 7, 10)),
    "images": (lambda x: [F.pixel_shuffle(x, 2), F.unfold(x, [2, 3], 2, 1, [2, 1])], IMAGE),
    "sampled": (
        lambda x, grid: [
            F.grid_sample(x, grid, mode, padding, aligned)
            for mode, aligned in (("bilinear", True), ("bilinear", False), ("nearest", False))
            for padding in ("zeros", "border", "reflection")
        ],
        IMAGE,
        floats(2, 2, 3, 2),
    ),
    "group_norm": (layer(lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU(4), nn.InstanceNorm2D(4))), IMAGE),
    "transposed": (layer(lambda: nn.Conv2DTranspose(4, 4, 3, 2, 1, output_padding=1, groups=2)), IMAGE),
    "conv3d": (layer(lambda: nn.Conv3D(1, 2, 3, padding=1)), floats(1, 1, 3, 4, 5)),
    "gru": (layer(lambda: nn.GRU(4, 3, 2, "bidirect")), CUBE),
    "lstm": (
        layer(lambda: nn.LSTM(4, 3, 2, "bidirect"), lambda made, x, n: made(x, sequence_length=n)),
        CUBE,
        np.int32([2, 3]),
    ),
    "rnn": (layer(lambda: nn.SimpleRNN(4, 3, activation="relu")), CUBE),
    "branched": (branched, MATRIX),
    "looped": (looped, MATRIX),
    "nms2": (lambda b, s: nms(2, b, s, background_label=0), corners(2, 20), chances(2, 3, 20)),
    "nms3": (
        lambda b, s: [nms(3, b, s), nms(3, b * 30, s, normalized=False, nms_threshold=0.7, nms_eta=0.8, keep_top_k=-1)],
        corners(2, 20),
        chances(2, 3, 20),
    ),
    "nms3_none": (lambda b, s: nms(3, b, s, score_threshold=2.0), corners(2, 4), chances(2, 3, 4)),
    "nms3_by_class": (lambda b, s, n: nms(3, b, s, n, keep_top_k=7), corners(14, 3), chances(14, 3), np.int32([6, 8])),
    "matrix_nms": (
        lambda b, s: [ops.matrix_nms(b, s, 0.2, 0.3, 12, 9, flag, return_index=True) for flag in (False, True)],
        corners(2, 20),
        chances(2, 3, 20),
    ),
    "rois": (
        lambda x, r, n: (
            [ops.roi_align(x, r, n, (2, 3), 0.5, k, k < 2) for k in (-1, 2)] + [ops.roi_pool(x, r, n, 2, 0.5)]
        ),
        *(IMAGE, ROIS, COUNTS),
    ),
    "proposals": (
        lambda *inputs: [
            ops.generate_proposals(*inputs, 30, 8, 0.6, 3, pixel_offset=flag, return_rois_num=True)
            for flag in (False, True)
        ],
        *(chances(2, 3, 4, 4), floats(2, 12, 4, 4), np.float32([[30, 28], [25, 32]])),
        *(corners(4, 4, 3, scale=32), chances(4, 4, 3, 4)),
    ),
    "pyramid": (lambda r, n: ops.distribute_fpn_proposals(r, 2, 4, 3, 6, rois_num=n), ROIS, COUNTS),
    "yolo": (
        lambda x, size: ops.yolo_box(x, size, [10, 13, 16, 30], 2, 0.4, 8, scale_x_y=1.1, iou_aware=True),
        floats(2, 16, 3, 4),
        np.int32([[40, 50], [60, 30]]),
    ),
    "priors": (lambda x, y: ops.prior_box(x, y, [2.0], [4.0], [2.0], flip=True), floats(1, 1, 2, 3), IMAGE),
    "volumes": (pooled_volumes, floats(1, 2, 4, 5, 6)),
    "put": (put, MATRIX, np.int64([2, 0, 1, 0])),
    "shuffled": (shuffled, floats(2, 6, 4, 6)),
    "repeated": (
        lambda x, n: [x.repeat_interleave(2), x.repeat_interleave(3, -2), x.repeat_interleave(n, 2)],
        CUBE,
        np.int32([2, 0, 1, 3]),
    ),
    "logsumexp": (
        lambda x: [(x * 200).logsumexp(), x.logsumexp([0, -1], True), x.logsumexp(1), F.selu(x), F.selu(x, 1.5, 0.5)],
        CUBE,
    ),
    "nms": (lambda b, s: [ops.nms(b, 0.3), ops.nms(b * 50, 0.5, s)], corners(30), chances(30)),
}


def record(folder, function, *arrays):
    program, start = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(program, start):
        inputs = [paddle.static.data(f"x{n}", [-1, *a.shape[1:]], a.dtype.name) for n, a in enumerate(arrays)]
        # Paddle Inference refuses a model with no weights.
        outputs = [*flat(function(*inputs)), paddle.create_parameter([1], "float32") * 2]
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(start)
    paddle.static.save_inference_model(str(folder / "inference"), inputs, outputs, executor, program=program)
    model, weights = folder / f"inference.{'json' if PIR else 'pdmodel'}", folder / "inference.pdiparams"
    config = paddle.inference.Config(str(model), str(weights))
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    config.disable_glog_info()
    predictor, stored = paddle.inference.create_predictor(config), {}
    for name in predictor.get_input_names():
        stored[f"in:{name}"] = arrays[int(name[1:])]
        predictor.get_input_handle(name).copy_from_cpu(stored[f"in:{name}"])
    predictor.run()
    stored |= {f"out:{name}": predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()}
    np.savez(folder / "io.npz", **stored)
    source = f"saved and run by paddlepaddle {paddle.__version__}"
    (folder / "case.json").write_text(json.dumps({"source": source, "model": model.name, "rtol": 1e-4, "atol": 1e-5}))


def main():
    paddle.enable_static()
    paddle.seed(0)
    form = "pir" if PIR else "pdmodel"
    with tempfile.TemporaryDirectory() as work, tarfile.open(Path(sys.argv[1], f"{form}.tar.gz"), "w:gz") as archive:
        for name, (function, *arrays) in MODELS.items():
            try:
                record(Path(work, name), function, *arrays)
            except Exception as error:
                print(f"Paddle cannot save or run {name}: {' '.join(str(error).split())[-200:]}")
            else:
                archive.add(Path(work, name), f"{form}_{name}")


if __name__ == "__main__":
    main()
