"""What ties the project to one Neuron SDK: its requirements, the host's driver and the build's check."""

import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from launcher.plan.sdk import LAST_SUPPORTED, RELEASES, check_packages
from tests.support.containers import Dockerfile
from tests.support.neuron import library_env
from tests.support.servers import ROOT, run_command

IMAGE = Dockerfile(ROOT / "deploy/Dockerfile")
CHECK = (sys.executable, ROOT / "deploy/check_compiler.py")


def requirements(key):
    listed = re.search(rf"(?ms)^{key} = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text())[1]
    return [Requirement(text) for text in re.findall(r'"(.*?)"', listed)]


def pins(exact_requirements):
    return {each.name: str(each.specifier).removeprefix("==") for each in exact_requirements}


def frozen():
    lines = (ROOT / ".ci/neuron-image.txt").read_text().splitlines()
    return pins(Requirement(line) for line in lines if not line.startswith("#"))


def test_our_requirements_admit_the_images_frozen_versions():
    ours = {each.name: each.specifier for each in requirements("dependencies")}
    assert frozen()["transformers"] == "4.47.1"
    ours |= {each.name: each.specifier for each in requirements("tracing")}
    direct = {name: version for name, version in frozen().items() if name != "opentelemetry-api"}
    assert [name for name, version in direct.items() if version not in ours[name]] == []


def test_the_neuron_extra_is_the_images_sdk_and_passes_our_own_check():
    [release] = [release for release in RELEASES if release.sdk == LAST_SUPPORTED]
    extra = pins(requirements("neuron"))
    assert extra == {name: versions[-1] for name, versions in release.versions.items()}
    assert f"Neuron SDK {LAST_SUPPORTED}" in str(check_packages(extra | frozen()))
    assert f"-sdk{LAST_SUPPORTED}-" in IMAGE.args["BASE_IMAGE"]


def test_the_libnrt_extra_is_the_other_images_sdk_and_passes_our_own_check():
    extra, image = pins(requirements("libnrt")), Dockerfile(ROOT / "deploy/Dockerfile.libnrt")
    assert f"Neuron SDK {RELEASES[-1].sdk}, through libnrt" in str(check_packages(extra, "native"))
    assert f"-sdk{RELEASES[-1].sdk}-" in image.args["BASE_IMAGE"]


@pytest.mark.slow
def test_the_other_images_checks_pass_beside_the_stand_ins(stand_in_sdk, tmp_path):
    image, env = Dockerfile(ROOT / "deploy/Dockerfile.libnrt"), stand_in_sdk.environment(tmp_path)
    _, _, *flags = image.all("RUN")[-1].split()
    binding = re.findall(r'python -c "(.*?)"', image.install)[-1]
    for ended in (
        run_command(*flags, command=CHECK, env=env),
        run_command("-c", binding, command=CHECK[:1], env=env),
    ):
        assert ended.returncode == 0, ended.stderr


def test_the_user_data_is_valid_shell_and_installs_the_driver_that_the_docs_name():
    script = ROOT / "deploy/ecs/user-data.sh"
    subprocess.run(["bash", "-n", script], check=True)
    assert (
        re.search(r"aws-neuronx-dkms-([\d.]+)", script.read_text())[1]
        in (ROOT / "docs/deploy.md").read_text()
    )


@pytest.mark.slow
def test_the_builds_check_exports_with_each_engine():
    assert IMAGE.all("RUN")[-1].startswith('python check_compiler.py --engines "${CHECKED_ENGINES}" &&')
    flags = ["--engines", IMAGE.args["CHECKED_ENGINES"], "--emulate"]
    ended = run_command(*flags, command=CHECK, env=library_env("emulated"))
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.endswith("exported with: library, native\n")
    assert ended.stderr.count("Exported. Serve it") == 2


@pytest.mark.slow
def test_the_builds_check_fails_when_an_export_does():
    ended = run_command("--engines", "library", "--emulate", "--max-total-tokens=64", command=CHECK)
    assert ended.returncode == 1
    assert "failed with: library" in ended.stderr.splitlines()[-1]


@pytest.mark.parametrize("engines", ["", "nativ"])
def test_the_builds_check_never_passes_by_checking_nothing(engines):
    ended = run_command("--engines", engines, command=CHECK)
    assert (ended.returncode, "one or more of library, native" in ended.stderr) == (2, True)
