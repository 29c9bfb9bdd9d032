"""The images that `make test-image` has built, run as a container engine would. `make test` leaves this out."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.deploy.programs import free_ports, run
from tests.support import saved_models, text_models
from tests.support.python_models import X_TO_Y, python_model
from tests.support.server import ROOT, Server, ask, data, tensor, wait_for, write_files

MOST_BYTES = {"full": 600e6, "board": 400e6}
PORTS = dict(zip(["http", "grpc", "metrics"], free_ports(3), strict=True))
# /dev/shm has the size that Docker and Kubernetes give it.
_ENTER = """
root=$1 models=$2 scratch=$3 user=$4 && shift 4
mount --bind $root $root && mount -o remount,bind,ro $root
mount -t proc proc $root/proc && mount --rbind /dev $root/dev && mount -t tmpfs -o size=64m shm $root/dev/shm
mount --bind -o ro "$models" $root/models && mount --bind "$scratch" $root/tmp
exec chroot --userspec=$user $root env -i "$@"
"""
DOUBLING = """
class TritonPythonModel:
    def execute(self, requests):
        doubled = (2 * pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", y)]) for y in doubled]
"""


@pytest.fixture(scope="module", params=MOST_BYTES)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def config(variant):
    return json.loads(run("buildah", "inspect", "--type=image", f"localhost/opweave:{variant}"))["Docker"]["config"]


@pytest.fixture(scope="module")
def root(variant):
    container = run("buildah", "from", "--pull-never", f"localhost/opweave:{variant}").strip()
    yield Path(run("buildah", "mount", container).strip())
    run("buildah", "rm", container)


@pytest.fixture
def models(tmp_path):
    return shutil.copytree(ROOT / "models", tmp_path / "models")


@pytest.fixture
def scratch(tmp_path):
    """The volume at /tmp, which outlasts a container."""
    (folder := tmp_path / "scratch").mkdir()
    folder.chmod(0o1777)
    return folder


@pytest.fixture
def inside(root, config, models, scratch):
    """Put before a command, it runs that as PID 1, as the image's user, on a read-only root, and on loopback."""
    variables = [*config["Env"], "OPWEAVE_HOST=127.0.0.1", *(f"OPWEAVE_{k.upper()}_PORT={v}" for k, v in PORTS.items())]
    arguments = [*map(str, (root, models, scratch)), config["User"], *variables, "ORT_DISABLE_TELEMETRY=1"]
    return ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", _ENTER, "sh", *arguments]


@pytest.fixture
def container(inside, config, scratch):
    """Runs a command line until it is healthy, and afterwards stops it with SIGTERM."""
    health = [*inside, *config["Healthcheck"]["Test"][1:]]

    @contextmanager
    def container(command, *arguments):
        assert subprocess.run(health).returncode == 1
        with Server(*arguments, command=command, ports=[], program=inside) as server:
            assert subprocess.run(health).returncode == 0
            yield server
            psutil.Process(server.process.pid).children()[0].terminate()
            assert server.process.wait(30) == 0
        assert list(scratch.glob("opweave-*")) == []

    return container


def assert_finds_the_spot(server, transport):
    answers = server.infer(transport, "spots", {"image": np.pad(np.ones((3, 3), np.float32), 2)})
    assert [[2, 2, 5, 5]] in [array.tolist() for array in answers.values()]


def test_its_size(root, variant):
    size = int(run("du", "--summarize", "--bytes", root).split()[0])
    print(f"{variant}: {size / 1e6:.0f} MB unpacked")
    assert size < MOST_BYTES[variant]


def test_a_volume_at_tmp_is_writable(root):
    """A new volume of Docker's takes the mode of the image's folder."""
    assert (root / "tmp").stat().st_mode & 0o777 == 0o777


def test_it_is_not_root_and_cannot_write(inside):
    assert run(*inside, "sh", "-c", "echo $$ $(id -u)") == "1 1000\n"
    assert "Read-only file system" in run(*inside, "touch", "/var/tmp/file", status=1)


def test_everything_imports_from_bytecode(inside, variant):
    modules = "opweave.kernels._native, opweave.dialects.nd4j, opweave.dialects.tf, opweave_server.cli.serve, grpc, ssl"
    modules += ", onnx.reference, scipy.linalg, scipy.special, PIL.Image, tokenizers, huggingface_hub.hf_api, hf_xet"
    modules += ", s3fs, gcsfs, opentelemetry.sdk.trace, scipy.stats" * (variant == "full")
    lines = run(*inside, "python", "-v", "-c", f"import {modules}").splitlines()
    loaded = [line for line in lines if line.startswith("# code object from") and "/opt/opweave" in line]
    assert loaded
    assert [line for line in loaded if ".pyc" not in line] == []


def test_the_kernels_that_use_scipy_run(inside):
    script = """
import numpy, scipy.special
from opweave.kernels.numeric import linalg
a = numpy.array([[2.0, 0], [1, 1]])
solution = linalg.triangular_solve(a, numpy.array([[4.0], [5]]), lower=True, adjoint=False)
print([*solution.ravel().tolist(), *linalg.lu(a)[0].ravel().tolist(), float(scipy.special.polygamma(1, 1))])
"""
    assert json.loads(run(*inside, "python", "-c", script)) == pytest.approx([2, 3, 2, 0, 0.5, 1, np.pi**2 / 6])


def test_text_changes_its_case(inside):
    graph = 'g (string[n] s) => (string[n] y) { y = StringNormalizer<case_change_action = "LOWER">(s) }'
    script = f"""
import numpy, opweave, pathlib
(file := pathlib.Path("/tmp/m.onnxtxt")).write_text('<ir_version: 10, opset_import: ["": 21]> {graph}')
print(ascii(opweave.load(file).run({{"s": numpy.array(["\\xc9T\\xc9"], object)}})["y"][0]))
"""
    assert run(*inside, "python", "-c", script) == ascii("été") + "\n"


@pytest.mark.parametrize("way", ["default", "tritonserver as an argument", "tritonserver as the command"])
def test_it_answers_and_stops(container, config, way):
    triton = ["tritonserver", "--model-repository=/models"]
    triton += [
        flag for name, port in PORTS.items() for flag in (f"--{name}-address=127.0.0.1", f"--{name}-port={port}")
    ]
    line = config["Entrypoint"] + ([] if way == "default" else triton)
    with container(*(triton if way.endswith("command") else line)) as server:
        assert_finds_the_spot(server, "http")
        assert_finds_the_spot(server, "grpc")


@pytest.mark.parametrize("way", ["MODEL_NAME", "the command"])
def test_it_stands_in_for_tf_serving(container, config, models, way):
    name = "keras3_attention"
    feeds, answers = saved_models.CALLS[name, "serving_default"]
    saved_models.unpack(models, name)
    line = ["/usr/bin/tensorflow_model_server", f"--model_name={name}", f"--model_base_path=/models/{name}"]
    if way == "MODEL_NAME":
        line = [f"MODEL_NAME={name}", *config["Entrypoint"]]
    with container(*line, f"--port={PORTS['grpc']}", f"--rest_api_port={PORTS['http']}") as server:
        reply = server.post(f"/v1/models/{name}:predict", {"inputs": {k: v.tolist() for k, v in feeds.items()}})
        for output, expected in answers.items():
            np.testing.assert_allclose(reply.json["outputs"][output], expected, rtol=1e-4, atol=1e-5)


def test_texts_pictures_python_models_and_pages(container, config, models, tmp_path):
    (text_models.unpack(tmp_path / "texts") / "mean").rename(models / "mean")
    write_files(models, python_model("double", X_TO_Y, DOUBLING))
    with container(*config["Entrypoint"], "serve", "/models", "--allow-python") as server:
        assert data(ask(server, "double", tensor([3]))) == [6]
        reply = server.post("/v1/embeddings", {"model": "mean", "input": text_models.TEXTS})
        assert [each["embedding"] for each in reply.json["data"]] == text_models.near(
            text_models.RECORDED["mean"]["vectors"]
        )
        picture = np.array([(models / "digit_picture/three.png").read_bytes()], object)
        (name,) = (each["name"] for each in server.get("/v2/models/digit_picture").json["inputs"])
        assert server.infer("grpc", "digit_picture", {name: picture})["digit"].tolist() == [3]
        assert {server.get(path).status for path in ("/ui", "/docs", "/docs/swagger-ui-bundle.js")} == {200}


def test_a_tensor_larger_than_dev_shm_reaches_a_worker_that_was_replaced(container, config, models):
    write_files(models, {"negate.onnx": "g (float[n, k] x) => (float[n, k] y) { y = Neg(x) }"})
    with container(*config["Entrypoint"]) as server:
        workers = [p for p in psutil.Process(server.process.pid).children(True) if p.name() == "opweave-worker"]
        for worker in workers:
            worker.kill()
        wait_for(lambda: server.metric("opweave_worker_restarts_total", model="negate") == 1)
        wait_for(lambda: server.get("/v2/models/negate/ready").status == 200)
        x = np.arange(20 << 20, dtype=np.float32)[None]
        assert np.array_equal(server.infer("http", "negate", {"x": x})["y"], -x)


def test_a_restart_removes_what_a_killed_container_left(container, inside, config, scratch):
    command, *arguments = config["Entrypoint"]
    with Server(*arguments, command=command, ports=[], program=inside) as killed:
        (first,) = psutil.Process(killed.process.pid).children()
        first.kill()
        killed.process.wait(30)
    (left,) = scratch.glob("opweave-*")
    with container(command, *arguments):
        assert not left.exists()
