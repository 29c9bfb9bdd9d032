import itertools
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

import pytest

import opweave
from tests.support.models import save_text


@pytest.fixture
def load_text(tmp_path):
    """Loads a graph written in ONNX's text syntax."""
    numbers = itertools.count()

    def load(text, opset=21, binary=False, **options):
        file = tmp_path / f"model{next(numbers)}.{'onnx' if binary else 'onnxtxt'}"
        return opweave.load(save_text(file, text, opset), **options)

    return load
