"""The Helm chart, against helm, a real API server, and our own settings and commands."""

import re

import pytest
import yaml

from launcher.commands.serve import Serving
from launcher.settings.front import settle_front
from launcher.settings.hosting import adapt_to_host
from launcher.settings.setting import Group
from launcher.settings.table import TABLE
from shard import __version__
from shard.config import ShardConfig
from tests.support.containers import Dockerfile
from tests.support.kubernetes import CHART, api_server, helm, pod_of, render, variables_of
from tests.support.servers import ROOT
from tests.support.settings import settings_of

IMAGE = Dockerfile(ROOT / "deploy/Dockerfile").env
SHARED = {"accessMode": "ReadWriteMany", "storageClass": "efs"}
EXPORTING = {"export": {"enabled": True}, "cache": SHARED, "settings": {"HF_NUM_CORES": 2}}
EVERYTHING = {
    **EXPORTING,
    "model": {"id": "team/model", "revision": "v2"},
    "settings": {
        "HF_NUM_CORES": 8,
        "NEURON_SHARD_REPLICAS": "auto",
        "NEURON_SHARD_PREFIX_CACHING": False,
        "NEURON_SHARD_DEVICE_TIMEOUT": 300,
        "PAYLOAD_LIMIT": 20_000_000,
        "LORA_ADAPTERS": "sql=/adapters/$(sql),team/chat@v1",
    },
    "hubToken": {"secretName": "hub"},
    "apiKey": {"secretName": "clients"},
    "neuron": {"count": 12, "deviceGroup": 993},
    "resources": {"limits": {"memory": "700Gi"}},
    "autoscaling": {"enabled": True, "queuedPerPod": 0.5},
    "shutdown": {"drainSeconds": 600},
    "schedulerName": "my-scheduler",
    "extraVolumes": [{"name": "adapters", "persistentVolumeClaim": {"claimName": "adapters"}}],
    "extraVolumeMounts": [{"name": "adapters", "mountPath": "/adapters", "readOnly": True}],
}
ON_CPUS = {"neuron": {"count": 0}, "pods": 3, "cache": {"persistent": False}}
DOCUMENTED = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)[1])
CASES = {"defaults": {}, "documented": DOCUMENTED, "everything": EVERYTHING, "cpus": ON_CPUS}
CASES |= {path.stem: yaml.safe_load(path.read_text()) for path in CHART.parent.glob("side-by-side/*.yaml")}


def scaling_with_a_queue_of(places):
    settings = {"NEURON_SHARD_REPLICAS": 2, "MAX_BATCH_SIZE": 8, "MAX_CONCURRENT_REQUESTS": 16 + places}
    return {"cache": SHARED, "autoscaling": {"enabled": True, "queuedPerPod": 4}, "settings": settings}


def settings_in(workload):
    environ = IMAGE | variables_of(workload)
    settings = settings_of(**environ)
    adapt_to_host(settings, environ, is_bare_serve=False)
    settle_front(settings)
    assert settings.notes == []
    return settings


@pytest.mark.parametrize("case", CASES)
def test_helm_lint_passes(case):
    done = helm("lint", "--strict", CHART, values=CASES[case])
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("case", CASES)
def test_the_pod_agrees_with_the_server_that_it_runs(case):
    made = render(case, **CASES[case])
    pod, settings = pod_of(made["Deployment"]), settings_in(made["Deployment"])
    [container], serving = pod["containers"], settings.fill(Serving)
    delay = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])

    def patience(probe):
        return container[probe]["periodSeconds"] * container[probe]["failureThreshold"]

    assert container["image"].endswith(f":{__version__}") and not {"args", "command"} & container.keys()
    assert (serving.hostname, serving.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert serving.port > 1023 and pod["securityContext"]["runAsUser"] > 0
    assert pod["terminationGracePeriodSeconds"] >= delay + serving.graceful_termination_timeout + 10
    assert made["Deployment"]["spec"]["progressDeadlineSeconds"] > patience("startupProbe") >= 7200
    assert patience("livenessProbe") > (settings.value("device_timeout") or ShardConfig.device_timeout)
    environ = IMAGE | variables_of(made["Deployment"])
    written = [environ[name] for name in ("HOME", "TEMP", "NEURON_SHARD_CACHE", "HF_XET_CACHE")]
    written += [settings.options().hub_cache, ShardConfig.socket_path, container["workingDir"]]
    assert all(path.startswith(mounts) for path in written)


def test_values_reach_the_server_and_the_job():
    made = render(**EVERYTHING)
    pod, server, job = pod_of(made["Deployment"]), settings_in(made["Deployment"]), settings_in(made["Job"])
    [container], [exporter] = pod["containers"], pod_of(made["Job"])["containers"]

    assert [server.value(name) for name in ("payload_limit", "prefix_caching")] == [20_000_000, False]
    assert server.options().lora_adapters[0].location == "/adapters/$(sql)"
    assert server.value("model_id") == exporter["command"][-1] == pod["initContainers"][0]["command"][-1]
    assert (server.value("revision"), server.value("served_model_name")) == (None, ("team/model",))
    assert [job.value(name) for name in ("model_id", "revision", "num_cores")] == ["team/model", "v2", 8]
    assert container["resources"]["limits"] == {"memory": "700Gi", "aws.amazon.com/neuron": 12}
    assert "aws.amazon.com" not in str([exporter["resources"], pod["initContainers"][0]["resources"]])
    assert pod["securityContext"]["supplementalGroups"] == [993]
    assert [each["name"] for each in container["env"] if "valueFrom" in each] == ["HF_TOKEN", "API_KEY"]
    assert [each["name"] for each in exporter["env"] if "valueFrom" in each] == ["HF_TOKEN"]
    assert "replicas" not in made["Deployment"]["spec"]
    assert (
        not made["Service"]["spec"]["selector"].items()
        <= made["Job"]["spec"]["template"]["metadata"]["labels"].items()
    )


def test_an_embedder_takes_the_other_core_of_its_generators_node():
    other = {"topologyKey": "zone", "labelSelector": {}}
    own = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [other]}}
    generator = render("chat", **CASES["generator"])["Deployment"]
    embedder = render("search", **CASES["embedder"], affinity=own)["Deployment"]

    [kept, term] = pod_of(embedder)["affinity"]["podAffinity"][
        "requiredDuringSchedulingIgnoredDuringExecution"
    ]
    assert kept == other and term["topologyKey"] == "kubernetes.io/hostname"
    assert term["labelSelector"]["matchLabels"] == generator["spec"]["template"]["metadata"]["labels"]
    limits = [pod_of(each)["containers"][0]["resources"]["limits"] for each in (generator, embedder)]
    assert limits == [{"aws.amazon.com/neuroncore": 1}] * 2


def test_an_artifact_is_served_behind_tgis_router_too():
    made = render(**EXPORTING | {"settings": {"HF_NUM_CORES": 2, "NEURON_SHARD_ROUTER": "tgi"}})
    assert settings_in(made["Deployment"]).value("router") == "tgi"


def test_the_job_gets_every_setting_that_shapes_an_artifact():
    by_other_values = ("model_id", "revision", "token", "hub_cache", "replicas")
    rows = [
        row for row in TABLE if row.group in (Group.MODEL, Group.SHAPE) and row.name not in by_other_values
    ]
    shaping = {name for row in rows for name in row.variables + row.fallbacks} - {"LORA_ADAPTERS"}
    job = render(**EXPORTING | {"settings": dict.fromkeys(shaping, 1)})["Job"]

    assert len(shaping) > 20 and shaping - variables_of(job).keys() == set()


def test_the_job_reaches_the_model_and_logs_as_the_server_does():
    around = {
        "HTTPS_PROXY": "http://proxy.example.com:3128",
        "no_proxy": "example.com",
        "REQUESTS_CA_BUNDLE": "/certs/ca.pem",
        "HUGGINGFACE_HUB_CACHE": "/cache/ours",
        "NEURON_SHARD_CACHE": "/cache/graphs",
        "LOG_LEVEL": "debug",
        "AWS_REGION": "eu-west-1",
    }
    plain, made = (render(**EXPORTING | {"settings": {"HF_NUM_CORES": 2, **more}}) for more in ({}, around))
    assert around.items() <= variables_of(made["Job"]).items()
    assert variables_of(made["Deployment"])["MODEL_ID"] == variables_of(plain["Deployment"])["MODEL_ID"]


@pytest.mark.parametrize(
    ("router", "replicas", "outlasts"),
    [("tgi", 2, True), ("tgi", "auto", True), ("auto", 2, False), ("tgi", 1, False), ("Builtin", 2, False)],
)
def test_the_liveness_probe_outlasts_a_reload_only_where_that_closes_the_port(router, replicas, outlasts):
    made = render(settings={"NEURON_SHARD_ROUTER": router, "NEURON_SHARD_REPLICAS": replicas})
    probe = pod_of(made["Deployment"])["containers"][0]["livenessProbe"]
    assert (probe["periodSeconds"] * probe["failureThreshold"] > 7200) == outlasts


def test_a_queue_that_can_pass_the_target_is_accepted():
    assert "HorizontalPodAutoscaler" in render(**scaling_with_a_queue_of(5))


def test_pods_that_need_another_artifact_have_another_link():
    def artifact(settings, **values):
        made = render(**EXPORTING | values | {"settings": {"HF_NUM_CORES": 2, **settings}})
        return variables_of(made["Deployment"])["MODEL_ID"]

    room = {"NEURON_SHARD_MAX_LORAS": 4, "NEURON_SHARD_MAX_LORA_RANK": 16}
    more = {"MAX_CONCURRENT_REQUESTS": 9, "NEURON_SHARD_REPLICAS": 3}
    assert artifact({}) == artifact(more, neuron={"count": 3})
    assert artifact(room) == artifact(room | {"LORA_ADAPTERS": "a=/a"})
    others = [
        artifact({"MAX_BATCH_SIZE": 9}),
        artifact({"LORA_ADAPTERS": "a=/a"}),
        artifact({}, model={"id": "b"}),
        artifact({}, release="other"),
        artifact({}, extraVolumes=EVERYTHING["extraVolumes"]),
    ]
    assert len({artifact({}), *others}) == 6


@pytest.mark.parametrize(("rollouts", "is_new"), [(("", ""), True), (("a", "b"), True), (("a", "a"), False)])
def test_an_upgrade_with_the_same_values_runs_the_job_and_replaces_the_pods(rollouts, is_new):
    first, second = (render(**EXPORTING | {"export": {"enabled": True, "rollout": it}}) for it in rollouts)

    assert (first["Job"]["metadata"]["name"] != second["Job"]["metadata"]["name"]) == is_new
    assert (pod_of(first["Deployment"]) != pod_of(second["Deployment"])) == is_new


def test_the_job_and_the_pods_run_the_image_that_the_tag_names_now():
    made = render(**EXPORTING)
    containers = pod_of(made["Job"])["containers"] + pod_of(made["Deployment"])["containers"]

    assert [each["imagePullPolicy"] for each in containers] == ["Always"] * 2
    assert pod_of(render()["Deployment"])["containers"][0]["imagePullPolicy"] == "IfNotPresent"


def test_the_probes_need_no_key():
    [container] = pod_of(render(**EVERYTHING)["Deployment"])["containers"]
    paths = [container[name]["httpGet"]["path"] for name in container if name.endswith("Probe")]

    assert paths == ["/health"] * 3


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": {"id": ""}}, "Set model.id"),
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"replicas": 3}, "replicas"),
        ({"beside": "chat"}, "names this release itself"),
        ({"neuron": {"resource": "nvidia.com/gpu"}}, "aws.amazon.com/neuron"),
        ({"settings": {"HF_TOKEN": "x"}}, "use hubToken.secretName"),
        ({"apiKey": {"key": "made-up-key"}}, "apiKey.key is set and apiKey.secretName is not"),
        ({"hubToken": {"key": "made-up-token"}}, "hubToken.secretName is not"),
        ({"settings": {"PORT": 80}}, "use service.port"),
        ({"pods": 2}, "ReadWriteOnce"),
        ({"autoscaling": {"enabled": True}}, "ReadWriteOnce"),
        ({"rollingUpdate": {"maxUnavailable": 0}}, "no pod could be replaced"),
        ({"cache": {"persistent": False, "existingClaim": "mine"}}, "needs cache.persistent"),
        ({"settings": {"NEURON_SHARD_ROUTER": "None"}}, "nothing would answer"),
        ({"resources": {"limits": {"aws.amazon.com/neuron": 6}}}, "use neuron.resource and neuron.count"),
        ({"resources": {"requests": {"aws.amazon.com/neuroncore": 1}}}, "from resources.requests"),
        ({"settings": {"HF_NUM_CORES": "2", "NEURON_SHARD_REPLICAS": 3}}, "need 6 NeuronCores"),
        ({"settings": {"NEURON_SHARD_REPLICAS": 3}}, "gives a pod 2"),
        ({"settings": {"HF_NUM_CORES": 2}, "neuron": {"resource": "aws.amazon.com/neuroncore"}}, "a pod 1"),
        (scaling_with_a_queue_of(4), "no pod would be added"),
        (
            scaling_with_a_queue_of(5) | {"settings": {"HF_BATCH_SIZE": 8, "MAX_CONCURRENT_REQUESTS": 12}},
            "no pod would be added",
        ),
        ({"cache": SHARED, "autoscaling": {"enabled": True, "queuedPerPod": 128}}, "no pod would be added"),
        (
            EXPORTING | {"settings": {"HF_NUM_CORES": 2, "NEURON_SHARD_BACKEND": "CPU"}},
            "export.enabled=false",
        ),
        (EXPORTING | {"cache": {}}, "hands its artifact over"),
        (EXPORTING | {"settings": {}}, "settings.HF_NUM_CORES"),
        (EXPORTING | {"settings": {"HF_NUM_CORES": 2, "NEURON_SHARD_PREFIX_CACHING": True}}, "NEURON_ENGINE"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(values, cause):
    done = helm("template", "chat", CHART, values=values)
    assert done.returncode == 1 and cause in done.stderr, done.stderr


def test_an_embedder_scales_on_more_texts_than_it_takes_requests():
    values = {"cache": SHARED, "autoscaling": {"enabled": True, "queuedPerPod": 1000}}
    assert "HorizontalPodAutoscaler" in render("search", **CASES["embedder"] | values)
    refused = helm("template", "chat", CHART, values=values | {"settings": {"HF_TASK": "Text_Generation"}})
    assert "no pod would be added" in refused.stderr


@pytest.mark.slow
def test_a_real_api_server_installs_it_under_the_restricted_pod_policy(tmp_path):
    with api_server(tmp_path) as (client, kubeconfig):
        namespace = {"name": "models", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        client.post("/api/v1/namespaces", json={"metadata": namespace}).raise_for_status()

        def admit(pod):
            body = {"metadata": {"name": "pod"}, "spec": pod}
            return client.post("/api/v1/namespaces/models/pods?dryRun=All&fieldValidation=Strict", json=body)

        upgrade = EVERYTHING | {"export": {"enabled": True, "resources": {"requests": {"memory": "64Gi"}}}}
        for release, values in [*CASES.items(), ("everything", upgrade), ("long." + "n" * 48, EVERYTHING)]:
            flags = ("--install", "--namespace", "models")
            done = helm("upgrade", release, CHART, *flags, values=values, kubeconfig=kubeconfig)
            assert done.returncode == 0 and "unknown field" not in done.stderr, done.stderr
            made = render(release, **values)
            for kind in made.keys() & {"Deployment", "Job"}:
                assert (reply := admit(pod_of(made[kind]))).status_code == 201, reply.text

        def jobs_after(*command):
            done = helm(*command, "--namespace", "models", kubeconfig=kubeconfig)
            assert done.returncode == 0, done.stderr
            query = {"labelSelector": "app.kubernetes.io/instance=everything"}
            jobs = client.get("/apis/batch/v1/namespaces/models/jobs", params=query).json()["items"]
            return [job["metadata"]["name"] for job in jobs]

        [before], [after] = (jobs_after("upgrade", "everything", CHART, "--reuse-values") for _ in range(2))
        assert [after] != jobs_after("rollback", "everything") == [before]

        listed = client.get("/apis/autoscaling/v2/namespaces/models/horizontalpodautoscalers").json()["items"]
        assert [each["spec"]["metrics"][0]["pods"]["target"]["averageValue"] for each in listed] == [
            "500m"
        ] * 2
        assert admit(pod_of(made["Job"]) | {"securityContext": {"runAsUser": 0}}).status_code == 403
