"""The SavedModels of tests/cases, and TensorFlow's answers to their signatures."""

import io
import tarfile
from pathlib import Path

import numpy as np

from tests.support.archives import extract

ARCHIVES = sorted((Path(__file__).parents[1] / "cases/savedmodel").glob("*.tar.xz"))


def unpack(folder, *names):
    """Each model, or each of those named, becomes `folder/NAME/1/saved_model.pb`."""
    for archive in ARCHIVES:
        extract(archive, folder, names or None)
    return folder


def _strings_as_objects(array):
    if array.dtype.kind == "S":
        return np.array([bytes.fromhex(digits.decode()) for digits in array.flat], object).reshape(array.shape)
    return array.astype(object) if array.dtype.kind == "U" else array


def _recorded_calls():
    calls = {}
    for archive in ARCHIVES:
        with tarfile.open(archive) as opened:
            for member in (member for member in opened if member.name.endswith("/io.npz")):
                for key, array in np.load(io.BytesIO(opened.extractfile(member).read())).items():
                    signature, side, name = key.split(":")
                    feeds_and_answers = calls.setdefault((member.name.split("/")[0], signature), ({}, {}))
                    feeds_and_answers[side == "out"][name] = _strings_as_objects(array)
    return calls


CALLS = _recorded_calls()
"""The inputs and TensorFlow's outputs, by model and signature."""
