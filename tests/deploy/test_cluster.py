"""The Helm chart, installed and upgraded on a real API server. With no node, its pods are admitted but never run."""

import json
import secrets
import ssl
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPSConnection
from pathlib import Path

import pytest
import yaml

from tests.deploy.programs import free_ports, helm, running
from tests.support.certificates import self_signed
from tests.support.server import read_reply, wait_for

NAMESPACE = "serving"
CORE, APPS = f"/api/v1/namespaces/{NAMESPACE}", f"/apis/apps/v1/namespaces/{NAMESPACE}"
STORE = {"models": {"paths": ["s3://bucket/models"]}}
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
VOLUMES_AND_SECRETS = {
    "models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "scratch": {"ephemeral": {"volumeClaimTemplate": {"spec": CLAIM}}},
    "tls": {"secretName": "certificate", "clientCaSecretName": "clients"},
    "apiKeys": {"secretName": "keys"},
    "resources": {"limits": {"memory": "8Gi"}},
    "replicas": 3,
}


@dataclass
class Cluster:
    address: str
    certificate: str
    token: str
    kubeconfig: Path

    def request(self, method, path, body=None):
        context = ssl.create_default_context(cafile=self.certificate)
        with closing(HTTPSConnection(self.address, context=context, timeout=30)) as connection:
            headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
            connection.request(method, path, body and json.dumps(body), headers)
            return read_reply(connection)

    def is_ready(self):
        with suppress(OSError):
            return self.request("GET", "/readyz").status == 200

    def write_kubeconfig(self):
        server = {"server": f"https://{self.address}", "certificate-authority": self.certificate}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def helm(self, *command, **values):
        return helm(*command, kubeconfig=self.kubeconfig, **values)

    def create_pod(self, release):
        """As the release's ReplicaSet would. A security level is enforced on pods, and not on a Deployment."""
        template = self.request("GET", f"{APPS}/deployments/{release}-opweave").json["spec"]["template"]
        template["metadata"]["generateName"] = f"{release}-"
        return self.request("POST", f"{CORE}/pods", template)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peer, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    certificate, key = self_signed(folder / "server")
    cluster = Cluster(api, certificate, secrets.token_hex(), folder / "kubeconfig")
    cluster.write_kubeconfig()
    (folder / "tokens").write_text(f"{cluster.token},admin,admin,system:masters\n")
    etcd = [
        f"--data-dir={folder}/etcd",
        *(f"--{flag}-client-urls=http://{store}" for flag in ("listen", "advertise")),
        *(f"--{flag}-peer-urls=http://{peer}" for flag in ("listen", "initial-advertise")),
        f"--initial-cluster=default=http://{peer}",
    ]
    api_server = [
        f"--etcd-servers=http://{store}",
        "--bind-address=127.0.0.1",
        f"--secure-port={api.split(':')[1]}",
        # It may only advertise loopback if it keeps no endpoints for itself.
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        f"--service-account-issuer=https://{api}",
        f"--service-account-key-file={certificate}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    with running("etcd", *etcd), running("kube-apiserver", *api_server) as process:
        wait_for(lambda: process.poll() is not None or cluster.is_ready(), 120)
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"metadata": {"name": NAMESPACE, "labels": labels}}
        assert cluster.request("POST", "/api/v1/namespaces", namespace).status == 201
        # No controller runs, and one of them would make this.
        assert cluster.request("POST", f"{CORE}/serviceaccounts", {"metadata": {"name": "default"}}).status == 201
        yield cluster


def test_the_chart_installs_and_upgrades_at_the_restricted_level(cluster):
    def service_addresses():
        services = cluster.request("GET", f"{CORE}/services?labelSelector=app.kubernetes.io/instance=shop")
        return {each["metadata"]["name"]: each["spec"]["clusterIP"] for each in services.json["items"]}

    def deploy(command, values):
        """The pod that the API server admits."""
        output = cluster.helm(command, "shop", **values)
        assert "STATUS: deployed" in output and "warning" not in output.lower()
        pod = cluster.create_pod("shop")
        assert pod.status == 201, pod.body
        return pod.json["spec"]

    pod = deploy("install", STORE)
    assert pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"]
    assert f"--max-memory={2**30}" in pod["containers"][0]["args"]
    addresses = service_addresses()
    assert addresses.keys() == {"shop-opweave", "shop-opweave-metrics"}

    pod = deploy("upgrade", VOLUMES_AND_SECRETS)
    assert f"--max-memory={2**32}" in pod["containers"][0]["args"]
    assert {volume["name"] for volume in pod["volumes"]} == {"scratch", "models", "tls", "client-ca", "api-keys"}
    deployment = cluster.request("GET", f"{APPS}/deployments/shop-opweave").json
    assert (deployment["metadata"]["generation"], deployment["spec"]["replicas"]) == (2, 3)
    assert service_addresses() == addresses


def test_the_namespace_refuses_a_pod_that_is_not_restricted(cluster):
    output = cluster.helm("install", "loose", models={"volume": {"hostPath": {"path": "/srv/models"}}})
    assert "would violate PodSecurity" in output
    refusal = cluster.create_pod("loose")
    assert refusal.status == 403 and "hostPath" in refusal.json["message"]
