"""The runtime through libnrt's C API. Cores count from 0 among those that this process holds."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from ctypes import byref, c_void_p
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shard.backends.neuron.failures import CoresStuck
from shard.backends.neuron.native.sdk.libnrt_api import CONSTANTS, Api, NrtError
from shard.backends.neuron.native.sdk.seam import Run
from shard.system import neuron_device

T = TypeVar("T")

_AS_THE_NEFF_SAYS = -1  # the cores that one copy of a NEFF takes
_WAITED_IN_VAIN = {5, 1200}  # what the other cores report when one has failed
_FIX = (
    "status 4 is a lack of device memory: use --few-graphs, lower --max-batch-size or --max-total-tokens, or "
    "raise --num-cores. For any other, read the runtime's lines above."
)


class _Handle:
    """An object of the runtime, which is freed with this one. What it `needs` is freed after it."""

    def __init__(
        self,
        make: Callable[..., None],
        arguments: tuple,
        free: Callable[[c_void_p], None],
        needs: object = None,
    ) -> None:
        self._as_parameter_ = pointer = c_void_p()
        make(*arguments, byref(pointer))
        finalizer = weakref.finalize(self, lambda _: free(pointer), needs)
        finalizer.atexit = False  # a process's end frees its cores, and a call may still be under way


class _Buffer(NamedTuple):
    tensors: list[_Handle]  # one on each core
    dtype: torch.dtype
    sizes: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


class Libnrt:
    name = "libnrt"

    def __init__(self, api: Api, cores: int, patience: float) -> None:
        """`patience` is the seconds that the other cores get to finish a load that has failed on one."""
        self._api, self._cores, self._patience = api, cores, patience
        api.nrt_init(CONSTANTS["NRT_FRAMEWORK_TYPE_NO_FW"], b"", b"")
        # A run with collectives returns only once every core has begun it. The caller takes core 0.
        self._threads = [ThreadPoolExecutor(1, f"core {core}") for core in range(1, cores)]

    def upload(self, shards: Sequence[Tensor]) -> _Buffer:
        def allocate(core: int) -> _Handle:
            arguments = CONSTANTS["NRT_TENSOR_PLACEMENT_DEVICE"], core, shards[0].nbytes, b"tensor"
            tensor = _Handle(self._api.nrt_tensor_allocate, arguments, self._free_tensor)
            self._write(tensor, shards[core])
            return tensor

        return _Buffer(self._on_each_core(allocate), shards[0].dtype, tuple(shards[0].shape))

    def download(self, buffer: _Buffer) -> list[Tensor]:
        def read(core: int) -> Tensor:
            shard = torch.empty(buffer.sizes, dtype=buffer.dtype)
            self._api.nrt_tensor_read(buffer.tensors[core], shard.data_ptr(), 0, buffer.nbytes)
            return shard

        return self._on_each_core(read)

    def write(self, buffer: _Buffer, shards: Sequence[Tensor]) -> None:
        self._on_each_core(lambda core: self._write(buffer.tensors[core], shards[core]))

    def first_rows(self, buffer: _Buffer, count: int) -> _Buffer:
        part = _Buffer([], buffer.dtype, (count, *buffer.sizes[1:]))
        for whole in buffer.tensors:
            arguments = whole, 0, part.nbytes, b"rows"
            part.tensors.append(
                _Handle(self._api.nrt_tensor_allocate_slice, arguments, self._free_tensor, whole)
            )
        return part

    def load(
        self,
        neff: bytes,
        inputs: Sequence[_Buffer],
        outputs: Sequence[_Buffer],
        fed: Sequence[_Buffer],
        returned: Sequence[_Buffer],
    ) -> Run:
        api, cores = self._api, self._cores
        models = self._models(neff)
        sets = [
            (self._set("input", inputs, core), self._set("output", outputs, core)) for core in range(cores)
        ]
        results = [torch.empty(cores, *buffer.sizes, dtype=buffer.dtype) for buffer in returned]
        fed_sizes = [buffer.nbytes for buffer in fed]

        def run(feeds: Sequence[Tensor], cores_read: int) -> list[Tensor]:
            count = cores if cores_read < 0 else cores_read
            if [feed.nbytes if feed.is_contiguous() else None for feed in feeds] != fed_sizes:
                raise ValueError(f"a graph takes contiguous inputs of {fed_sizes} bytes")

            def execute(core: int) -> None:
                for buffer, feed, size in zip(fed, feeds, fed_sizes, strict=True):
                    api.nrt_tensor_write(buffer.tensors[core], feed.data_ptr(), 0, size)
                api.nrt_execute(models[core], *sets[core])
                for buffer, result in zip(returned, results, strict=True) if core < count else ():
                    api.nrt_tensor_read(buffer.tensors[core], result[core].data_ptr(), 0, buffer.nbytes)

            self._on_each_core(execute)
            return [result[:count].flatten(0, 1) for result in results] if count else []

        return run

    def memory_in_use(self) -> int | None:
        return neuron_device.memory_in_use()

    def _models(self, neff: bytes) -> list[_Handle]:
        """Cores wait for each other as they load, with no limit. So each has a thread that may never end."""
        loads: list[Future[_Handle]] = [Future() for _ in range(self._cores)]

        def load(core: int) -> None:
            try:
                loads[core].set_result(self._model(neff, core))
            except Exception as error:
                loads[core].set_exception(error.with_traceback(None))

        for core in range(self._cores):
            threading.Thread(target=load, args=[core], daemon=True).start()
        wait(loads, return_when=FIRST_EXCEPTION)
        if wait(loads, self._patience).not_done:
            failed = next(core for core, each in enumerate(loads) if each.done() and each.exception())
            raise CoresStuck(
                f"It failed on core {failed} [{loads[failed].exception()}], "
                "and the others still wait for that one",
                _FIX,
            )
        outcomes = [each.exception() or each.result() for each in loads]
        loads.clear()
        return _all_or_none(outcomes)

    def _model(self, neff: bytes, core: int) -> _Handle:
        api, placed = self._api, (neff, len(neff), core, _AS_THE_NEFF_SAYS)
        if self._cores == 1:
            return _Handle(api.nrt_load, placed, api.nrt_unload)
        return _Handle(api.nrt_load_collectives, (*placed, core, self._cores), api.nrt_unload)

    def _set(self, prefix: str, buffers: Sequence[_Buffer], core: int) -> _Handle:
        api = self._api
        tensors = _Handle(
            api.nrt_allocate_tensor_set,
            (),
            lambda pointer: api.nrt_destroy_tensor_set(byref(pointer)),
            buffers,
        )
        for number, buffer in enumerate(buffers):
            api.nrt_add_tensor_to_tensor_set(tensors, f"{prefix}{number}".encode(), buffer.tensors[core])
        return tensors

    def _write(self, tensor: _Handle, shard: Tensor) -> None:
        shard = shard.contiguous()
        self._api.nrt_tensor_write(tensor, shard.data_ptr(), 0, shard.nbytes)

    def _free_tensor(self, pointer: c_void_p) -> None:
        self._api.nrt_tensor_free(byref(pointer))

    def _on_each_core(self, work: Callable[[int], T]) -> list[T]:
        """Waits for all of them, also after a failure. The runtime limits how long a run waits."""

        def attempt(core: int) -> T | NrtError:
            try:
                return work(core)
            except NrtError as error:
                return error.with_traceback(None)

        others = [thread.submit(attempt, core) for core, thread in enumerate(self._threads, 1)]
        outcomes: list[T | BaseException] = [attempt(0), *(other.result() for other in others)]
        others.clear()
        statuses = {outcome.status for outcome in outcomes if isinstance(outcome, NrtError)}
        if statuses & _WAITED_IN_VAIN and (causes := statuses - _WAITED_IN_VAIN):
            raise CoresStuck(
                f"It failed on one core with status={min(causes)}, and the others waited in vain", _FIX
            )
        return _all_or_none(outcomes)


def _all_or_none(outcomes: list[T | BaseException]) -> list[T]:
    """After a failure, nothing refers any more to what the other cores have made, so it is freed at once."""
    failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if not failures:
        return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
    try:
        raise failures[0]
    finally:
        outcomes.clear()
        failures.clear()
