"""The Helm chart and the KServe runtime. No pod runs here, so the tests stand in for the kubelet."""

import json
import ssl
from http.client import HTTPSConnection
from pathlib import Path

import pytest
import yaml

from tests.deploy.programs import DEPLOY, helm, render, run
from tests.support.certificates import self_signed
from tests.support.server import FREE_PORTS, ROOT, Server, adder, ask, data, read_reply, row, unavailable, write_files

VOLUME = {"volume": {"persistentVolumeClaim": {"claimName": "models"}}}
EVERYTHING = {
    "models": VOLUME | {"control": "poll"},
    "tls": {"secretName": "certificate", "clientCaSecretName": "clients"},
    "apiKeys": {"secretName": "keys"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "autoscaling": {"enabled": True, "prometheusAddress": "http://prometheus:9090"},
    "scratch": {"ephemeral": {"volumeClaimTemplate": {"spec": {"accessModes": ["ReadWriteOnce"]}}}},
    "serviceAccountName": "reader",
    "extraArgs": ["--max-request-bytes", 1000],
}
STORE = {"models": {"paths": ["s3://bucket/models"]}, "envFrom": [{"secretRef": {"name": "s3"}}]}
RUNTIME, SERVICE = (yaml.safe_load((DEPLOY / f"kserve/{name}.yaml").read_text()) for name in ("runtime", "service"))


def pod_of(objects):
    return objects["Deployment"][0]["spec"]["template"]["spec"]


def flags_of(pod):
    return dict(argument.split("=") for argument in pod["containers"][0]["args"] if "=" in argument)


def validate(objects, folder):
    """Against the schemas of the oldest Kubernetes that the chart claims, and of the newest."""
    (folder / "objects.yaml").write_text(yaml.safe_dump_all(objects))
    for version in ["-k", "1.27"], []:
        assert run("kubernetes-validate", "--strict", *version, folder / "objects.yaml").count("passed") == len(objects)


def start(container, mounts, name=""):
    """Runs a container's arguments, with folders here for its mounts, and on free ports of loopback."""
    command, *arguments = (argument.replace("{{.Name}}", name) for argument in container["args"])
    for path, folder in mounts.items():
        arguments = [f"={argument}".replace(f"={path}", f"={folder}")[1:] for argument in arguments]
    # Of a repeated flag, the last counts. The tests read the ports from the text form of the log.
    return Server(*arguments, command=command, ports=[*FREE_PORTS, "--host=127.0.0.1", "--log-format=text"])


def assert_probes_pass(server, container, metrics_port):
    probes = [probe["httpGet"] for key, probe in container.items() if key.endswith("Probe")]
    assert {probe["port"] for probe in probes} == {metrics_port}
    assert {server.request("GET", probe["path"], port="metrics").status for probe in probes} == {200}


@pytest.mark.parametrize("values", [STORE, EVERYTHING], ids=["object store", "everything"])
def test_the_chart_is_valid(values, tmp_path):
    assert "WARN" not in helm("lint", "--strict", **values)
    objects = render(**values)
    validate([*objects["Deployment"], *objects["Service"], *objects["PodDisruptionBudget"]], tmp_path)
    assert ("replicas" in objects["Deployment"][0]["spec"]) != ("ScaledObject" in objects)


def test_the_objects_find_each_other():
    objects = render(**EVERYTHING)
    (deployment,), (monitor,) = objects["Deployment"], objects["ServiceMonitor"]
    labels = deployment["spec"]["template"]["metadata"]["labels"].items()
    ports = {port["name"] for port in pod_of(objects)["containers"][0]["ports"]}
    for service in objects["Service"]:
        assert service["spec"]["selector"].items() <= labels
        assert {port["targetPort"] for port in service["spec"]["ports"]} <= ports
    assert objects["PodDisruptionBudget"][0]["spec"]["selector"]["matchLabels"].items() <= labels
    assert objects["ScaledObject"][0]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    (scraped,) = (service for service in objects["Service"] if wanted <= service["metadata"]["labels"].items())
    assert [port["name"] for port in scraped["spec"]["ports"]] == [monitor["spec"]["endpoints"][0]["port"]]


@pytest.mark.parametrize(
    ("limit", "request_", "threads"),
    [(4, 1, "4"), ("2500m", 1, "2"), ("500m", "100m", "1"), (1.5, 1, "1"), (None, "3", "3"), (None, None, None)],
)
def test_the_cpu_limit_sets_the_threads(limit, request_, threads):
    objects = render(models=VOLUME, resources={"limits": {"cpu": limit}, "requests": {"cpu": request_}})
    assert flags_of(pod_of(objects)).get("--threads") == threads


@pytest.mark.parametrize(
    ("limit", "percent", "size"),
    [
        ("2Gi", 50, 2**30),
        ("1.5Gi", 25, 384 * 2**20),
        ("512Mi", 12.5, 64 * 2**20),
        ("3G", 50, 1_500_000_000),
        ("129e6", 50, 64_500_000),
        (2**36, 50, 2**35),
        ("128974848000m", 50, 64_487_424),
        (None, 50, None),
    ],
)
def test_the_memory_limit_sets_max_memory(limit, percent, size):
    objects = render(models=VOLUME, resources={"limits": {"memory": limit}}, maxMemoryPercent=percent)
    assert flags_of(pod_of(objects)).get("--max-memory") == (size and str(size))


@pytest.mark.parametrize(
    ("volume", "expected"),
    [
        (VOLUME["volume"], {"persistentVolumeClaim": {"claimName": "models", "readOnly": True}}),
        ({"persistentVolumeClaim": {"claimName": "models", "readOnly": False}}, None),
        ({"configMap": {"name": "models"}}, None),
    ],
)
def test_a_claim_of_models_is_read_only_so_that_its_files_keep_their_group(volume, expected):
    assert {"name": "models"} | (expected or volume) in pod_of(render(models={"volume": volume}))["volumes"]


def test_the_drain_and_the_load_get_their_time():
    pod = pod_of(render(models=VOLUME, drainSeconds=100, drainDelaySeconds=2.5, startupSeconds=3001))
    flags, probe = flags_of(pod), pod["containers"][0]["startupProbe"]
    assert (flags["--drain-seconds"], flags["--drain-delay"]) == ("100", "2.5")
    assert pod["terminationGracePeriodSeconds"] > 102.5
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 3001


def test_grpc_clients_reconnect_before_a_pod_stops_answering():
    for flags in flags_of(pod_of(render(models=VOLUME))), flags_of(RUNTIME["spec"]):
        # gRPC varies the age by a tenth.
        assert 1.1 * float(flags["--max-connection-age"]) < float(flags["--drain-delay"])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "set models.volume or models.paths"),
        (STORE | {"maxMemoryPercent": "50%"}, "maxMemoryPercent must be a number"),
        (STORE | {"resources": {"limits": {"memory": "2GB"}}}, "not a size such as 2Gi"),
        (STORE | {"image": {}}, "set image.repository"),
        (STORE | {"tls": {"clientCaSecretName": "clients"}}, "needs tls.secretName"),
        (STORE | {"autoscaling": {"enabled": True}}, "set autoscaling.prometheusAddress"),
    ],
)
def test_a_missing_value_is_named(values, cause):
    assert cause in helm("template", status=1, **values)


def test_the_charts_arguments_serve_with_tls_and_keys_from_secrets(tmp_path):
    contents = {"models/add/1/model.onnx": adder(1), "keys/api-keys": "the-key-of-a-client infer\n"}
    (tmp_path / "certificate").mkdir()
    certificate, key = self_signed(tmp_path / "certificate/tls")
    write_files(tmp_path, contents | {"clients/ca.crt": Path(certificate).read_bytes()})
    pod = pod_of(render(**EVERYTHING))
    (container,) = pod["containers"]
    folders = {v["name"]: tmp_path / v.get("secret", {}).get("secretName", v["name"]) for v in pod["volumes"]}
    mounts = {m["mountPath"]: folders[m["name"]] for m in container["volumeMounts"] if m["name"] != "scratch"}
    context = ssl.create_default_context(cafile=certificate)

    def infer(headers):
        connection = HTTPSConnection(server.addresses["http"], context=context, timeout=30)
        connection.request("POST", "/v2/models/add/infer", json.dumps({"inputs": [row(2)]}), headers)
        return read_reply(connection)

    with start(container, mounts) as server:
        assert_probes_pass(server, container, "metrics")
        assert server.metric("opweave_max_memory_bytes") == 2**30
        authorised = {"Authorization": "Bearer the-key-of-a-client"}
        with pytest.raises((ssl.SSLError, ConnectionError)):
            infer(authorised)
        context.load_cert_chain(certificate, key)
        assert infer({}).status == 401
        assert data(infer(authorised)) == [3]


def test_kserves_own_classes_know_every_field(tmp_path):
    python = ROOT / ".tools/kserve/bin/python"
    if not python.exists():
        unavailable("the KServe SDK is not installed; see `make tools`")
    spec = RUNTIME["spec"]
    parts = {
        "V1alpha1ClusterServingRuntime": RUNTIME,
        "V1alpha1ServingRuntimeSpec": spec,
        "V1alpha1SupportedModelFormat": {key: 0 for each in spec["supportedModelFormats"] for key in each},
        "V1beta1InferenceService": SERVICE,
        "V1beta1InferenceServiceSpec": SERVICE["spec"],
        "V1beta1PredictorSpec": SERVICE["spec"]["predictor"],
        "V1beta1ModelSpec": SERVICE["spec"]["predictor"]["model"],
    }
    script = (
        f"import json, kserve.models as m; print(json.dumps({{n: getattr(m, n).attribute_map for n in {[*parts]}}}))"
    )
    for name, fields in json.loads(run(python, "-W", "ignore", "-c", script)).items():
        assert parts[name].keys() <= set(fields.values()), name
    pod = {"containers": spec["containers"], "volumes": spec["volumes"]}
    validate([{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "runtime"}, "spec": pod}], tmp_path)


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["a/1/model.onnx", "b/2/model.onnx"], ["a", "b"]),
        (["1/model.onnx", "2/model.onnx"], ["shop"]),
        (["model.onnx", "README.md"], ["shop"]),
    ],
    ids=["a repository", "version folders", "bare files"],
)
def test_the_runtime_serves_each_layout(tmp_path, files, names):
    (container,) = RUNTIME["spec"]["containers"]
    with start(container, {"/mnt/models": write_files(tmp_path, dict.fromkeys(files, adder(1)))}, "shop") as server:
        assert_probes_pass(server, container, 8002)
        assert server.get("/v2/models").json == {"models": names}
        for name in names:
            assert data(ask(server, name, row(2))) == [3]
            assert server.post(f"/v1/models/{name}:predict", {"instances": [[2]]}).json == {"predictions": [[3]]}
