"""io.npz: inputs of a model, as `in:NAME`, and the answers that it should give, as `out:NAME`."""

from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from opweave import Array, ModelError
from opweave.errors import one_line

SAMPLES_FILE = "io.npz"


@dataclass(frozen=True)
class Samples:
    inputs: dict[str, Array]
    outputs: dict[str, Array]


def read_samples(file: Path) -> Samples:
    """An array whose name has neither prefix is an input."""
    try:
        with file.open("rb") as stream:
            stored = dict(np.lib.npyio.NpzFile(stream))
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise ModelError(f"cannot read {file} as an .npz file: {one_line(error)}") from error
    arrays = {name: array.astype(object) if array.dtype.kind in "SU" else array for name, array in stored.items()}
    return Samples(
        {name.removeprefix("in:"): array for name, array in arrays.items() if not name.startswith("out:")},
        {name.removeprefix("out:"): array for name, array in arrays.items() if name.startswith("out:")},
    )
