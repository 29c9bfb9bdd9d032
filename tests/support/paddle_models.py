"""Writes small Paddle programs, and unpacks the recorded ones."""

import struct
import tarfile
from pathlib import Path

import numpy as np
from google.protobuf.message_factory import GetMessageClass

from opweave.descriptors import private_pool
from tests.support.archives import extract

ARCHIVES = sorted(Path(__file__).parents[1].glob("cases/paddle/*.tar.gz"))
POOL = private_pool("opweave.formats.paddle", "paddle_program.desc")
CODES = {"bool": 0, "int32": 2, "int64": 3, "float32": 5, "float64": 6}
FIELDS = {int: (0, "i"), float: (1, "f"), bytes: (2, "s"), list: (3, "ints"), bool: (6, "b")}


def case_names():
    for archive in ARCHIVES:
        with tarfile.open(archive) as opened:
            yield from sorted({name.split("/")[0] for name in opened.getnames()})


def unpack_cases(folder, *names):
    for archive in ARCHIVES:
        extract(archive, folder, names or None)
    return folder


def recorded(folder):
    """A case's inputs and outputs."""
    stored = np.load(folder / "io.npz")
    return [{k.removeprefix(p): stored[k] for k in stored if k.startswith(p)} for p in ("in:", "out:")]


def message(name, **fields):
    return GetMessageClass(POOL.FindMessageTypeByName(f"opweave.paddle.{name}"))(**fields)


def op(kind, inputs, outputs, **attributes):
    """Slots are written as `X=a,b Y=c`."""

    def slots(text):
        return [{"name": slot, "variables": names.split(",")} for slot, names in (w.split("=") for w in text.split())]

    values = {name: value.encode() if isinstance(value, str) else value for name, value in attributes.items()}
    listed = [{"name": name, "type": FIELDS[type(v)][0], FIELDS[type(v)][1]: v} for name, v in values.items()]
    return {"type": kind, "inputs": slots(inputs), "outputs": slots(outputs), "attributes": listed}


def save(folder, inputs, ops, outputs, weights=(), body=()):
    """Each input is its dtype, its dims and its number of LoD levels."""

    def variable(name, dtype, dims, levels=0, persistable=False):
        held = {"tensor": {"dtype": CODES[np.dtype(dtype).name], "dims": dims}, "levels": levels}
        return {"name": name, "type": {"kind": 7, "tensor": held}, "persistable": persistable}

    weights = dict(weights)
    variables = [variable(name, *described) for name, described in inputs.items()]
    variables += [variable(name, array.dtype, array.shape, persistable=True) for name, array in weights.items()]
    feeds = [op("feed", "", f"Out={name}", col=column) for column, name in enumerate(inputs)]
    fetches = [op("fetch", f"X={name}", "", col=column) for column, name in enumerate(outputs)]
    program = message(
        "Program", blocks=[{"variables": variables, "ops": [*feeds, *ops, *fetches]}, {"ops": body}][: 1 + bool(body)]
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "__model__").write_bytes(program.SerializeToString())
    for name, array in weights.items():
        described = message("Tensor", dtype=CODES[array.dtype.name], dims=array.shape).SerializeToString()
        (folder / name).write_bytes(struct.pack("<IQIi", 0, 0, 0, len(described)) + described + array.tobytes())
    return folder


def split_lite_file(file, folder):
    """A `.nb` file of meta version 0 in the two-file form, which is its two halves without the header."""
    content = file.read_bytes()
    end = 26 + int.from_bytes(content[18:26], "little")
    folder.mkdir(parents=True)
    (folder / "__model__.nb").write_bytes(content[26:end])
    (folder / "param.nb").write_bytes(content[end:])
    return folder
