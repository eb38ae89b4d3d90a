"""A program for an empty network namespace: a front with a scripted model, and Codex CLI as its user.

Codex has many features that call its maker. They are turned off, and no other host can be reached from here.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

from tests.support.fronts import running_front
from tests.support.shards import scripted_shard

LONGEST_PROMPT = 60_000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_CONFIG = """
model_provider = "neuron-shard"
check_for_update_on_startup = false
allow_login_shell = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}

[features]
apps = false
daemon_auto_start = false
plugins = false
remote_plugin = false
shell_snapshot = false

[model_providers.neuron-shard]
name = "neuron-shard"
base_url = "{url}"
stream_max_retries = 0
"""


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "another host might be reached from here"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def main(codex, model, folder):
    """Reads Codex's arguments for each run and the model's replies in turn. Prints the events and prompts."""
    plan, prompts = json.load(sys.stdin), []
    home, work = Path(folder, "home"), Path(folder, "work")
    for each in (home, work):
        each.mkdir(exist_ok=True)

    @lru_cache
    def script(prompt):
        prompts.append(prompt)
        return plan["replies"][len(prompts) - 1]

    def run(arguments):
        ended = subprocess.run(
            [codex, "exec", "--skip-git-repo-check", "--json", "--sandbox", "workspace-write", *arguments],
            cwd=work,
            env={"HOME": str(home), "CODEX_HOME": str(home), "PATH": "/usr/bin:/bin"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=300,
        )
        return [*map(json.loads, ended.stdout.splitlines())]

    raise_loopback()
    sizes = {"max_input_tokens": LONGEST_PROMPT, "max_total_tokens": LONGEST_PROMPT + 1000}
    with (
        scripted_shard(Path(model), script, **sizes) as path,
        running_front(path, model) as client,
    ):
        (home / "config.toml").write_text(_CONFIG.format(url=client.base_url.join("/v1")))
        print(json.dumps([[*map(run, plan["runs"])], prompts]))


if __name__ == "__main__":
    main(*sys.argv[1:])
