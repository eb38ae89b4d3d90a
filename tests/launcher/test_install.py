"""The project as pip installs it, away from the checkout. Its dependencies are borrowed from this Python."""

import re
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from shard.version import STAMP
from tests.support.servers import ROOT, is_gone, launched, run_command, serving, wait_for

pytestmark = pytest.mark.slow

PACKAGES = ("launcher", "neuron_shard", "shard")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", "--no-compile")


def run(*argv, cwd=None):
    done = subprocess.run(list(map(str, argv)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", source.parent, source)
    [wheel] = source.parent.glob("neuron_shard-*-py3-none-any.whl")
    return wheel


def commit_all(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *command, cwd=source)
    return run("git", "rev-parse", "HEAD", cwd=source).strip()


def as_git_url(source):
    commit_all(source)
    return f"git+{source.as_uri()}"


def commit_of(folder):
    """What the copy of the project in the folder says."""
    script = "from shard.version import commit; print(commit())"
    return run(sys.executable, "-ESc", script, cwd=folder).strip()


def install(package, target):
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", target, package)
    return target


def test_a_checkout_and_what_is_built_from_it_know_the_commit(source, tmp_path):
    commit = commit_all(source)
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, source)
    [archive] = tmp_path.glob("*.tar.gz")
    built = [install(source, tmp_path / "from clone"), install(archive, tmp_path / "from archive")]
    (source / "README.md").write_text("Changed")
    later = commit_all(source)

    assert [commit_of(folder) for folder in (*built, source)] == [commit, commit, later]


def test_the_commit_of_a_repository_around_the_code_is_not_taken_for_ours(source, tmp_path):
    shutil.copytree(source / "shard", tmp_path / "shard")
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "shop"\n')
    commit_all(tmp_path)

    copies = (tmp_path, source, install(source, tmp_path / "installed"))
    assert [commit_of(folder) for folder in copies] == ["None"] * 3


def test_a_build_without_a_repository_is_told_its_commit(source, tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_SHARD_BUILD_COMMIT", "c0ffee1")
    assert commit_of(install(source, tmp_path / "installed")) == "c0ffee1"

    monkeypatch.setenv("NEURON_SHARD_BUILD_COMMIT", "main")
    with pytest.raises(AssertionError, match="'main' is not a hash"):
        as_wheel(source)


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_installed_outside_the_checkout_it_serves_and_runs_the_readmes_example(
    package, source, tiny_model, tmp_path
):
    prefix = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", prefix)
    installed = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    # A folder named in a .pth file has its own .pth files left unread, so an editable install stays hidden.
    (installed / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(prefix / "bin/python", "-m", "pip", "install", *OFFLINE, package(source))
    for name in PACKAGES:
        assert files(installed / name) - {Path(STAMP)} == files(source / name)
    assert commit_of(installed) == commit_of(source)
    shutil.rmtree(source)

    flags = ["--model-id", tiny_model(), "--router", "builtin"]
    with serving(
        *flags, command=[prefix / "bin/neuron-shard"], cwd=tmp_path, env={"PYTHONPATH": ""}
    ) as server:
        assert server.generate("Paris", max_new_tokens=3).json()["details"]["generated_tokens"] == 3
        assert str(installed / "launcher/process/child_main.py") in server.child("shard").cmdline()
    assert (
        run_command(
            "download-weights", tiny_model(), command=[prefix / "bin/text-generation-server"]
        ).returncode
        == 0
    )

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    with launched(prefix / "bin/python", "example.py", cwd=tmp_path, env={"PYTHONPATH": ""}) as program:
        assert str(installed) in program.child("launcher.commands.private_server").cmdline()[1]
        program.wait_for_log("The shard is ready")
        family = program.descendants()
        assert program.wait() == 0 and "Paris" in program.output(), program.output()
    wait_for(lambda: all(map(is_gone, family)), "its processes to end", 20)


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
