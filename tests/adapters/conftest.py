import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import pytest

from launcher.adapters import check, store
from launcher.adapters.opening import open_store
from launcher.plan.preparation import prepare
from launcher.process.pinned_model import PinnedModel
from launcher.settings.front import settle_front
from shard.backends.load import load_backend
from tests.support.adapters import three_adapters
from tests.support.fronts import running_front
from tests.support.settings import settings_of
from tests.support.shards import make_engine, serving_engine


@pytest.fixture
def root(tiny_model, tmp_path):
    """It has the folders everywhere, attention and uneven, of rank 8, 4 and 5."""
    for name, folder in three_adapters(tiny_model()):
        shutil.copytree(folder, tmp_path / "root" / name)
    return tmp_path / "root"


@contextmanager
def _check_here(name, argv, env):
    """In place of the child process, which takes a second to start."""
    check.check(*argv[-4:])
    yield SimpleNamespace(running=False, wait=lambda: 0)


@pytest.fixture
def serve(tiny_model, root, tmp_path, monkeypatch):
    """`serve(*flags)` is a whole server in this process. Another call stops it, and starts the next."""
    monkeypatch.setattr(store, "Child", _check_here)
    monkeypatch.setattr(store, "_POLL_SECONDS", 0)
    with ExitStack() as stack:

        def start(*flags, model=None, load=load_backend):
            stack.close()
            shape = ("--dtype", "float32", "--max-total-tokens", 128, "--block-size", 4)
            argv = ("--model-id", model or tiny_model(), "--adapter-root", root, *shape, *flags)
            settle_front(settings := settings_of(*map(str, argv)))
            options, folder = settings.options(), Path(mkdtemp(dir=tmp_path))
            plan = prepare(options)
            config = stack.enter_context(PinnedModel(plan.config, folder, reloads=False)).config
            http = {
                "adapter_store": open_store(folder, options, plan, config),
                "api_key": options.asked("api_key"),
            }
            fields = asdict(plan.config)
            engine, backend = make_engine(fields.pop("model_dir"), load, **fields)
            socket_path = stack.enter_context(serving_engine(engine, adapter_root=str(root)))
            client = stack.enter_context(running_front(socket_path, config.model_dir, **http))
            client.engine, client.backend, client.store = engine, backend, Path(http["adapter_store"])
            client.socket_path = socket_path
            return client

        yield start
