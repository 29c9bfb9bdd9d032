"""Exports of VeriSilicon's Acuity toolkit."""

from collections.abc import Iterator
from pathlib import Path

WEIGHTS_SUFFIX = ".export.data"


def companions(file: Path) -> Iterator[str]:
    own = [f"{file.stem}.h", f"{file.stem}_tensor.c", file.stem[len("vnn_") :] + WEIGHTS_SUFFIX]
    yield from own
    # The reader takes names in any letter case, follows includes, and accepts weights that were renamed.
    endings = (".h", own[1].lower(), WEIGHTS_SUFFIX)
    yield from sorted(path.name for path in file.parent.iterdir() if path.name.lower().endswith(endings))
