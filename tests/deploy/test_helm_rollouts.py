"""The commands of the chart's containers, run as they are rendered, by a user id that has no account."""

import os
import shlex
import shutil
import sys

import pytest

from shard.text import Vocabulary
from tests.support.checkpoints import edit_tensors
from tests.support.containers import Dockerfile, why_no_containers
from tests.support.kubernetes import pod_of, render, variables_of
from tests.support.models import oracle
from tests.support.servers import ROOT, launched

pytestmark = pytest.mark.slow

IMAGE = Dockerfile(ROOT / "deploy/Dockerfile").env
SETTINGS = {
    "HF_NUM_CORES": 1,
    "MAX_BATCH_SIZE": 1,
    "MAX_TOTAL_TOKENS": 32,
    "DTYPE": "float32",
    "NEURON_SHARD_NEURON_ENGINE": "native",
    "NEURON_SHARD_EMULATE": True,
    "HOSTNAME": "127.0.0.1",
}


class Rollout:
    """One `helm upgrade`, with the volumes in `root`."""

    def __init__(self, root):
        self.root = root
        self.made = render(
            model={"id": str(root / "model")},
            settings=SETTINGS,
            export={"enabled": True},
            cache={"accessMode": "ReadWriteMany"},
            autoscaling={"enabled": True},
        )
        self.pod = pod_of(self.made["Deployment"])

    def job(self):
        return self._start("Job", pod_of(self.made["Job"])["containers"][0]["command"])

    def waiter(self):
        return self._start("Deployment", self.pod["initContainers"][0]["command"])

    def server(self):
        return self._start("Deployment", ["neuron-shard"])

    def _start(self, kind, command):
        as_user = ("unshare", "--user", f"--map-user={self.pod['securityContext']['runAsUser']}")
        env = {name: self._here(value) for name, value in (IMAGE | variables_of(self.made[kind])).items()}
        env |= {"PATH": f"{self.root}:{os.defpath}", "PYTHONPATH": ROOT, "PORT": 0}
        return launched(*as_user, *map(self._here, command), env=env, cwd=self.root / "tmp")

    def _here(self, text):
        is_volume = text.startswith(("/cache", "/tmp")) and not text.startswith(str(self.root))
        return f"{self.root}{text}" if is_volume else text


@pytest.fixture
def root(tiny_model, tmp_path):
    if reason := why_no_containers():
        pytest.skip(reason)
    shutil.copytree(tiny_model(), tmp_path / "model")
    (tmp_path / "tmp").mkdir()
    program = tmp_path / "neuron-shard"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m launcher "$@"\n')
    program.chmod(0o755)
    return tmp_path


def log_of(container, status=0):
    with container as running:
        assert running.wait() == status, running.output()
        return running.output()


def test_an_upgrade_serves_the_weights_that_are_there_now_and_reuses_only_the_same(root, tiny_model):
    model, old = root / "model", Rollout(root)
    assert "Exported" in log_of(old.job())
    edit_tensors(model, lambda tensors: {name: array[::-1].copy() for name, array in tensors.items()})

    new = Rollout(root)
    with new.waiter() as waiter:
        waiter.wait_for_log("Waiting")
        log_of(old.waiter())  # an old pod can still be moved to another node
        assert waiter.process.poll() is None
        assert "Compiling with" not in log_of(new.job())
        assert waiter.wait() == 0

    with new.server() as server:
        server.wait_until_ready()
        tokens = server.generate("Paris", max_new_tokens=4).json()["details"]["tokens"]
        assert server.get("/v1/models").json()["data"][0]["id"] == str(model)
        metric = new.made["HorizontalPodAutoscaler"]["spec"]["metrics"][0]["pods"]["metric"]["name"]
        assert f"\n{metric} 0" in server.get("/metrics").text
        server.process.terminate()
        assert server.wait() == 0
    prompt = Vocabulary.load(model).encode("Paris")
    now, before = (oracle(folder).greedy(prompt, 4) for folder in (model, tiny_model()))
    assert [token["id"] for token in tokens] == now != before

    assert "is there already" in log_of(Rollout(root).job())


def test_a_job_that_fails_lets_no_pod_start(root):
    (root / "cache/artifacts").mkdir(parents=True)
    (root / "model/model.safetensors").unlink()

    assert "has no weights" in log_of(Rollout(root).job(), status=1)
    assert list((root / "cache/artifacts").iterdir()) == []
