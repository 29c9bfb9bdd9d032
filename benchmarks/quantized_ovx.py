"""A quantised conv net as an Acuity export, against the same net as ONNX QLinearConv. From the repository's root:

    python -m benchmarks.quantized_ovx

The net is MobileNet-like, on one 224x224 image and one thread. The other side is onnxruntime alone, always with
uint8 activations: on x86 its int8 ones are many times slower. Times are the median CPU time of alternating rounds,
and `steps` is the largest difference between the two answers.
"""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import opweave
from benchmarks.frames import median_seconds
from tests.support.ovx import Op, Tensor, const, save_export

# Output channels, kernel size, stride, and whether it is depthwise.
LAYERS = [(32, 3, 2, False)]
for width, step in (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1):
    LAYERS += [(LAYERS[-1][0], 3, step, True), (width, 1, 1, False)]
SHAPE, STEP = (1, 3, 224, 224), 2.0**-5


def write_both(folder: Path, dtype: type, per_channel: bool, fixed_point: bool) -> tuple[Path, bytes]:
    """Activations have their zero at the bottom of the range, unless they are dynamic fixed point."""
    rng, ops, nodes, arrays = np.random.default_rng(0), [], [], {}
    zero, unsigned = 0 if fixed_point else int(np.iinfo(dtype).min), dtype is np.uint8
    first = x = Tensor(dtype, SHAPE, scale=STEP, zero_point=zero)
    channels, side = SHAPE[1:3]
    arrays |= {
        "step": np.float32(STEP),
        "zero": np.uint8(zero + 128 * (not unsigned)),
        "weight_zero": dtype(128 * unsigned),
    }
    for index, (made, size, stride, depthwise) in enumerate(LAYERS):
        shape = (made, 1 if depthwise else channels, size, size)
        weights = (rng.integers(-60, 61, shape) + 128 * unsigned).astype(dtype)
        scale = 2.0 ** np.round(np.log2(0.04 / np.sqrt(weights[0].size)))
        scale = np.float32(scale * rng.uniform(0.8, 1.2, made)) if per_channel else scale
        bias, axis = rng.integers(-500, 500, made, np.int32), 0 if per_channel else None
        stored, stored_axis = (
            (weights.swapaxes(0, 1).copy(), axis if axis is None else 1) if depthwise else (weights, axis)
        )
        kernel = const(stored, scale=scale, zero_point=128 * unsigned, axis=stored_axis)
        side //= stride
        summed, y = (Tensor(dtype, (1, made, side, side), scale=STEP, zero_point=zero) for _ in range(2))
        attributes = {"stride": [stride] * 2, "pad": [size // 2] * 4, "multiplier": int(depthwise)}
        ops.append(Op("CONV2D", [x, kernel, const(bias, scale=scale * STEP, axis=axis)], [summed], attributes))
        ops.append(Op("RELU", [summed], [y]))
        arrays |= {f"w{index}": weights, f"s{index}": np.float32(scale), f"b{index}": bias}
        names = [f"x{index}", "step", "zero", f"w{index}", f"s{index}", "weight_zero", "step", "zero", f"b{index}"]
        options = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": made if depthwise else 1}
        nodes.append(
            helper.make_node("QLinearConv", names, [f"c{index}" if fixed_point else f"x{index + 1}"], **options)
        )
        if fixed_point:
            nodes.append(helper.make_node("Clip", [f"c{index}", "zero"], [f"x{index + 1}"]))
        x, channels = y, made
    code = helper.np_dtype_to_tensor_dtype(np.dtype(np.uint8))
    edges = [[helper.make_tensor_value_info(f"x{at}", code, t.shape)] for at, t in ((0, first), (len(LAYERS), x))]
    graph = helper.make_graph(
        nodes, "net", *edges, [numpy_helper.from_array(np.asarray(a), n) for n, a in arrays.items()]
    )
    model: onnx.ModelProto = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return save_export(folder, [first], [x], ops), model.SerializeToString()


def compare(name: str, dtype: type, per_channel: bool = False, fixed_point: bool = False) -> None:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        export, plain = write_both(Path(folder), dtype, per_channel, fixed_point)
        model, session = opweave.load(export, threads=1), ort.InferenceSession(plain, options)
    x = np.random.default_rng(1).integers(0, 256, SHAPE).astype(dtype)
    unsigned = (x.astype(int) - (lowest := np.iinfo(dtype).min)).astype(np.uint8)
    runs = [lambda: model.run({"input0": x})["output0"], lambda: session.run(None, {"x0": unsigned})[0]]
    steps = np.abs(runs[0]().astype(int) - lowest - runs[1]()).max()
    own, other = median_seconds(runs, rounds=15, calls=5)
    print(f"{name:18}{own * 1e3:9.2f}{other * 1e3:16.2f}{own / other:7.2f}{1.2:9.1f}{steps:7}")


if __name__ == "__main__":
    print(f"{'net':18}{'ours_ms':>9}{'qlinearconv_ms':>16}{'ratio':>7}{'at_most':>9}{'steps':>7}")
    compare("uint8 affine", np.uint8)
    compare("int8 per channel", np.int8, per_channel=True)
    compare("int8 fixed point", np.int8, fixed_point=True)
