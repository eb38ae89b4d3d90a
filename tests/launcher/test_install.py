"""The project as pip installs it, away from the checkout. Its dependencies are borrowed from this Python."""

import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.servers import ROOT, run_command, serving

pytestmark = pytest.mark.slow

PACKAGES = ("launcher", "shard")


def run(*argv, cwd=None):
    done = subprocess.run(list(map(str, argv)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", source.parent, source)
    [wheel] = source.parent.glob("neuron_shard-*-py3-none-any.whl")
    return wheel


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_installed_outside_the_checkout_it_serves(package, source, tiny_model, tmp_path):
    prefix = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", prefix)
    installed = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    # A folder named in a .pth file has its own .pth files left unread, so an editable install stays hidden.
    (installed / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", "--no-compile"]
    run(prefix / "bin/python", "-m", "pip", "install", *offline, package(source))
    for name in PACKAGES:
        assert files(installed / name) == files(source / name)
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


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
