"""Triton: the tritonserver binary from the nvidia-pytriton wheel, started directly.

The wheel has no onnxruntime backend. Target `triton` uses peer_triton.c in its place, so no Python runs while it
serves. Target `triton-py` uses the wheel's Python backend, with TritonPythonModel below.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import common

SIGNATURES = {  # inputs, their type and dims, the output's dims
    "tiny": (["x"], "FP32", [64], [10]),
    "image": (["x"], "FP32", [3, 224, 224], [1000]),
    "text": (["input_ids", "attention_mask", "token_type_ids"], "INT64", [-1], [-1, 384]),
}


class TritonPythonModel:
    def initialize(self, args):
        import triton_python_backend_utils

        self.pb, self.runner = triton_python_backend_utils, common.session()

    def execute(self, requests):
        feeds = [{t.name(): t.as_numpy() for t in request.inputs()} for request in requests]
        return [
            self.pb.InferenceResponse([self.pb.Tensor(common.OUTPUT, y)]) for y in common.run_batch(self.runner, feeds)
        ]


def main():
    site, model = Path(sysconfig.get_path("purelib")), Path("repo", common.NAME)
    home, backend = site / "pytriton/tritonserver", "python" if os.environ["BENCH_TARGET"] == "triton-py" else "ort"
    (model / "1").mkdir(parents=True)
    if backend == "ort":
        source, library = Path(__file__).with_suffix(".c"), Path(sys.prefix, "libtriton_ort.so")
        if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-ldl", "-o", library], check=True)
        shutil.copy(library, model)
        os.environ.update(
            BENCH_ORT=str(next(site.glob("onnxruntime/capi/libonnxruntime.so.*"))), BENCH_OUTPUT=common.OUTPUT
        )
    else:
        stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
        if not (home / "backends/python" / stub.name).exists():
            shutil.copy(stub, home / "backends/python")
        paths = [str(Path(__file__).parent), str(site)]
        (model / "1/model.py").write_text(
            f"import sys\nsys.dont_write_bytecode = True\nsys.path[:0] = {paths!r}\n"
            "from peer_triton import TritonPythonModel\n"
        )
        os.environ.update(PYTHONHOME=sys.base_prefix, LD_LIBRARY_PATH=sysconfig.get_config_var("LIBDIR"))
    names, datatype, dims, output_dims = SIGNATURES[common.NAME]
    config = [
        f'backend: "{backend}"',
        f"max_batch_size: {common.MAX_BATCH}",
        "instance_group { count: 1 kind: KIND_CPU }",
        *(f'input {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} }}' for name in names),
        f'output {{ name: "{common.OUTPUT}" data_type: TYPE_FP32 dims: {output_dims} }}',
    ]
    if common.BATCH:
        config.append("dynamic_batching { max_queue_delay_microseconds: 1000 }")
    elif common.VARIANT == "nowait":
        config.append("dynamic_batching { }")
    (model / "config.pbtxt").write_text("\n".join(config))
    os.execv(
        home / "bin/tritonserver",
        [
            "tritonserver",
            "--model-repository=repo",
            f"--backend-directory={home}/backends",
            "--disable-auto-complete-config",
            f"--http-address={common.HOST}",
            f"--http-port={common.HTTP}",
            f"--grpc-address={common.HOST}",
            f"--grpc-port={common.GRPC}",
            "--grpc-infer-allocation-pool-size=64",
            "--allow-metrics=false",
            "--allow-sagemaker=false",
            "--allow-vertex-ai=false",
        ],
    )


if __name__ == "__main__":
    main()
