"""Runs a command on a pseudo-terminal, and works out what a person would see there."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
from typing import NamedTuple

from tests.support.servers import ROOT, clean_environment

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Session(NamedTuple):
    status: int
    stdout: str
    written: str  # all that came on stderr, without its colours

    @property
    def bars(self):
        return [part for part in re.split(r"[\r\n]", self.written) if " so far" in part]

    @property
    def screen(self):
        """The lines that are left, once each carriage return has gone back over its line."""
        lines = []
        for line in self.written.split("\n"):
            seen = ""
            for part in line.split("\r"):
                seen = part + seen[len(part) :]
            lines.append(seen.rstrip())
        return list(filter(None, lines))


def on_terminal(argv, env=None, columns=100):
    """stderr is the terminal, and stdout a pipe."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = {**clean_environment(), "TERM": "xterm", **(env or {})}
    written = b""
    with subprocess.Popen(argv, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            while block := os.read(ours, 65536):
                written += block
        os.close(ours)
        stdout = process.stdout.read().decode()
    return Session(process.returncode, stdout, _COLOUR.sub("", written.decode()))
