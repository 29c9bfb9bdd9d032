"""Model files of every format, made from the tests' own cases. Each is loaded and then run."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import opweave
from fuzz.samples import Sample, clean_refusals
from opweave.formats import identify, model_files
from tests.support import graphdef, nd4j, ovx, saved_models
from tests.support.archives import extract
from tests.support.models import floats, parse, save_one_op, save_ort, save_text

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"
_LARGEST_SAMPLE = 16_000
_MIXED = """g (float[n, 2] x) => (y) <int64 turns = {2}, float[2] k = {1, 2}> {
    going = Constant <value = bool {1}> ()
    a = mir.add(x, k)
    y = Loop (turns, going, a) <body = b (int64 i, bool c, float[n, 2] v) => (bool d, float[n, 2] w) {
        d = Identity(c)  w = nd4j.cumsum <iargs = [0, 0, 1]> (v)
    }>
}"""


def _load_and_run(model: Path, file: Path, feeds: dict, content: bytes, signature: str | None = None) -> None:
    whole = file.read_bytes()
    file.write_bytes(content)
    try:
        with clean_refusals():
            if signature:
                identify(model).signature_groups(model)
            opweave.load(model, signature=signature, threads=1).run(feeds)
    finally:
        file.write_bytes(whole)


def _samples(model: Path, feeds: dict, *beside: Path) -> Iterator[Sample]:
    for file in model, *beside:
        if file.stat().st_size <= _LARGEST_SAMPLE:
            yield Sample(
                f"{file.parent.name}/{file.name}", file.read_bytes(), partial(_load_and_run, model, file, feeds)
            )


def recorded_models(archives: str, folder: Path) -> Iterator[tuple[Path, dict]]:
    for archive in sorted(CASES.glob(f"{archives}/*.tar.gz")):
        extract(archive, folder)
    for case in sorted(path for path in folder.iterdir() if path.is_dir()):
        for model in model_files(case):
            with np.load(case / "io.npz") as stored:
                yield model, {name[3:]: stored[name] for name in stored if name.startswith("in:")}


def _recorded(archives: str, suffixes: str, folder: Path) -> Iterator[Sample]:
    for model, feeds in recorded_models(archives, folder):
        if model.suffix in suffixes.split(","):
            yield from _samples(model, feeds, *model.parent.glob("*params"))


def _array(given: dict) -> np.ndarray:
    return np.array(given["data"], given["dtype"].replace("str", "O")).reshape(given["shape"])


def _ovx_tensor(given: dict, with_data: bool) -> ovx.Tensor:
    data, quantization = _array(given), (given.get("scale"), given.get("zero_point", 0), given.get("quant_axis"))
    return ovx.Tensor(data.dtype, data.shape, data if with_data else None, *quantization)


def one_op_models(folder: Path) -> Iterator[tuple[Path, dict]]:
    """An op of the domains that users write by hand, with all of its inputs fed."""
    for file in sorted([*CASES.glob("*.jsonl"), *CASES.glob("*/*.jsonl")]):
        domain = file.relative_to(CASES).parts[0].removesuffix(".jsonl")
        for index, case in enumerate(map(json.loads, file.read_text().splitlines())):
            model = folder / f"{domain}.{case['op']}.{index}.onnx"
            if domain == "ovx":
                ins, outs = (
                    [t and _ovx_tensor(t, side == "inputs") for t in case[side]] for side in ("inputs", "outputs")
                )
                fed = list(filter(None, ins))
                ovx.save_onnx(model, fed, list(filter(None, outs)), [ovx.Op(case["op"], ins, outs, case["attrs"])])
                yield model, {f"input{at}": each.data for at, each in enumerate(fed)}
            else:
                inputs, dtypes = list(map(_array, case["inputs"])), [t["dtype"] if t else "i4" for t in case["outputs"]]
                yield model, save_one_op(model, domain, case["op"], case["attrs"], inputs, dtypes, fed=len(inputs))


def onnx_files(folder: Path) -> Iterator[Sample]:
    x = {"x": floats(3, 2)}
    yield from _samples(save_text(folder / "mixed.onnx", _MIXED), x)
    plain = parse(
        "g (float[n, 2] x) => (y) { a = MatMul(x, w)  y = ReduceSum(a, k) }", w=floats(2, 300), k=np.int64([1])
    )
    onnx.save(plain, folder / "plain.onnx", save_as_external_data=True, location="weights")
    yield from _samples(folder / "plain.onnx", x)
    yield from _samples(save_text(folder / "small.onnx", "g (float[n, 2] x) => (y) { y = Mul(x, w) }", w=floats(2)), x)


def ort_files(folder: Path) -> Iterator[Sample]:
    text = "g (float[n, 2] x) => (y) { a = MatMul(x, w)  b = Add(a, k)  y = LeakyRelu <alpha = 0.5> (b) }"
    yield from _samples(save_ort(folder / "model.ort", parse(text, w=floats(2, 3), k=floats(3))), {"x": floats(3, 2)})


def onnx_texts(folder: Path) -> Iterator[Sample]:
    yield from _samples(save_text(folder / "mixed.onnxtxt", _MIXED), {"x": floats(3, 2)})
    (folder / "spots.onnxtxt").write_bytes((ROOT / "models/spots/1/model.onnxtxt").read_bytes())
    yield from _samples(folder / "spots.onnxtxt", {})


def source_ops(folder: Path) -> Iterator[Sample]:
    """As text, so that the damage falls on attributes, types and sizes."""
    for file, feeds in one_op_models(folder):
        text = file.with_suffix(".onnxtxt")
        text.write_text(onnx.printer.to_text(onnx.load(file)))
        yield from _samples(text, feeds)


def graph_texts(folder: Path) -> Iterator[Sample]:
    (folder / "model.pbtxt").write_text(graphdef.GUARDED)
    yield from _samples(folder / "model.pbtxt", {"x": np.float32([1, 4])})


def saved_model_folders(folder: Path) -> Iterator[Sample]:
    """Each file of the folder in turn: the graph, the checkpoint's index and data, and the assets."""
    calls = {"half_plus_two": "classify", "columns": "serving_default", "tables": "file", "module": "serving_default"}
    saved_models.unpack(folder, *calls)
    for name, signature in calls.items():
        model, (feeds, _) = folder / name / "1/saved_model.pb", saved_models.CALLS[name, signature]
        for file in sorted(filter(Path.is_file, model.parent.rglob("*"))):
            consume = partial(_load_and_run, model, file, feeds, signature=signature)
            yield Sample(f"{name}/{file.name}", file.read_bytes(), consume)


def samediff_files(folder: Path) -> Iterator[Sample]:
    x, node = floats(2, 3), nd4j.node
    dense = node("p", "mmul", "x", "w", iargs=[0, 1]), node("s", (10, 2), "p", scalar=np.float32(2))
    branch = node("if", (119, 30), "x", "c", outputs=2), node("n", (1, 3), "if"), node("y", (119, 60), "n", "if:1")
    for name, nodes in {"dense": (*dense, node("y", (6, 0), "s", axes=[1])), "branch": branch}.items():
        constants = {"w": floats(4, 3), "c": np.array(True)}
        yield from _samples(nd4j.save_samediff(folder / f"{name}.fb", {"x": x}, constants, *nodes), {"x": x})


def acuity_exports(folder: Path) -> Iterator[Sample]:
    x, summed = ovx.Tensor(np.uint8, (1, 2, 5, 5), scale=0.125, zero_point=120), ovx.Tensor(np.int16, scale=1 / 16)
    y, scales = ovx.Tensor(np.float16, (1, 27)), np.float32([0.5, 0.25, 0.125])
    weights = ovx.const(np.ones((3, 2, 3, 3), np.int8), scale=scales, axis=0)
    ops = [ovx.Op("CONV2D", [x, weights], [summed], {"stride": [1, 1]})]
    ops.append(ovx.Op("RESHAPE2", [summed], [y], {"size": [-1, 1]}))
    file = ovx.save_export(folder, [x], [y], ops)
    yield from _samples(file, {"input0": np.ones((1, 2, 5, 5), np.uint8)}, file.with_suffix(".h"))


def checkpoints(folder: Path) -> Iterator[Sample]:
    shutil.unpack_archive(ROOT / "tests/engine/formats/transformers.zip", folder)
    for case in sorted(folder.iterdir()):
        with np.load(case / "io.npz") as stored:
            feeds = {name[3:]: stored[name] for name in stored if name.startswith("in:")}
        yield from _samples(model_files(case)[0], feeds, case / "config.json")


TARGETS = {
    "onnx": onnx_files,
    "onnxtxt": onnx_texts,
    "ort": ort_files,
    "ops": source_ops,
    "tflite": partial(_recorded, "tflite", ".tflite,.task"),
    "paddle": partial(_recorded, "paddle", ".pdmodel,"),
    "paddle-lite": partial(_recorded, "paddle", ".nb"),
    "pir": partial(_recorded, "paddle", ".json"),
    "graphdef": partial(_recorded, "graphdef", ".pb"),
    "pbtxt": graph_texts,
    "trees": partial(_recorded, "trees", ".json,.ubj,.txt"),
    "safetensors": checkpoints,
    "savedmodel": saved_model_folders,
    "samediff": samediff_files,
    "acuity": acuity_exports,
}
