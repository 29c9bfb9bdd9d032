"""Sound files that opweave does not serve, each with the way to one that it does.

A message follows the file's name. Its indented lines are a command, which tests/engine/formats/test_refusals.py runs.
"""

import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opweave.errors import COMPILED_FOR_AN_NPU

UNFROZEN = """Freeze it with its checkpoint, and serve model.graphdef:
    import tensorflow.compat.v1 as tf
    with tf.Session(graph=tf.Graph()) as session:
        tf.train.import_meta_graph("CHECKPOINT.meta").restore(session, "CHECKPOINT")
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["OUTPUT"])
    tf.io.write_graph(frozen, ".", "model.graphdef", as_text=False)"""
_KERAS = """is a Keras model. Export it as a SavedModel, and serve that folder:
    import keras
    keras.saving.load_model({file}, compile=False).export({folder})"""
_KERAS_WEIGHTS = """holds only the weights of a Keras model. Export the model as a SavedModel, and serve that folder:
    model = build_model()  # your own code
    model.load_weights({file})
    model.export({folder})"""
_EXPORTED_PROGRAM = """is a PyTorch exported program. With onnxscript installed, export it as ONNX:
    import torch
    torch.onnx.export(torch.export.load({file}), f={onnx})"""
# torch's newer exporter, which is its default, does not take TorchScript.
_TORCHSCRIPT = """is a PyTorch model in TorchScript. With onnx installed, export it as ONNX:
    import torch
    example = torch.zeros(1, 3, 224, 224)  # an input of the model's own shape
    torch.onnx.export(torch.jit.load({file}, map_location="cpu"), (example,), {onnx}, dynamo=False,
                      input_names=["input"], dynamic_axes={{"input": {{0: "batch"}}}})"""
_CHECKPOINT = """is a PyTorch checkpoint, which needs the model's code. With onnxscript installed, export it as ONNX:
    import torch
    model = build_model()  # your own code
    model.load_state_dict(torch.load({file}, map_location="cpu"))
    example = torch.zeros(2, 3, 224, 224)  # two inputs of the model's own shape
    torch.onnx.export(model.eval(), (example,), {onnx}, dynamic_shapes=[{{0: "batch"}}])"""
_TO_ONNX = """
    import numpy, onnx, skl2onnx, sklearn.base
    example = numpy.zeros((1, model.n_features_in_), "float32")
    options = {{"zipmap": False}} if sklearn.base.is_classifier(model) else None
    onnx.save(skl2onnx.to_onnx(model, example, options=options), {onnx})"""
_PICKLE = """is a pickle or joblib file, and loading one runs its code. If you trust it and it holds a scikit-learn \
model, export it as ONNX with skl2onnx:
    import joblib
    model = joblib.load({file})"""
_SKOPS = """is a scikit-learn model in the skops format. If you trust it, export it as ONNX with skl2onnx:
    import skops.io
    model = skops.io.load({file}, trusted=skops.io.get_untrusted_types(file={file}))"""
_PICKLED_XGBOOST = """is a pickled XGBoost model, and loading one runs its code. If you trust it, save it again:
    import joblib
    joblib.load({file}).save_model({folder} + ".ubj")"""
_PICKLED_LIGHTGBM = """is a pickled LightGBM model, and loading one runs its code. If you trust it, save it again:
    import joblib
    model = joblib.load({file})
    getattr(model, "booster_", model).save_model({folder} + ".txt")"""
_SAMEDIFF_ARCHIVE = (
    "is a SameDiff .sdz or .sdnb archive. Load it in Java, save it with"
    ' `sameDiff.asFlatFile(new File("model.fb"))`, and serve that file'
)
_CONVERTED = "Serve the ONNX, TFLite or TensorFlow model that it was converted from"
_ZIP, _PICKLE_START = rb"PK\x03\x04", rb"(?s)\x80[\x02-\x05]"


class _Kind(NamedTuple):
    message: str
    start: bytes = b""
    """A regular expression for how such a file begins."""
    member: str = ""
    """A regular expression for the name of a member, where the file is a zip."""
    names: str = ""
    """A regular expression for how its name ends. It counts only if no kind fits the content."""


_KINDS = (
    _Kind("is empty", rb"\Z"),
    _Kind("is a Git LFS pointer; fetch the model itself with `git lfs pull`", rb"version https://git-lfs"),
    _Kind("is a web page, not a model; download the raw file", rb"(?i)\s*<(!doctype|html)"),
    _Kind(_SAMEDIFF_ARCHIVE, rb"(?s)SDNB|PK\x03\x04.{26}model\.(sdnb|shard\d)", r"model\.(sdnb|shard\d.*)", r"\.sdz"),
    _Kind(_KERAS_WEIGHTS, names=r"\.weights\.h5"),
    _Kind(_KERAS, member=r"model\.weights\.(h5|npz)", names=r"\.(keras|h5|hdf5)"),
    _Kind(_EXPORTED_PROGRAM, member=r".*/archive_format|(.*/)?serialized_exported_program\.json", names=r"\.pt2"),
    _Kind(_TORCHSCRIPT, member=r".*/constants\.pkl", names=r"\.(pt|ptl|torchscript)"),
    # Before its zips, torch wrote a pickle that starts with this number.
    _Kind(_CHECKPOINT, rb"\x80\x02\x8a\x0al\xfc\x9cF", r".*/data\.pkl", r"\.pth|pytorch_model\.bin"),
    _Kind(_SKOPS + _TO_ONNX, member=r"schema\.json", names=r"\.skops"),
    _Kind(_PICKLED_XGBOOST, _PICKLE_START + rb".{1,12}xgboost\."),
    _Kind(_PICKLED_LIGHTGBM, _PICKLE_START + rb".{1,12}lightgbm\."),
    _Kind(_PICKLE + _TO_ONNX, _PICKLE_START, names=r"\.(joblib|pkl|pickle|sav)(\.(z|gz|bz2|xz))?"),
    _Kind(
        "is a dump of boosted trees, which lacks what predicting needs. Save the model with `save_model`",
        rb'\[\s*\{\s*"nodeid"|booster\[0\]:|\{\s*"name":\s*"tree",\s*"version"',
    ),
    _Kind(
        "is in XGBoost's old binary format. Load it in an XGBoost before 3.1, and `save_model` it as model.ubj",
        rb"(?s)binf|.{136}.\x00{7}(reg|binary|multi|count|rank|survival):",
    ),
    _Kind(
        "is part of a Caffe model. Convert its .prototxt and .caffemodel to ONNX, and serve that",
        names=r"\.(caffemodel|prototxt)",
    ),
    _Kind(f"is part of an ncnn model. {_CONVERTED}", rb"7767517\s|\xdd\x85\x76\x00", names=r"\.param(\.bin)?"),
    _Kind(f"is an MNN model. {_CONVERTED}", names=r"\.mnn"),
    _Kind(f"is part of a model in OpenVINO IR. {_CONVERTED}", rb"(\xef\xbb\xbf)?(<\?xml[^>]*>)?\s*<net\s"),
    _Kind(
        "is a TensorRT engine, which only runs on the GPU that it was built for. Serve the ONNX file that it was built"
        " from",
        names=r"\.(plan|engine|trt)",
    ),
    _Kind(COMPILED_FOR_AN_NPU, rb"VPMN"),
    _Kind(
        "is a network as TIM-VX C++. Export it from Acuity as an ovxlib application, and load its vnn_NAME.c",
        rb"(?s).{0,3000}tim(::vx::|/vx/)",
        names=r"(^|/)vx_[^/]+\.cc",
    ),
)
# ncnn and OpenVINO keep their weights in NAME.bin, which has no mark, beside a file that has.
_BESIDE_WEIGHTS = ".param", ".xml"
HEAD_BYTES = 4096


def head_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(HEAD_BYTES)


def explanation(file: Path) -> str:
    """What a file is and what to do about it, or "" if it is of no known kind. Ask only if no format takes it."""
    described = [path for suffix in _BESIDE_WEIGHTS if (path := file.with_suffix(suffix)).is_file()]
    kind = _kind(file) or (_kind(described[0]) if described and file.suffix == ".bin" else None)
    if kind is None:
        return ""
    stem = str(file.with_name(file.name.partition(".")[0] or "model"))
    return f"{file} " + kind.message.format(file=repr(str(file)), folder=repr(stem), onnx=repr(f"{stem}.onnx"))


def explanation_in(folder: Path, pattern: str = "*") -> str:
    """For a folder that holds no model: the `explanation` of the first file that is one of another kind."""
    for path in sorted(folder.glob(pattern)):
        with suppress(OSError):
            may_be_a_model = path.is_file() and path.stat().st_size and path.suffix not in (".html", ".htm")
            if may_be_a_model and (found := explanation(path)):
                return found
    return ""


def _kind(file: Path) -> _Kind | None:
    head, name = head_of(file), file.name.lower()
    members = _members(file) if re.match(_ZIP, head) else []
    for kind in _KINDS:
        if (kind.start and re.match(kind.start, head)) or any(re.fullmatch(kind.member, each) for each in members):
            return kind
    return next((kind for kind in _KINDS if kind.names and re.search(f"({kind.names})$", name)), None)


def _members(file: Path) -> list[str]:
    try:
        with zipfile.ZipFile(file) as archive:
            return [name for name in archive.namelist() if name]
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return []
