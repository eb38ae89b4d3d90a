import json
import re
import subprocess
import sys

import pytest

from shard import __version__
from tests.support.servers import NEURON_SHARD, ROOT, clean_environment, run_command

TGI_SERVER = (sys.executable, "-m", "launcher.tgi_server")


def test_version():
    assert run_command("--version").stdout == f"neuron-shard {__version__}\n"


@pytest.mark.parametrize(
    "command",
    [*((*NEURON_SHARD, name) for name in ("serve", "generate", "batch", "export", "doctor")), TGI_SERVER],
    ids=lambda command: command[-1],
)
def test_every_flag_in_the_help_is_in_the_docs(command):
    done = run_command("--help", command=command)
    flags = set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", done.stdout, re.MULTILINE)) - {"--help"}
    documented = set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs/settings.md").read_text()))
    assert done.returncode == 0
    assert len(flags) > 10
    assert flags - documented == set()


@pytest.mark.parametrize(
    ("argv", "env", "status", "message"),
    [
        ([], {}, 2, "No model was given. Fix: name a hub id, a folder or an s3:// prefix"),
        (["gpt2"], {}, 2, "Unknown command gpt2. Fix: put a command before the model"),
        (["sevre", "gpt2"], {}, 2, "Unknown command sevre. Fix: use serve"),
        (["serve --api-key sesame"], {}, 2, "The command came as one argument"),
        (["--json-output", "0", "--no-such-flag"], {"JSON_OUTPUT": "1"}, 2, "Unknown flag --no-such-flag"),
        (["--port", "https://me:sesame@host/"], {}, 1, "--port https://(hidden)@host/ is not valid"),
        (["s3://me:ses/ame@b/m"], {}, 2, "Unknown command s3://(hidden)@b/m"),
        (["--emulate", "doctor", "gpt2", "serve"], {}, 2, "belong to no flag"),
        (["serve", "--emulate", "doctor"], {}, 2, "The command doctor is not the first argument"),
        (["serve", "--model-id"], {}, 2, "--model-id: expected one argument"),
        (["--model-id", "m", "--num-shard", "2"], {}, 1, "--num-shard 2 is not supported"),
        (["--model-id", "m", "--router", "/no/router"], {}, 1, "/no/router is not an executable file"),
        (["serve"], {"MODEL_ID": "a", "HF_MODEL_ID": "b"}, 1, "MODEL_ID=a conflicts with HF_MODEL_ID=b"),
        (["export", "--model-id", "m"], {}, 2, "--output"),
        (["export", "m", "--output", "s3://b/a"], {}, 2, "--output is a URL, and export writes only to a"),
        (["batch", "m", "-i", "in", "-o", "s3://b/out"], {}, 2, "a path on this machine, not a URL"),
        (["serve", "m", "--adapter-record", "s3://b/r"], {}, 1, "a path on this machine, not a URL"),
    ],
)
def test_a_mistake_is_the_last_line(argv, env, status, message):
    done = run_command(*argv, env=env)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("argv", "env"), [(["--json-output"], {}), ([], {"JSON_OUTPUT": '"True"'})])
def test_even_a_refusal_of_the_settings_is_json(argv, env):
    done = run_command(*argv, "--no-such-flag", env=env)
    [entry] = map(json.loads, done.stdout.splitlines())
    assert (entry["level"], done.stderr) == ("ERROR", "")
    assert "--no-such-flag" in entry["message"]


def test_a_refused_setting_imports_nothing_slow():
    code = "import sys; from launcher.cli import main; main(['--num-shard', '2']); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=clean_environment(), capture_output=True
    )
    imported = set(done.stdout.decode().split())
    assert "launcher.cli" in imported
    assert not imported & {"torch", "transformers", "numpy", "grpc", "fastapi", "huggingface_hub"}
