"""Seconds from a crash of the HTTP side to the next answer. The target is 10, at the longest back-off too.

python -m tests.benchmarks.restart [builtin|v2|v3 ...]
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from launcher.process.restarts import PAUSES
from tests.support.models import write_tiny_model
from tests.support.servers import HTTP_SIDES, router_for, serving, wait_for
from tests.support.stand_ins import FAST_NEURON_SHARD

RECURSIVE = {"type": "json", "value": {"type": "object", "properties": {"next": {"$ref": "#"}}}}


def answers(server, **parameters):
    with contextlib.suppress(httpx.TransportError):
        return server.generate("Paris", max_new_tokens=1, **parameters).status_code == 200
    return False


def outage(server, side):
    child = server.child("launcher.front" if side == "builtin" else "text-generation-router")
    child.rlimit(psutil.RLIMIT_CORE, (0, 0))
    started = time.monotonic()
    if side == "builtin":
        child.kill()
    else:
        assert not answers(server, grammar=RECURSIVE)
    wait_for(lambda: answers(server), "an answer")
    return time.monotonic() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder), "llama")
        for side in sys.argv[1:] or HTTP_SIDES:
            with serving(
                "--model-id", model, "--router", router_for(side), command=FAST_NEURON_SHARD
            ) as server:
                print(side, *(f"{outage(server, side):.1f}" for _ in PAUSES))
