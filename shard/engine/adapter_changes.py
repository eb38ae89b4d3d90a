"""Loads and drops adapters while the engine serves. Files are read beside its steps."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from shard.backends.base import Adapting, Writes
from shard.engine.engine import Engine
from shard.system.memory import return_freed_memory
from shard.types import AdapterError, AdapterFiles, CapacityError, LimitError, SetupError

# A request that its client has given up leaves within a step.
PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.01


class AdapterChanges:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._adapters = engine, engine.adapters
        self._lock = threading.Lock()
        self._latest = 0

    def hold(self, wanted: Sequence[AdapterFiles], order: int) -> None:
        """Drops the others and loads those that it lacks. One that a request still names stays for now."""
        if (backend := self._engine.adapting) is None:
            raise LimitError("This shard's engine cannot change its adapters")
        # OpenMP keeps a team for each thread that has used torch, and idle teams slow the device's down.
        with self._lock, ThreadPoolExecutor(1, "adapters") as thread:
            if order >= self._latest:  # a frozen shard wakes up to calls that were given up
                self._latest = order
                thread.submit(self._change, backend, wanted).result()

    def _change(self, backend: Adapting, wanted: Sequence[AdapterFiles]) -> None:
        deadline, before = time.monotonic() + PATIENCE_SECONDS, set(self._adapters.by_name)
        for name in before - {each.name for each in wanted}:
            place = self._adapters.by_name[name].place
            while not self._engine.drop_adapter(name) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if name not in self._adapters.by_name:
                self._write(backend.vacate(place))
        for files in wanted:
            if files.name not in self._adapters.by_name:
                self._load(backend, files)
        if before != self._adapters.by_name.keys():
            return_freed_memory()

    def _load(self, backend: Adapting, files: AdapterFiles) -> None:
        room, taken = self._engine.capabilities.adapter_room, {each.place for each in self._adapters}
        if not (place := next((place for place in range(1, room + 1) if place not in taken), 0)):
            raise CapacityError(f"Adapters that are loaded or in use take all {room} places of --max-loras")
        try:
            vocabulary = self._adapters.vocabulary_in(files.tokenizer_dir)
            writes = backend.read_adapter(place, files.folder)
        except SetupError as error:
            raise AdapterError(str(error)) from error
        self._write(writes)
        self._adapters.add(files.name, place, vocabulary)

    def _write(self, writes: Writes) -> None:
        """One at a time, so that steps come between them."""
        for write in writes:
            self._engine.device.submit("writing an adapter", write).result()
