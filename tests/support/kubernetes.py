"""The Helm chart as it renders, and a Kubernetes API server with no nodes, on loopback ports."""

import contextlib
import json
import secrets
import subprocess

import httpx
import yaml

from tests.support.peers import peer
from tests.support.servers import ROOT, free_port, launched, wait_for

CHART = ROOT / "deploy/helm/neuron-shard"
REQUIRED = {"image": {"repository": "example.com/neuron-shard"}, "model": {"id": "team/model"}}
_LOOPBACK = "127.0.0.1"


def program(name):
    return peer(f"kubernetes/bin/{name}")


def helm(*argv, values=None, kubeconfig="/dev/null"):
    """With no kubeconfig, so that it reaches no cluster of the developer's."""
    given = () if values is None else ("--values", "-")
    return subprocess.run(
        [program("helm"), *map(str, argv), *given],
        input=json.dumps(REQUIRED | (values or {})),
        env={"KUBECONFIG": str(kubeconfig), "HOME": "/nonexistent"},
        capture_output=True,
        text=True,
        timeout=240,
    )


def render(release="chat", **values):
    """Each object by its kind."""
    done = helm("template", release, CHART, values=values)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def variables_of(workload):
    """Those that are not secret, as the container gets them."""
    listed = pod_of(workload)["containers"][0]["env"]
    return {each["name"]: each["value"].replace("$$", "$") for each in listed if "value" in each}


@contextlib.contextmanager
def api_server(folder):
    """Yields an httpx client for it, and the path of a kubeconfig."""
    store, store_peer = (f"http://{_LOOPBACK}:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True, capture_output=True)
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": store_peer,
        "initial-advertise-peer-urls": store_peer,
        "initial-cluster": f"default={store_peer}",
    }
    api = {
        "etcd-servers": store,
        "bind-address": _LOOPBACK,
        "advertise-address": _LOOPBACK,
        "endpoint-reconciler-type": "none",  # it refuses a loopback address
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": f"https://{_LOOPBACK}",
        "service-account-key-file": folder / "key.pem",
        "service-account-signing-key-file": folder / "key.pem",
        "service-cluster-ip-range": "10.0.0.0/24",  # only numbers to hand out: nothing connects to them
        "disable-admission-plugins": "ServiceAccount",  # no controller is there to make the default one
    }
    url = f"https://{_LOOPBACK}:{port}"
    headers = {"Authorization": f"Bearer {token}"}
    with (
        launched(program("etcd"), *_flags(etcd)),
        launched(program("kube-apiserver"), *_flags(api)) as server,
        httpx.Client(base_url=url, headers=headers, verify=False, trust_env=False, timeout=60) as client,
    ):

        def is_ready():
            assert server.process.poll() is None, server.output()
            with contextlib.suppress(httpx.TransportError):
                return client.get("/readyz").status_code == 200

        wait_for(is_ready, server.output)
        yield client, _write_kubeconfig(folder, url, token)


def _flags(values):
    return [f"--{name}={value}" for name, value in values.items()]


def _write_kubeconfig(folder, url, token):
    cluster = {"server": url, "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path = folder / "kubeconfig"
    path.write_text(json.dumps(config))
    path.chmod(0o600)
    return path
