"""Loads and unloads adapters, one change at a time. A change happens in full or not at all.

A new version goes to the shards, then into the records, and only then to requests. An old one *drains*: it
has lost its name, and the shards hold it until the requests that began with it have ended.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext, suppress

import grpc
from loguru import logger

from launcher.adapters.record import Change, Record
from launcher.adapters.store import NoAdapterError, Store, Version
from launcher.front.core.errors import ApiError
from launcher.front.core.holdings import Holdings
from launcher.front.core.served_model import Adapter, ServedModel
from launcher.limits import MAX_ADAPTER_CHANGES, MAX_ADAPTER_NAME_CHARACTERS, MAX_PATH_CHARACTERS
from launcher.process.children import ChildFailed
from shard.types import SetupError
from shard.wire.client import ShardError

DRAIN_PATIENCE_SECONDS = 30.0  # that a load waits for a place which requests still use
_POLL_SECONDS = 0.02
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: (400, "validation"),
    grpc.StatusCode.RESOURCE_EXHAUSTED: (409, "no_room"),
    grpc.StatusCode.UNAVAILABLE: (503, "adapter"),
}


class AdapterKeeper:
    _holdings: Holdings  # exists while it is running

    def __init__(self, store: Store, model: ServedModel) -> None:
        self._store, self._model = store, model
        setup = store.setup()
        self._record, self._room = Record(setup.record), setup.room
        self._flagged = {each.name: each.src for each in setup.at_start}
        self._draining: list[Adapter] = []
        self._lock, self._changes = asyncio.Lock(), 0
        self._has_retired = asyncio.Event()
        # The changes of the server's last run, until a client changes those names again.
        self._recorded: dict[str, Change] = {}
        if (served := store.served()) is None:
            logger.info(f"Up to {self._room} adapters can be loaded. Changes are kept in {self._record.path}")
            for name, change in self._record.read().items():
                is_flag_newer = name in self._flagged and change.overrides != self._flagged[name]
                if not is_flag_newer:
                    self._recorded[name] = change
            served = [each for each in setup.at_start if each.name not in self._recorded]
        for version in served:
            model.adapters[version.name] = model.open(version)

    @asynccontextmanager
    async def running(self, holdings: Holdings) -> AsyncIterator[None]:
        """It begins once the adapters of the last front, or of the server's last run, are back."""
        self._holdings = holdings
        await self._settle()
        for name, change in self._recorded.items():
            await self._restore(name, change)
        self._store.note_served(_versions(self._model.adapters.values()))
        tidying = asyncio.ensure_future(self._free_drained())
        try:
            yield
        finally:
            tidying.cancel()

    async def load(self, name: str, src: str, replaces: bool) -> None:
        """Raises ApiError."""
        self._check_spelling(name, src)
        async with self._turn():
            # SageMaker and start-up scripts load again what a restart has brought back.
            if name in self._model.adapters and not replaces and not self._has_restored(name, src):
                raise refused(
                    f"The adapter `{name}` has already been loaded. To replace it, set `load_inplace` to "
                    "true, or POST `src` to /adapters/NAME/update"
                )
            try:
                await self._load(name, src)
            except ApiError as error:  # SageMaker calls for its users, who see the log
                logger.warning(repr(str(error)))
                raise
            self._recorded.pop(name, None)
            logger.info(f"Loaded the adapter {name!r}")

    async def unload(self, name: str) -> None:
        """Raises ApiError."""
        _check_name(name)
        async with self._turn():
            if name not in self._model.adapters and not await asyncio.to_thread(self._is_recorded, name):
                raise not_loaded(name)
            flagged = self._flagged.get(name)
            await self._commit(name, None, Change(overrides=flagged) if flagged else None)
            self._recorded.pop(name, None)
            logger.info(f"Unloaded the adapter {name!r}")

    def _is_recorded(self, name: str) -> bool:
        """As one is that did not come back at the start, and would at the next."""
        with suppress(SetupError):
            return bool(self._record.read().get(name, Change()).src)
        return False

    def _has_restored(self, name: str, src: str) -> bool:
        return name in self._recorded and self._recorded[name].src == src

    def _check_spelling(self, name: str, src: str) -> None:
        _check_name(name)
        if self._model.means_base(name):
            raise refused(f"`{name}` is a name of the base model: give the adapter another")
        if not 0 < len(src) <= MAX_PATH_CHARACTERS or not src.isprintable():
            raise refused(f"An adapter's path must have 1 to {MAX_PATH_CHARACTERS} printable characters")

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        if self._changes >= MAX_ADAPTER_CHANGES:
            raise ApiError(429, "overloaded", f"{self._changes} changes of adapters are waiting: try later")
        self._changes += 1
        try:
            async with self._lock:
                try:
                    yield
                finally:
                    await self._settle()
        finally:
            self._changes -= 1

    async def _restore(self, name: str, change: Change) -> None:
        """One that cannot come back as it was stays in the record, since its storage may only be late."""
        if change.src is None:
            if name in self._flagged:
                logger.warning(f"{name!r} of --lora-adapters stays unloaded, as {self._record.path} says")
            return
        try:
            self._check_spelling(name, change.src)
            async with self._turn():
                await self._load(name, change.src, change.sha256)
            logger.info(f"Loaded the adapter {name!r} again")
        except ApiError as error:
            logger.warning(f"Requests for the adapter {name!r} are refused until it is loaded again. {error}")

    async def _load(self, name: str, src: str, recorded: str | None = None) -> None:
        old, is_full = self._model.adapters.get(name), len(self._model.adapters) >= self._room
        if is_full and not old:
            raise _no_room(self._room, "unload one, or start the server with a higher --max-loras")
        new = await self._take_in(name, src)
        change = Change(src=src, sha256=new.version.sha256, overrides=self._flagged.get(name))
        if recorded not in (None, change.sha256):
            raise refused(f"The files in {src} have changed since it was loaded")
        # With no place to spare, the name's new requests wait while its old version makes way.
        leaving = old if is_full else None
        with self._model.pausing(name) if leaving else nullcontext():
            try:
                await self._wait_for_place(leaving)
                if failure := await self._hold([*self._in_use(leaving), new], is_settled=False):
                    raise _shards_refusal(new.version, failure)
                await self._commit(name, new, change)
            except ApiError:
                if leaving:
                    await self._settle()
                raise

    async def _take_in(self, name: str, src: str) -> Adapter:
        try:
            return await asyncio.to_thread(lambda: self._model.open(self._store.take_in(name, src)))
        except NoAdapterError as error:
            raise _not_taken(404, "adapter_not_found", name, src, error) from error
        except (ChildFailed, OSError) as error:
            logger.error(f"Checking the adapter {name!r} failed: {error}")
            raise _not_taken(500, "adapter", name, src, "Its check failed, and the log says why") from error
        except SetupError as error:
            raise _not_taken(400, "validation", name, src, error) from error

    async def _wait_for_place(self, leaving: Adapter | None) -> None:
        deadline = time.monotonic() + DRAIN_PATIENCE_SECONDS
        while len(self._in_use(leaving)) >= self._room:
            if time.monotonic() > deadline:
                raise _no_room(self._room, "running requests still use the one that is to go, so try again")
            await asyncio.sleep(_POLL_SECONDS)

    def _in_use(self, leaving: Adapter | None = None) -> list[Adapter]:
        named = [each for each in self._model.adapters.values() if each is not leaving or each.users]
        return named + [each for each in self._draining if each.users]

    async def _commit(self, name: str, new: Adapter | None, change: Change | None) -> None:
        before = self._model.adapters
        after = before | {name: new} if new else {key: each for key, each in before.items() if key != name}
        try:
            await asyncio.to_thread(self._store.note_served, _versions(after.values()))
            await asyncio.to_thread(self._record.note, name, change)
        except (SetupError, OSError) as error:
            logger.error(f"A change to the adapter {name!r} was undone: {error}")
            with suppress(OSError):
                await asyncio.to_thread(self._store.note_served, _versions(before.values()))
            raise ApiError(500, "adapter", "The change cannot be recorded, and the log says why") from error
        self._model.adapters = after
        if name in before:
            self._draining.append(before[name])
            self._has_retired.set()

    async def _hold(self, adapters: list[Adapter], is_settled: bool) -> ShardError | None:
        files = [each.version.files for each in adapters]
        return await asyncio.to_thread(self._holdings.hold, files, is_settled)

    async def _settle(self) -> None:
        """Leaves the shards and the store with just what is in use, which also undoes half a change."""
        self._draining = [each for each in self._draining if each.users]
        in_use = self._in_use()
        if failure := await self._hold(in_use, is_settled=True):
            logger.warning(f"A replica does not hold the adapters yet: {failure}")
        await asyncio.to_thread(self._store.keep_only, _versions(in_use))

    async def _free_drained(self) -> None:
        while await self._has_retired.wait():
            if not self._draining:
                self._has_retired.clear()
            elif all(each.users for each in self._draining):
                await asyncio.sleep(_POLL_SECONDS)
            else:
                async with self._lock:
                    await self._settle()


def refused(cause: str) -> ApiError:
    """With vLLM's and SageMaker's status, where our other routes have TGI's."""
    return ApiError(400, "validation", cause)


def not_loaded(name: str) -> ApiError:
    return ApiError(
        404,
        "adapter_not_found",
        f"The adapter `{name}` cannot be found: /v1/models lists the loaded ones",
    )


def _check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_ADAPTER_NAME_CHARACTERS or not name.isprintable() or name != name.strip():
        raise refused(
            f"An adapter's name must have 1 to {MAX_ADAPTER_NAME_CHARACTERS} printable characters, "
            "with no space at either end"
        )


def _no_room(room: int, advice: str) -> ApiError:
    return ApiError(409, "no_room", f"All {room} places of --max-loras are taken: {advice}")


def _not_taken(status: int, kind: str, name: str, src: str, why: object) -> ApiError:
    return ApiError(status, kind, f"The adapter `{name}` in {src} cannot be loaded. {why}")


def _shards_refusal(version: Version, failure: ShardError) -> ApiError:
    why = str(failure).replace(version.files.folder, version.src)
    return _not_taken(*_STATUSES.get(failure.code, (500, "adapter")), version.name, version.src, why)


def _versions(adapters: Iterable[Adapter]) -> list[Version]:
    return [each.version for each in adapters]
