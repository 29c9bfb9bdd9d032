from collections import Counter

import onnx
import onnxruntime as ort
import pytest

import opweave


@pytest.fixture
def session_ops(tmp_path, monkeypatch):
    """The op types that onnxruntime runs for a model of one session, after all of its own rewrites."""

    def count(path):
        real, saved = ort.InferenceSession, tmp_path / "session.onnx"

        def saving(model, options, *arguments, **keywords):
            options.optimized_model_filepath = str(saved)
            return real(model, options, *arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(ort, "InferenceSession", saving)
            assert opweave.load(path).report.sessions == 1
        return Counter(node.op_type for node in onnx.load(saved, load_external_data=False).graph.node)

    return count
