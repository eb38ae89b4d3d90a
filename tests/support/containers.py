"""What a container engine would do with the Dockerfiles, short of building them.

A command runs as PID 1 of its own namespaces, with a private network and a private /opt/ml.
"""

import contextlib
import fcntl
import functools
import json
import os
import shlex
import socket
import struct
import subprocess
import sys
from pathlib import Path

_NAMESPACES = ("--user", "--pid", "--net", "--mount")
_UNSHARE = ("unshare", *_NAMESPACES, "--map-root-user", "--mount-proc", "--fork", "--kill-child")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
# Everything that asks gets its answer from inside the container's network, as SageMaker's agent does.
_CLIENT = """
import http.client, json, sys
port, method, route, body = json.loads(sys.argv[1])
connection = http.client.HTTPConnection("127.0.0.1", port)
connection.request(method, route, body, {"Content-Type": "application/json"})
reply = connection.getresponse()
print(json.dumps([reply.status, reply.read().decode()]))
"""


class Dockerfile:
    def __init__(self, path):
        lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
        joined = "\n".join(lines).replace("\\\n", " ")
        self.instructions = [tuple(line.split(None, 1)) for line in joined.splitlines() if line.strip()]

    def all(self, keyword):
        return [rest for word, rest in self.instructions if word == keyword]

    @property
    def env(self):
        return dict(pair.split("=", 1) for rest in self.all("ENV") for pair in shlex.split(rest))

    @property
    def args(self):
        return dict(rest.split("=", 1) for rest in self.all("ARG"))

    @property
    def install(self):
        """The command that installs the project."""
        [command] = [rest for rest in self.all("RUN") if "./source" in rest]
        return command

    @property
    def entrypoint(self):
        return json.loads(self.all("ENTRYPOINT")[-1])


@functools.cache
def why_no_containers():
    """None where this machine lets a test make namespaces."""
    if any(str(Path(path).resolve()).startswith("/opt/") for path in (sys.executable, sys.prefix, __file__)):
        return "a private /opt would hide this Python or this checkout"
    try:
        subprocess.run([*in_container(), "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "needs unshare and unprivileged user namespaces"
    return None


def in_container(model_data=""):
    """The words to put before a command. `model_data` becomes /opt/ml/model, read-only."""
    return [*_UNSHARE, sys.executable, "-I", __file__, str(model_data)]


def inside(first_process, *argv, env=None):
    """Runs a command in the network of a container, given its first process."""
    enter = ["nsenter", "--target", str(first_process.pid), "--user", "--net", "--preserve-credentials"]
    return subprocess.run([*enter, *argv], env=env, capture_output=True, text=True, timeout=240)


def request(first_process, port, route, body=None):
    """The status and the text of the reply."""
    asked = json.dumps([port, "POST" if body else "GET", route, body and json.dumps(body)])
    answer = inside(first_process, sys.executable, "-c", _CLIENT, asked)
    assert answer.returncode == 0, answer.stderr
    return tuple(json.loads(answer.stdout))


def _furnish(model_data):
    with contextlib.closing(socket.socket()) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    subprocess.run(["mount", "-n", "-t", "tmpfs", "tmpfs", "/opt"], check=True)
    os.makedirs("/opt/ml/model")
    if model_data:
        subprocess.run(["mount", "-n", "-t", "tmpfs", "tmpfs", "/opt/ml/model"], check=True)
        subprocess.run(["cp", "-r", f"{model_data}/.", "/opt/ml/model"], check=True)
        subprocess.run(["mount", "-n", "-o", "remount,bind,ro", "/opt/ml/model"], check=True)


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("This mounts over /opt, so it runs only in namespaces of its own.")
    _furnish(sys.argv[1])
    os.execvp(sys.argv[2], sys.argv[2:])
