"""Pictures, and picture tasks with no model behind them."""

import io
import json

import numpy as np
import yaml
from PIL import Image

from opweave import TensorSpec
from opweave_server.config.pbtxt import read_spec
from opweave_server.config.task import find_task
from tests.support.models import save_text
from tests.support.server import ROOT

CASES = ROOT / "tests/cases/pictures"


def saved(pixels, kind="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **options)
    return file.getvalue()


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def specs(**shapes):
    return [TensorSpec(name, np.dtype(np.float32), shape) for name, shape in shapes.items()]


def task_in(folder, files=(), inputs=None, outputs=None, model=None, **parameters):
    """The task that is found for a model with these tensors, beside files that are given as text or as documents."""
    for name, content in dict(files).items():
        dump = json.dumps if name.endswith(".json") else yaml.safe_dump
        (folder / name).write_bytes((content if isinstance(content, str) else dump(content)).encode())
    model = model or save_text(folder / "model.onnx", "g (float[1] x) => (y) { y = Neg(x) }")
    inputs, outputs = inputs or specs(x=(None, 3, None, None)), outputs or specs(logits=(None, 3))
    return find_task(read_spec(None, parameters), model, inputs, outputs)


def tensors_for(task, picture):
    return task.prepare({task.images[0].spec.name: np.array([saved(picture)], object)})


def answer(task, picture, outputs, **options):
    """The task's result, if the model gave these outputs."""
    return task.call(saved(picture), options).finish([{name: np.asarray(array) for name, array in outputs.items()}])
