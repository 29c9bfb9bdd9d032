"""io.npz: inputs of a model, as `in:NAME`, and the answers that it should give, as `out:NAME`."""

import math
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

from numpy.lib import format as npy

from opweave import Array, ModelError
from opweave.errors import one_line
from opweave.formats import LEADS_OUTSIDE, leads_outside

SAMPLES_FILE = "io.npz"
MOST_SAMPLE_BYTES = 4 << 30


@dataclass(frozen=True)
class Samples:
    """Inputs for a model and the outputs that it should give for them, each by name."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]


def read_samples(file: Path) -> Samples:
    """An array whose name has neither prefix is an input."""
    if file.name == SAMPLES_FILE and leads_outside(file, file.parent):
        raise ModelError(f"{file} {LEADS_OUTSIDE}")
    try:
        with ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_SAMPLE_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MOST_SAMPLE_BYTES} bytes")
            stored = {name.removesuffix(".npy"): _array(archive, name) for name in archive.namelist()}
    except Exception as error:
        # zipfile, each decompressor and NumPy's parser of headers all have errors of their own.
        raise ModelError(f"cannot read {file} as an .npz file: {one_line(error)}") from error
    arrays = {name: array.astype(object) if array.dtype.kind in "SU" else array for name, array in stored.items()}
    return Samples(
        {name.removeprefix("in:"): array for name, array in arrays.items() if not name.startswith("out:")},
        {name.removeprefix("out:"): array for name, array in arrays.items() if name.startswith("out:")},
    )


def _array(archive: ZipFile, name: str) -> Array:
    """NumPy allocates what a header claims before it reads anything, so the claim is checked first."""
    with archive.open(name) as member:
        is_first_version = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(member)
        if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > archive.getinfo(name).file_size:
            raise ValueError(f"'{name}' is too short for its shape {list(shape)}")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)
