"""Where the peers, models and logs are kept, and the environment that every measured process gets."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from uv import find_uv_bin

CACHE = Path(os.environ.get("OPWEAVE_BENCH_CACHE", "~/.cache/opweave-bench")).expanduser().resolve()
ADAPTERS = Path(__file__).with_name("adapters")
ONNXRUNTIME = f"onnxruntime=={version('onnxruntime')}"
_QUIET = {
    "ORT_DISABLE_TELEMETRY": "1",
    "BENTOML_DO_NOT_TRACK": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OTEL_SDK_DISABLED": "true",
}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def say(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def environment(**more: object) -> dict[str, str]:
    """One thread, no telemetry, and bytecode that is kept from one start to the next, as after `pip install`."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return (
        kept | _QUIET | _ONE_THREAD | {"PYTHONPYCACHEPREFIX": str(CACHE / "pyc")} | {k: str(v) for k, v in more.items()}
    )


def log_file(name: str) -> Path:
    (CACHE / "logs").mkdir(parents=True, exist_ok=True)
    return CACHE / "logs" / f"{name}.log"


def installed(name: str, packages: Sequence[str]) -> Path:
    """The Python of an environment with these packages, and with the same onnxruntime as ours."""
    root, packages = CACHE / "venvs" / name, [ONNXRUNTIME, *packages]
    python, stamp = root / "bin/python", root / "installed.json"
    if not stamp.exists() or json.loads(stamp.read_text())["packages"] != packages:
        say("installing", *packages)
        shutil.rmtree(root, ignore_errors=True)
        # pip heeds a CPU build of torch that its configuration offers, where uv would download gigabytes of CUDA.
        with_pip = any(package.startswith("torch==") for package in packages)
        subprocess.run([sys.executable, "-m", "venv", *["--without-pip"] * (not with_pip), root], check=True)
        install = (
            [python, "-m", "pip", "install"] if with_pip else [find_uv_bin(), "pip", "install", "--python", python]
        )
        subprocess.run([*install, "-q", *packages], check=True, stdout=sys.stderr)
        size = sum(f.stat().st_size for f in (root / "lib").rglob("*") if f.is_file() and f.suffix != ".pyc")
        stamp.write_text(json.dumps({"packages": packages, "mb": size / 1e6}))
    return python
