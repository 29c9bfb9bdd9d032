"""Tiny text models with random weights, and the answers that record_text.py took from their own libraries."""

import json
import zipfile

import pytest

from tests.support.server import ROOT

FOLDER = ROOT / "tests/server/tasks/text"
RECORDED = json.loads((FOLDER / "answers.json").read_text("utf-8"))
TEXTS, QUERY = RECORDED["texts"], RECORDED["query"]


def unpack(root):
    with zipfile.ZipFile(FOLDER / "models.zip") as models:
        models.extractall(root)
    return root


def near(expected):
    """Equal to JSON whose floats are within rounding of these."""
    if isinstance(expected, dict):
        return {key: near(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return list(map(near, expected))
    return pytest.approx(expected, abs=1e-4) if isinstance(expected, float) else expected
