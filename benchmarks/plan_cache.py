"""A load from the cache of plans, against one without a cache. From the repository's root:

    python -m benchmarks.plan_cache [MODEL...]

With no model it writes the conv nets of `benchmarks.loading`. Times are CPU seconds, the least of three. `fresh` is a
process's first load, with the imports that it triggers, and `warm` is a later one.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from opweave.formats import Selection
from opweave.loading import load_with
from opweave.runtime.session import Settings


def seconds(file: Path, cache: Path | None = None) -> float:
    began = time.process_time()
    load_with(file, Selection(), Settings(plan_cache=cache))
    return time.process_time() - began


def in_fresh_process(*paths: Path) -> float:
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.plan_cache", "--measure", *paths]))


def main(models: list[Path], scratch: Path) -> None:
    from benchmarks.loading import write_net

    dtypes, cache = (np.float32, np.float16, np.int8), scratch / "plans"
    print(f"{'model':40}" + "".join(f"{name:>9}" for name in ("fresh", "cached", "gain", "warm", "cached", "gain")))
    for file in models or [write_net(scratch / f"{dtype.__name__}.tflite", dtype) for dtype in dtypes]:
        seconds(file, cache)
        cells = ""
        for measure in in_fresh_process, seconds:
            without, cached = np.min([(measure(file), measure(file, cache)) for _ in range(3)], axis=0)
            cells += f"{without:9.3f}{cached:9.3f}{without / cached:8.1f}x"
        print(f"{file.name:40}{cells}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(seconds(*map(Path, sys.argv[2:])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(list(map(Path, sys.argv[1:])), Path(folder))
