"""Saves models with the TensorFlow that is installed, and records what it answers once it has loaded them again.

    python -m tests.support.tensorflow_models tests/cases/savedmodel [NAME...]

It needs the packages tensorflow-cpu and tf-keras. Each module here becomes one archive.
"""

import importlib
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf


def storable(value):
    """Text as a unicode array, and other strings as hex digits, since NumPy would drop their trailing NULs."""
    array = np.asarray(value)
    if array.dtype != object and array.dtype.kind != "S":
        return array
    items = np.asarray(value, object).ravel().tolist()
    try:
        if not any(item.endswith(b"\0") for item in items):
            return np.array([item.decode() for item in items], str).reshape(array.shape)
    except UnicodeDecodeError:
        pass
    return np.array([item.hex() for item in items], bytes).reshape(array.shape)


def record(folder, save):
    """`save` writes a SavedModel, and returns the inputs of each signature that is to be recorded."""
    calls, stored = save(str(folder / "1")), {}
    loaded = tf.saved_model.load(str(folder / "1"), tags=["serve"])
    for signature, feeds in calls.items():
        tensors = {name: tf.convert_to_tensor(value) for name, value in feeds.items()}
        for side, values in ("in", tensors), ("out", loaded.signatures[signature](**tensors)):
            stored |= {f"{signature}:{side}:{name}": storable(value.numpy()) for name, value in values.items()}
    np.savez(folder / "io.npz", **stored)
    for unread in "fingerprint.pb", "keras_metadata.pb":
        (folder / "1" / unread).unlink(missing_ok=True)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(target, *modules):
    for module in modules or ("ops", "layers", "state"):
        models = importlib.import_module(f"{__package__}.{module}").MODELS
        with tempfile.TemporaryDirectory() as work, tarfile.open(Path(target, f"{module}.tar.xz"), "w:xz") as archive:
            for name, save in models.items():
                record(Path(work, name), save)
                archive.add(Path(work, name), name, filter=anonymous)


main(*sys.argv[1:])
