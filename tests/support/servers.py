"""`neuron-shard` as a real process, on a free loopback port and with a private socket."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from launcher.settings.table import TABLE
from tests.support.peers import ROUTER_V2, ROUTER_V3, peer

ROOT = Path(__file__).parents[2]
NEURON_SHARD = (sys.executable, "-m", "launcher")
DEADLINE = 240
HTTP_SIDES = ("builtin", "v2", "v3")
_SETTINGS = {name for row in TABLE for name in row.variables + row.fallbacks} - {"HF_HUB_CACHE"}


def clean_environment(**variables):
    """This process's environment, without any setting that the developer's shell happens to have."""
    env = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
    # TGI's router embeds Python, and may have been built against this one.
    libraries = [env.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
    env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    return {**env, **{name: str(value) for name, value in variables.items()}}


def router_for(side):
    """The value of --router for one of HTTP_SIDES. Skips the test where that router is absent."""
    return side if side == "builtin" else peer({"v2": ROUTER_V2, "v3": ROUTER_V3}[side])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, deadline=DEADLINE):
    """Polls until `condition()` is true, and returns its value."""
    give_up = time.monotonic() + deadline
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


def is_gone(process):
    """Whether a psutil process has ended, whoever is yet to reap it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _runs(process, marker):
    with contextlib.suppress(psutil.Error):
        command = process.cmdline()
        return marker in " ".join(command) and command[0] != "/bin/sh"
    return False


class Server:
    def __init__(self, argv, folder, env, cwd):
        self.folder = folder
        self.socket_path = str(folder / "shard-0")
        self.failure_file = folder / "failure"
        self.url = None
        self._log = folder / "log"
        private = {"SHARD_UDS_PATH": folder / "shard", "NEURON_SHARD_FAILURE_FILE": self.failure_file}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in argv],
                env=clean_environment(**{**private, **env}),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def output(self):
        """All that it has written so far, on stdout and stderr."""
        return self._log.read_text(errors="replace")

    def last_line(self):
        return self.output().splitlines()[-1]

    def wait_for_log(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.output())
            assert match or not has_ended, f"it ended without logging {pattern}:\n{self.output()}"
            return match

        return wait_for(found, lambda: f"{pattern} in:\n{self.output()}")

    def wait_until_ready(self):
        url = self.wait_for_log(r"curl '?(http://\S+)/(?:generate|invocations).*\n|Ready on /.*\n")[1]
        self.url = url
        return self

    def wait(self):
        """Its exit status."""
        wait_for(lambda: self.process.poll() is not None, lambda: f"its end:\n{self.output()}")
        return self.process.returncode

    def child(self, word):
        """The psutil process of the child that has `word` in its command: shard, launcher.front or router."""

        def find():
            for child in psutil.Process(self.process.pid).children():
                with contextlib.suppress(psutil.Error):
                    command = child.cmdline()
                    if (
                        command
                        and command[0] != "/bin/sh"
                        and (word in command or word in Path(command[0]).name)
                    ):
                        return child
            return None

        return wait_for(find, lambda: f"a child with {word}:\n{self.output()}")

    def replica(self, number):
        """The psutil process of a replica that has started."""
        marker = f'{self.folder}/shard-{number}"'
        [child] = [each for each in psutil.Process(self.process.pid).children() if _runs(each, marker)]
        return child

    def get(self, route):
        return httpx.get(self.url + route, timeout=DEADLINE, trust_env=False)

    def post(self, route, body, **options):
        return httpx.post(self.url + route, json=body, timeout=DEADLINE, trust_env=False, **options)

    def generate(self, prompt, **parameters):
        return self.post("/generate", {"inputs": prompt, "parameters": {"details": True, **parameters}})

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def json_lines(self):
        return [json.loads(line) for line in self.output().splitlines()]


@contextlib.contextmanager
def launched(*argv, env=None, cwd=ROOT):
    """Any command, started and not waited for. It is stopped at the end of the block."""
    with tempfile.TemporaryDirectory(prefix="ns-", dir="/tmp") as folder:
        server = Server(argv, Path(folder), env or {}, cwd)
        try:
            yield server
        finally:
            server.process.send_signal(signal.SIGTERM)
            try:
                server.process.wait(40)
            finally:
                server.process.kill()
                server.process.wait()


@contextlib.contextmanager
def serving(*flags, env=None, command=NEURON_SHARD, cwd=ROOT):
    """`neuron-shard serve FLAGS`, once it is ready. With `--router none`, `.url` is None."""
    with launched(*command, "serve", *flags, env={"PORT": 0, **(env or {})}, cwd=cwd) as server:
        yield server.wait_until_ready()


def run_command(*argv, env=None, command=NEURON_SHARD):
    """`neuron-shard ARGV` to its end, as a CompletedProcess with text output."""
    with tempfile.TemporaryDirectory(prefix="ns-", dir="/tmp") as folder:
        private = {"SHARD_UDS_PATH": f"{folder}/shard", "NEURON_SHARD_FAILURE_FILE": f"{folder}/failure"}
        return subprocess.run(
            [*command, *map(str, argv)],
            env=clean_environment(**{**private, **(env or {})}),
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
