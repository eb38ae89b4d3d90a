"""The Dockerfiles' structure, and their entrypoint as SageMaker and ECS would start it."""

import contextlib
import fnmatch
import json
import os
import re
import shlex
import sysconfig
from pathlib import Path

import psutil
import pytest

from launcher.settings.table import TABLE
from tests.support.containers import Dockerfile, in_container, inside, request, why_no_containers
from tests.support.peers import peer
from tests.support.servers import HTTP_SIDES, ROOT, clean_environment, launched, router_for, wait_for
from tests.support.stand_in_router import write_router

pytestmark = pytest.mark.slow

NEURON, CPU = (Dockerfile(ROOT / "deploy" / name) for name in ("Dockerfile", "Dockerfile.cpu"))
both_images = pytest.mark.parametrize("image", [NEURON, CPU], ids=["neuron", "cpu"])
LIBNRT = Dockerfile(ROOT / "deploy/Dockerfile.libnrt")  # which has no router
every_image = pytest.mark.parametrize("image", [NEURON, CPU, LIBNRT], ids=["neuron", "cpu", "libnrt"])
TASK = json.loads((ROOT / "deploy/ecs/task-definition.json").read_text())["containerDefinitions"][0]
SAGEMAKER_MAP = {
    "HF_MODEL_ID": "/opt/ml/model",
    "SM_NUM_GPUS": "1",
    "MAX_INPUT_LENGTH": "2048",
    "MAX_TOTAL_TOKENS": "4096",
    "MAX_BATCH_TOTAL_TOKENS": "8192",
}


@every_image
def test_the_launcher_is_the_first_process_and_takes_sagemakers_argument(image):
    assert (image.entrypoint, image.all("CMD")) == (["neuron-shard"], ["[]"])
    assert not image.all("USER")
    assert image.all("LABEL") == ["com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true"]


@both_images
def test_the_router_and_the_base_have_the_same_python(image):
    assert image.all("FROM") == ["${TGI_IMAGE} AS tgi", "${BASE_IMAGE}"]
    # Only an argument that comes before the first FROM can name an image.
    assert [word for word, _ in image.instructions[:2]] == ["ARG", "ARG"]
    # 3.3.5-neuron, which TGI's docs name, was never published.
    assert image.args["TGI_IMAGE"] == "ghcr.io/huggingface/text-generation-inference:3.3.6-neuron"
    assert re.search(r"-py310-|python:3\.10-", image.args["BASE_IMAGE"])
    assert "text-generation-router --version" in image.install


@both_images
def test_the_router_is_where_tgis_image_keeps_it(image):
    theirs = Dockerfile(peer("src/tgi/Dockerfile.neuron"))
    [copied] = [rest.split()[1] for rest in image.all("COPY") if rest.startswith("--from=tgi")]
    assert copied in [rest.split()[-1] for rest in theirs.all("COPY")]
    assert "ubuntu:22.04 AS base" in theirs.all("FROM")  # whose Python is 3.10


@every_image
def test_all_that_the_package_is_built_from_is_copied(image):
    copies = [shlex.split(rest)[:-1] for rest in image.all("COPY") if not rest.startswith("--from")]
    sources = {source for copy in copies for source in copy}
    assert sources >= {
        "pyproject.toml",
        "setup.py",
        "README.md",
        "LICENSE",
        "launcher",
        "neuron_shard",
        "shard",
    }
    assert all((ROOT / source).exists() for source in sources)
    assert {f"!{source}" for source in sources} <= set((ROOT / ".dockerignore").read_text().splitlines())


@every_image
def test_the_build_argument_reaches_the_variable_that_the_build_reads(image):
    [variable] = re.findall(r'(\w+)="\$\{GIT_SHA\}" +pip install', image.install)
    assert "GIT_SHA" in image.args and f'"{variable}"' in (ROOT / "setup.py").read_text()


@every_image
def test_the_modules_that_the_build_imports_exist(image):
    modules = re.search(r'python -c "import (.*?)"', image.install)[1].split(", ")
    assert all((ROOT / f"{module.replace('.', '/')}.py").exists() for module in modules)


def test_the_cpu_image_takes_only_torch_from_pytorchs_index_and_keeps_it():
    torch, project = (command.split() for command in CPU.all("RUN"))
    assert "--no-deps" in torch
    assert project[project.index("--constraint") + 1] == "source/neuron-image.txt"
    assert fnmatch.filter(torch, re.search(r"torch==\S+", (ROOT / ".ci/neuron-image.txt").read_text())[0])


@every_image
def test_every_variable_of_an_image_is_one_that_is_read(image):
    known = {name for row in TABLE for name in row.variables + row.fallbacks}
    assert set(image.env) - known <= {"NEURON_SHARD_CACHE", "HF_XET_CACHE", "TEMP"}


@every_image
def test_all_that_an_image_writes_is_under_tmp(image):
    for name in ("NEURON_SHARD_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "TEMP"):
        assert Path(image.env[name]).is_relative_to("/tmp")


def test_every_build_command_that_we_print_gives_an_image_that_sagemaker_takes():
    pages = [*(ROOT / "deploy").glob("Dockerfile*"), *(ROOT / "docs").glob("*.md")]
    commands = [line for page in pages for line in re.findall(r"docker build -.*", page.read_text())]
    assert commands and all("--provenance=false" in command for command in commands)


@pytest.fixture
def run_image(tiny_model, tmp_path):
    """`docker run IMAGE ARGS`. It yields the server and the container's first process."""
    if reason := why_no_containers():
        pytest.skip(reason)
    scripts = sysconfig.get_path("scripts")
    if not Path(scripts, "neuron-shard").exists():
        pytest.skip("needs the project installed")

    @contextlib.contextmanager
    def run(image, *args, side="builtin", model_data=True, entrypoint=None, **env):
        if side != "builtin":
            (tmp_path / "text-generation-router").symlink_to(router_for(side))
            env["NEURON_SHARD_ROUTER"] = "tgi"
        else:
            write_router(tmp_path)  # the images have one, and it must stay unused
        docker = {"HOSTNAME": "3f2a9c1b7d4e", "PATH": f"{tmp_path}:{scripts}:{os.defpath}"}
        private = {"NEURON_SHARD_CACHE": tmp_path, "HUGGINGFACE_HUB_CACHE": tmp_path}
        env = {**docker, **image.env, **private, **env}
        model = tiny_model(max_position_embeddings=4096) if model_data else ""
        command = [*in_container(model), *(entrypoint or image.entrypoint), *args]
        with launched(*command, env=env, cwd=tmp_path) as server:
            try:
                [first] = wait_for(psutil.Process(server.process.pid).children, "the container")
                yield server, first
            finally:
                server.process.kill()  # unshare ignores SIGTERM, and takes the container with it

    return run


@pytest.mark.parametrize("side", HTTP_SIDES)
def test_sagemaker_needs_only_its_environment_map_and_serve(run_image, side):
    with run_image(CPU, "serve", side=side, **SAGEMAKER_MAP) as (server, first):
        server.wait_until_ready()
        assert Path(f"/proc/{first.pid}/status").read_text().count(f"NSpid:\t{first.pid}\t1\n") == 1
        assert "Ready on 0.0.0.0:8080" in server.output()
        assert request(first, 8080, "/ping")[0] == 200
        assert ("built-in front" in server.output()) == (side == "builtin")

        status, text = request(
            first, 8080, "/invocations", {"inputs": "Paris", "parameters": {"max_new_tokens": 3}}
        )
        assert status == 200, text
        assert json.loads(text)[0]["generated_text"].startswith("Paris")

        first.terminate()  # which PID 1 would ignore, but for its handler
        assert server.wait() == 0


def test_ecs_serves_on_the_tasks_port_and_its_health_check_tells(run_image):
    env = {each["name"]: each["value"] for each in TASK["environment"]} | {"MODEL_ID": "/opt/ml/model"}
    kind, *check = TASK["healthCheck"]["command"]
    path = f"{sysconfig.get_path('scripts')}:{os.defpath}"
    with run_image(CPU, **env) as (server, first):
        server.wait_for_log("Starting the shard")
        [shard] = wait_for(
            lambda: [each for each in first.children() if "shard" in each.cmdline()], "the shard"
        )
        shard.suspend()
        assert inside(first, *check, env=clean_environment(**CPU.env, PATH=path)).returncode == 1
        shard.resume()
        server.wait_for_log(f"Ready on 0.0.0.0:{TASK['portMappings'][0]['containerPort']}\\b")
        assert inside(first, *check, env=clean_environment(**CPU.env, PATH=path)).returncode == 0

        shard.kill()
        assert server.wait() == 1
        assert "The shard process" in server.json_lines()[-1]["message"]
    assert kind == "CMD"


def test_a_failure_on_sagemaker_is_the_last_line_and_in_its_failure_file(run_image, tmp_path):
    script = f"neuron-shard serve; status=$?; cp /opt/ml/output/failure {tmp_path}; exit $status"
    container = run_image(
        CPU, script, entrypoint=["sh", "-c"], model_data=False, NEURON_SHARD_FAILURE_FILE=""
    )
    with container as (server, _):
        assert server.wait() == 1
        cause = (tmp_path / "failure").read_text().strip()
        assert cause.startswith("No model was given, and SageMaker's model folder is empty")
        assert server.last_line().endswith(cause)


def test_the_neuron_image_finds_the_model_data_and_never_falls_back_to_the_cpu(run_image, tmp_path):
    with run_image(NEURON, "serve", NEURON_SHARD_HOST_ROOT=tmp_path) as (server, _):
        assert server.wait() == 1
        assert "model_id=/opt/ml/model (SageMaker)" in server.output()
        assert "Neuron" in server.last_line()
        assert "Starting the shard" not in server.output()
