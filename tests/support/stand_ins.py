"""The real launcher and shard over a back end that needs no torch, with faults on demand.

`python -m tests.support.stand_ins ARGS` is `neuron-shard ARGS`. STAND_IN_FAULT names one of FAULTS,
`stalled download`, `short patience`, `short loads` or `bug`. A fault in a decode step strikes at the first
request. While a file `refuse` or `hang` is beside the socket, no shard loads. With STAND_IN_APPENDS set, the
back end allows every feature of the scheduler.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from shard.types import SetupError

FAST_NEURON_SHARD = (sys.executable, "-m", __spec__.name)
FAST_TGI_SERVER = (*FAST_NEURON_SHARD, "tgi-server")  # `text-generation-server`, likewise
FOR_EVER = 3600


def _hold_the_interpreter():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("holding the interpreter", flush=True)
    ctypes.PyDLL(None).sleep(FOR_EVER)


def _sleep():
    print("sleeping", flush=True)
    time.sleep(FOR_EVER)


def _pause():
    """Until the test makes the file `resume` beside the socket."""
    print("paused", flush=True)
    while not Path(os.environ["SHARD_UDS_PATH"]).with_name("resume").exists():
        time.sleep(0.02)


def _refuse():
    raise SetupError("The manifest differs:\n  dtype: float16\n  cores: 2", "export the model again")


def _fail():
    raise RuntimeError("NRT_EXEC_HW_ERR")


def _chatter():
    for stream in (sys.stdout, sys.stderr):
        stream.write(("x" * 99 + "\n") * 50_000 + "y" * 5_000_000 + "\n")
        stream.flush()


def _leave_processes():
    subprocess.Popen(["sleep", str(FOR_EVER)])
    subprocess.run(["sh", "-c", f"sleep {FOR_EVER + 1} &"])  # an orphan


FAULTS = {
    "slow load": ("load", _sleep),
    "deaf load": ("load", _hold_the_interpreter),
    "paused load": ("load", _pause),
    "paused reload": ("reload", _pause),
    "refusal": ("load", _refuse),
    "grandchildren": ("load", _leave_processes),
    "pause": ("decode", _pause),
    "stuck": ("decode", _sleep),
    "stuck holding the interpreter": ("decode", _hold_the_interpreter),
    "device error": ("decode", _fail),
    "chatty": ("decode", _chatter),
}


def _run_shard(config_json):
    from shard.config import ShardConfig
    from shard.main import main
    from tests.support.backends import AppendingBackend, FakeBackend

    config = ShardConfig.from_json(config_json)
    when, fault = FAULTS.get(os.environ.get("STAND_IN_FAULT"), (None, None))
    pending = [fault] if when == "decode" else []

    class Backend(FakeBackend):
        def decode(self, spans):
            if pending and os.path.exists(config.socket_path):  # so not in the start-up check
                pending.pop()()
            return super().decode(spans)

    def load(config):
        has_loaded = Path(f"{config.socket_path}.loaded")
        if when == "load" or (when == "reload" and has_loaded.exists()):
            fault()
        if when == "reload":
            has_loaded.touch()
        if Path(config.socket_path).with_name("refuse").exists():
            _refuse()
        if Path(config.socket_path).with_name("hang").exists():
            _hold_the_interpreter()
        if os.environ.get("STAND_IN_APPENDS"):
            backend = AppendingBackend(config, adapters=tuple(name for name, _ in config.lora_adapters))
            backend.calls = deque(maxlen=0)  # a record of them would look like a leak
            return backend
        return Backend(config)

    main(config, load)


def _stalled_download(options):
    with ThreadPoolExecutor() as pool:  # as the hub library does: an exception waits for the threads
        pool.submit(_sleep).result()


def _bug(options):
    raise ValueError(f"Illegal header value: Bearer {options.token}")


def _run_launcher():
    from launcher import cli, tgi_server
    from launcher.plan import preparation
    from launcher.process import replicas, restarts, shard_process, signals, supervisor

    def change(module, **values):
        mock.patch.multiple(module, **values).start()  # which fails if a name has moved

    change(shard_process, python_module=lambda _, config_json: [*FAST_NEURON_SHARD, "shard", config_json])
    match os.environ.get("STAND_IN_FAULT"):
        case "stalled download":
            change(preparation, prepare=_stalled_download)
            change(signals, UNWIND_SECONDS=0.5)
        case "bug":
            change(preparation, prepare=_bug)
        case "deaf load":
            change(supervisor, SHARD_STOP_SECONDS=0.5)
        case "short patience":
            change(restarts, MOST_RESTARTS=2, PAUSES=(0.0,), SUSPENDED_SECONDS=0.2)
            change(replicas, PAUSES=(0.1,))
        case "short loads":
            change(replicas, LEAST_LOAD_SECONDS=0.0, LOAD_ALLOWANCE=3)
    sys.exit(tgi_server.main(sys.argv[2:]) if sys.argv[1:2] == ["tgi-server"] else cli.main())


if __name__ == "__main__":
    if sys.argv[1:2] == ["shard"]:
        _run_shard(sys.argv[2])
    else:
        _run_launcher()
