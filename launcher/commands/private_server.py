"""The process behind a `PrivateServer`. Its arguments are their socket's descriptor and the parent's id."""

import hashlib
import json
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loguru import logger

from launcher.address import Address, PrivateAddress
from launcher.commands.invocation import Invocation
from launcher.commands.launcher_log import redacted
from launcher.commands.serve import Audience, Serving, as_one_shard, serve
from launcher.http_config import HttpConfig
from launcher.limits import MAX_CONNECTIONS, MAX_LINE_CHARACTERS
from launcher.plan.preparation import Plan
from launcher.process.pinned_model import files_in
from launcher.process.private_folder import private_folder
from launcher.process.private_server import Served
from launcher.process.signals import StopSignals
from launcher.settings.flags import Typed
from launcher.settings.front import settle_front
from launcher.settings.private import NAMES
from launcher.settings.resolve import Given, Settings
from shard.artifact.manifest import MANIFEST
from shard.checkpoint.adapter import adapter_files
from shard.system.logs import hide_requests
from shard.types import MAX_PREFILL_TOP_TOKENS, MAX_STOP_STRINGS, SetupError

_PARENT_CHECK_SECONDS = 0.5
_MOST_INPUTS = 2048  # of one request, as on OpenAI's /v1/embeddings
_TELLING = (".safetensors", ".json", ".jinja")
_SAMPLES, _SAMPLE_BYTES = 256, 1024


class _Parent(Audience):
    def __init__(self, channel: socket.socket, settings: Settings, folder: Path) -> None:
        self._channel, self._settings = channel, settings
        self._address = PrivateAddress(path=str(folder / "http"))

    def address(self, serving: Serving) -> Address:
        return self._address

    def suit(self, http: HttpConfig) -> HttpConfig:
        """Lifts the limits that are meant for strangers, unless they were asked for."""
        given = self._settings.given
        return replace(
            http,
            private_socket=self._address.path,
            max_concurrent_requests=max(http.max_concurrent_requests, _MOST_INPUTS),
            max_client_batch_size=_MOST_INPUTS,
            payload_limit=4 * MAX_LINE_CHARACTERS,
            max_stop_sequences=http.max_stop_sequences if "max_stop_sequences" in given else MAX_STOP_STRINGS,
            max_top_n_tokens=http.max_top_n_tokens if "max_top_n_tokens" in given else MAX_PREFILL_TOP_TOKENS,
        )

    def announce(self, address: Address, http: HttpConfig, plan: Plan) -> None:
        config = as_one_shard(plan)
        adapters = [name for name, _ in config.lora_adapters]
        room = config.max_loras if config.adapter_root else 0
        served = Served(
            self._address.path, http.task, config.max_batch_size, identity_of(plan), adapters, room
        )
        _tell(self._channel, served=served)


def identity_of(plan: Plan) -> str:
    """Files count by samples, which are quick to read and the same in a copy on another machine."""
    config, adapters = plan.config, sorted(plan.config.lora_adapters)
    folders = [config.model_dir, *(folder for _, folder in sorted(config.adapter_tokenizers))]
    paths = [path for folder in folders for path in files_in(folder)]
    paths = [path for path in paths if path.suffix in _TELLING and path.name != MANIFEST]
    paths += [path for _, folder in adapters for path in adapter_files(folder)]
    # An artifact sets these where the command does not.
    settled = config.task, config.dtype, config.quantize, config.max_input_tokens, config.max_total_tokens
    digest = hashlib.sha256(ascii((plan.model_sha, settled, [name for name, _ in adapters])).encode())
    for path in paths:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


def main(descriptor: int, parent: int) -> int:
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    with channel.makefile("rb") as messages:
        flags = [Typed(*each) for each in json.loads(messages.readline() or "[]")]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where a parent ignores it, no exit status can be read
    _allow_connections()

    def run(invocation: Invocation) -> int:
        threading.Thread(target=_stop_with_parent, args=(channel, parent), daemon=True).start()
        secrets: list[str] = []
        try:
            settings = invocation.read_settings(flags, NAMES)  # the parent has shown the notes on them
            secrets = settings.secrets
            # Not under TMPDIR, which may be too long for a socket's path.
            with private_folder("/tmp") as folder:
                _make_private(settings, folder)
                serve(settings, invocation.signals, _Parent(channel, settings, folder))
        except SetupError as error:
            _tell(channel, failure=[redacted(text, secrets) for text in (error.cause, error.fix)])
        return 1

    return Invocation([], StopSignals(is_clean_exit=True)).run(run)


def _make_private(settings: Settings, folder: Path) -> None:
    settings.given["shard_uds_path"] = Given(str(folder / "shard"), "--shard-uds-path")
    settings.given["graceful_termination_timeout"] = Given(0.0, "--graceful-termination-timeout")
    if settings.value("adapter_root"):  # the usual record is also that of any server of this model
        settings.given["adapter_record"] = Given(str(folder / "adapters.json"), "--adapter-record")
    settings.single_shard = False
    settle_front(settings)
    if settings.value("log_level") not in ("TRACE", "DEBUG"):
        hide_requests()


def _allow_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < (wanted := 2 * MAX_CONNECTIONS):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


def _stop_with_parent(channel: socket.socket, parent: int) -> None:
    """A process that the parent has forked keeps the socket open, so the parent itself is watched too."""
    channel.settimeout(_PARENT_CHECK_SECONDS)
    while os.getppid() == parent:
        try:
            channel.recv(1)
        except TimeoutError:
            continue
        except OSError:
            pass
        break
    logger.disable("")  # being closed is no news
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _tell(channel: socket.socket, **message: object) -> None:
    with suppress(OSError):  # the parent has gone
        channel.sendall(json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
