"""Small models for tests."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

DOMAINS = '"mir": 1, "nd4j": 1, "test": 1, "com.microsoft": 1, "ai.onnx.ml": 3'


def with_header(text, opset=21):
    return f'<ir_version: 10, opset_import: ["": {opset}, {DOMAINS}]>\n{text}'


def parse(text, opset=21, **weights):
    model = onnx.parser.parse_model(with_header(text, opset))
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def save_text(file, text, opset=21, **weights):
    """Saves a graph given as text, in the format that the file's name asks for."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".onnxtxt":
        file.write_text(with_header(text, opset))
    else:
        file.write_bytes(parse(text, opset, **weights).SerializeToString())
    return file


def onnxruntime_answers(model, feeds):
    """What onnxruntime alone answers, for a proto or a file."""
    session = ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def save_ort(file, model, level="ENABLE_EXTENDED"):
    """Has onnxruntime save a model in its own format."""
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    options.optimized_model_filepath, options.log_severity_level = str(file), 3
    ort.InferenceSession(model.SerializeToString(), options)
    return file


def optimized_ops(file):
    """The op types that are left once onnxruntime has fused a plain model."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(file.with_suffix(".optimized.onnx"))
    ort.InferenceSession(file, options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


def save_one_op(file, domain, op, attributes, inputs, outputs, quantization=(), fed=1, free_batch=False):
    """A one-node model from x0, x1... to y0, y1..., whose first `fed` inputs arrive at run time.

    `inputs` are arrays or None, `outputs` are dtypes, and `quantization` maps names to (scale, zero point).
    """
    names = [f"x{i}" if array is not None else "" for i, array in enumerate(inputs)]
    node = helper.make_node(op, names, [f"y{i}" for i in range(len(outputs))], domain=domain, **attributes)
    graph = helper.make_graph([node], op, [], [])
    for i, (name, array) in enumerate(zip(names, inputs, strict=True)):
        if name and i < fed:
            shape = ["n", *array.shape[1:]] if free_batch and i == 0 else array.shape
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        elif name:
            graph.initializer.append(numpy_helper.from_array(array, name))
    for name, dtype in zip(node.output, outputs, strict=True):
        graph.output.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None))
    for name, (scale, zero_point) in dict(quantization).items():
        annotate(graph, name, scale, zero_point)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), file)
    return {name: array for name, array in list(zip(names, inputs, strict=True))[:fed] if name}


def annotate(graph, name, scale, zero_point):
    annotation = graph.quantization_annotation.add(tensor_name=name)
    for key, array in ("SCALE_TENSOR", np.asarray(scale, np.float32)), ("ZERO_POINT_TENSOR", np.asarray(zero_point)):
        graph.initializer.append(numpy_helper.from_array(array, f"{name}/{key}"))
        annotation.quant_parameter_tensor_names.add(key=key, value=f"{name}/{key}")


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_same(got, want, rtol=1e-5, atol=1e-6):
    """Equal in dtype and shape, and close in value."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "ObiuS" and atol < 1:
        np.testing.assert_array_equal(got, want)
    else:
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol)
