import inspect
import itertools
import os
import re

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

import pytest

import opweave
from tests.support.models import save_text


def pytest_addoption(parser):
    parser.addoption(
        "--on-grpcio", action="store_true", help="run only the tests that use gRPC, on the grpcio transport"
    )


def pytest_configure(config):
    os.environ["OPWEAVE_GRPC_TRANSPORT"] = "grpcio" if config.option.on_grpcio else "native"


def pytest_collection_modifyitems(config, items):
    def uses_grpc(item):
        transport = item.callspec.params.get("transport") if hasattr(item, "callspec") else None
        text = transport if isinstance(transport, str) else inspect.getsource(item.function)
        return re.search(r"grpc|streamed\(|kserve", text, re.IGNORECASE) and not item.get_closest_marker(
            "no_grpcio_run"
        )

    if config.option.on_grpcio:
        items[:] = filter(uses_grpc, items)


@pytest.fixture
def load_text(tmp_path):
    """Loads a graph written in ONNX's text syntax."""
    numbers = itertools.count()

    def load(text, opset=21, binary=False, **options):
        file = tmp_path / f"model{next(numbers)}.{'onnx' if binary else 'onnxtxt'}"
        return opweave.load(save_text(file, text, opset), **options)

    return load
