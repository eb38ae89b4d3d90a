"""What `lora_request` asks for: an adapter that was loaded with the model, or a folder that is loaded now."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from neuron_shard._session import Session, refusal
from neuron_shard.errors import InputError

NameOf = Callable[[Any, int], str | None]  # from an input's `lora_request` and its number


class Adapters:
    """Where room is short, the folder that has gone unused for longest makes way."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._from_the_start = session.served.adapters
        self._folders: dict[str, str] = {}  # by name, and the last to be used comes last
        self._calls: Counter[str] = Counter()  # under way, by the names that they use
        self._loading, self._counting = threading.Lock(), threading.RLock()

    @contextmanager
    def for_call(self) -> Iterator[NameOf]:
        """Until the block ends, each name that it was given keeps its weights."""
        held: set[tuple[str, str | None]] = set()

        def name_of(request: Any, number: int) -> str | None:
            if request is None:
                return None
            name, path = getattr(request, "lora_name", request), getattr(request, "lora_path", None)
            if not isinstance(name, str):
                raise refusal(number, "`lora_request` must be a LoRARequest, or a name in `lora_adapters`")
            if (name, path) not in held:
                with self._loading:
                    try:
                        self._provide(name, path and os.path.abspath(os.path.expanduser(path)))
                    except InputError as error:
                        raise refusal(number, str(error)) from None
                    with self._counting:
                        held.add((name, path))
                        self._calls[name] += 1
            return name

        try:
            yield name_of
        finally:
            with self._counting:  # not `_loading`, as the collector may end a stream in the middle of a load
                self._calls.subtract(name for name, _ in held)

    def _loaded(self) -> list[str]:
        return [model["id"] for model in self._session.get("/v1/models")["data"] if "parent" in model]

    def _provide(self, name: str, folder: str | None) -> None:
        if name in self._from_the_start:
            if folder:
                raise InputError(f"{name!r} is in `lora_adapters`: give its name alone, or choose another")
        elif folder and self._folders.get(name) != folder:
            self._load(name, folder)
        elif name in self._folders:
            self._folders[name] = self._folders.pop(name)
        elif name not in (loaded := self._loaded()):  # with no adapters, any name would get the base model
            fix = f"choose one of {', '.join(loaded)}" if loaded else "pass a LoRARequest"
            raise InputError(f"the adapter {name!r} is not loaded: {fix}")

    def _load(self, name: str, folder: str) -> None:
        if not (room := self._session.served.adapter_room):
            raise InputError("a LoRARequest needs room for its adapter: pass `enable_lora=True` to LLM")
        if self._calls[name]:
            raise InputError(f"{name!r} is in use for another folder: give each folder its own name")
        # An interrupted change still goes on to its end, so the server is asked what it holds.
        loaded = self._loaded()
        self._folders = {each: at for each, at in self._folders.items() if each in loaded and each != name}
        if name not in loaded and len(loaded) >= room:
            others = [each for each in loaded if each not in (*self._from_the_start, *self._folders)]
            if not (idle := [each for each in (*others, *self._folders) if not self._calls[each]]):
                raise InputError(f"all {room} places of `max_loras` are in use: raise it, or split the call")
            self._folders.pop(idle[0], None)
            self._session.post("/v1/unload_lora_adapter", {"lora_name": idle[0]})
        body = {"lora_name": name, "lora_path": folder, "load_inplace": True}
        self._session.post("/v1/load_lora_adapter", body)
        self._folders[name] = folder
