"""Child processes that have their own process group, die with the launcher and explain their deaths."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.process.child_output import LineParser, Relay
from shard.system.log_text import TRACEBACK
from shard.system.logs import parse_line
from shard.system.progress import REPORTS_VARIABLE
from shard.types import SetupError

STOP_SECONDS = 2.0

# The child's stdin is a pipe that only the launcher holds open. A subshell waits for it to close,
# which even SIGKILL brings about, and then kills the group, grandchildren included. Being a member,
# it also keeps the group's id from being reused. The child itself replaces the shell.
_TETHER = """exec 3<&0 </dev/null
(trap '' TERM INT HUP; read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-"""

# The nearest counter first: this container's, under cgroup v2 or v1, and then the whole host's.
OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")
_MORE_MEMORY = "give the host or the container more memory, or choose a smaller model, batch size or dtype"
_READ_THE_LOG = "the log above has the details; LOG_LEVEL=debug adds more"


class ChildFailed(SetupError):
    def __init__(self, cause: str, fix: str, returncode: int, child: str | None = None) -> None:
        super().__init__(cause, fix)
        self.child = child  # its name, where it failed by itself
        self.returncode = returncode  # negative: the signal that ended it


class Child:
    """A running process. `env` is its whole environment. Leaving the `with` block stops its group."""

    def __init__(
        self,
        name: str,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path | None = None,
        parse: LineParser = parse_line,
        descriptors: Sequence[int] = (),
    ) -> None:
        self.name = name
        self._oom_kills_before = _count_oom_kills()
        self._stopped = False
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, name, *map(str, argv)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**env, "PYTHONUNBUFFERED": "1", REPORTS_VARIABLE: "1"},
            cwd=cwd or _working_folder(),
            pass_fds=descriptors,
            start_new_session=True,
        )
        assert self._process.stdout and self._process.stderr
        self._relay = Relay(name, self._process.stdout, self._process.stderr, parse)
        self.pid = self._process.pid

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def is_suspended(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped it, and nothing has continued it yet."""
        if sys.platform != "linux":
            return False
        try:
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return False

    def expect_requests(self) -> None:
        self._relay.sees_requests = True

    def kill(self) -> None:
        self._signal_group(signal.SIGKILL)

    def wait(self) -> int:
        # Sleeping, unlike waitpid, wakes up for a signal that another thread happened to receive.
        while self.running:
            time.sleep(0.02)
        return self._process.returncode

    def stop(self, timeout: float = STOP_SECONDS) -> bool:
        """SIGTERM, then SIGKILL for what is left of the group. False if the child had to be killed."""
        if self._stopped:
            return True
        try:
            if self.running:
                self._signal_group(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(timeout)
            return not self.running
        finally:
            self.kill()
            self._stopped = True
            assert self._process.stdin
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver, it may never die
                self._process.wait(STOP_SECONDS)
            self._relay.finish(STOP_SECONDS)

    def failure(self) -> ChildFailed:
        """Why a child that has ended did so."""
        self.stop()
        code = self._process.returncode
        subject = f"The {self.name} process"
        if code == -signal.SIGKILL:
            if _count_oom_kills() > self._oom_kills_before:
                return ChildFailed(
                    f"{subject} ran out of memory and the kernel killed it", _MORE_MEMORY, code, self.name
                )
            cause = f"{subject} was killed by SIGKILL, most likely because the host ran out of memory"
            return ChildFailed(cause, _MORE_MEMORY, code, self.name)
        ending = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
        words, _, fix = _without_traceback(self._relay.last_words() or "").partition(". Fix: ")
        return ChildFailed(
            f"{subject} {ending}" + (f": {words}" if words else ""), fix or _READ_THE_LOG, code, self.name
        )

    def _signal_group(self, signum: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signum)


def run_child(name: str, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
    """Runs a child to its end, with `env` added to this process's environment."""
    with Child(name, argv, {**os.environ, **(env or {})}) as child:
        if child.wait() != 0:
            raise child.failure()


def python_module(name: str, *args: str) -> list[str]:
    """The command that runs one of the project's modules, whether or not the project is installed."""
    return [sys.executable, str(Path(__file__).resolve().with_name("child_main.py")), name, *map(str, args)]


def _working_folder() -> str | None:
    """None is ours. That may be a model's folder that has been deleted, and torch cannot load in one."""
    try:
        os.getcwd()
    except FileNotFoundError:
        return "/"
    return None


def _count_oom_kills() -> int:
    for counter in OOM_COUNTERS:
        with contextlib.suppress(OSError):
            for line in Path(counter).read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return 0


def _signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def _without_traceback(text: str) -> str:
    message, found, traceback = text.partition(TRACEBACK)
    if not found:
        return text
    return ": ".join(filter(None, [message.strip(), traceback.strip().rpartition("\n")[2]]))
