"""Which tensors a weight file holds, from its header alone and without torch."""

import collections
import json
import math
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from safetensors import SafetensorError, safe_open

from shard.system.files import read_bytes, some
from shard.types import SetupError

FLOATS = ("F64", "F32", "F16", "BF16")
ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "U8": 1}
_COPY_AGAIN = "download or copy it again, and check that the disk is not full."
_USUAL_HEADER, _LARGEST_HEADER = 1 << 16, 100_000_000  # bytes; the second is safetensors' own limit
_STORAGES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


class Tensor(NamedTuple):
    dtype: str  # as safetensors spells it; "meta" for a tensor that has no data
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Place(NamedTuple):
    """Where a tensor's bytes are."""

    path: Path
    start: int
    length: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


def read_header(path: Path) -> dict[str, Tensor]:
    """A file of the split format holds one bare tensor, which gets the name ""."""
    tensors = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    if hollow := [name or path.name for name, tensor in tensors.items() if tensor.dtype == "meta"]:
        raise SetupError(
            f"{path} holds meta tensors, which have a shape and no data: {some(hollow)}",
            "it was saved while offloaded. Use the original safetensors, or load the model "
            "without device_map and save it again.",
        )
    return tensors


def read_remote_header(read: Callable[[int, int], bytes], size: int, name: str) -> dict[str, Tensor]:
    """Of a safetensors file that is elsewhere. `read(start, end)` gives its bytes."""
    fix, start = "upload it again, from a copy that loads.", read(0, min(size, _USUAL_HEADER))
    end = 8 + int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or end > _LARGEST_HEADER:
        raise SetupError(f"{name} is not a safetensors file: it starts with {start[:24]!r}", fix)
    if end > size:
        raise SetupError(f"{name} is truncated: it ends within its header, at {size:,} bytes", fix)
    text = start[8:end] + read(len(start), end)
    try:
        entries = {key: entry for key, entry in json.loads(text).items() if key != "__metadata__"}
        whole = end + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        tensors = {
            key: Tensor(each["dtype"], tuple(map(int, each["shape"]))) for key, each in entries.items()
        }
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise SetupError(f"{name} has a damaged header", fix) from error
    if size != whole:
        raise SetupError(f"{name} is truncated or damaged: it has {size:,} bytes, not {whole:,}", fix)
    return tensors


def read_places(safetensors_file: Path) -> dict[str, Place]:
    """For a file that `read_header` has found sound."""
    with safetensors_file.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first = file.tell()
    spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    return {name: Place(safetensors_file, first + start, end - start) for name, (start, end) in spans.items()}


def names_its_framework(safetensors_file: Path) -> bool:
    with safe_open(safetensors_file, framework="numpy") as file:
        return "format" in (file.metadata() or {})


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    start, size = read_bytes(path, 9), path.stat().st_size
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: Tensor(each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()}
    except (SafetensorError, OSError) as error:
        if start[8:] not in (b"{", b""):
            fault = f"is not a safetensors file: it starts with {start!r}"
        elif size < max(9, 8 + int.from_bytes(start[:8], "little")):
            fault = f"is truncated: it ends within its header, at {size:,} bytes"
        else:
            fault = f"is truncated or damaged: it has {size:,} bytes ({error})"
        raise SetupError(f"{path} {fault}", _COPY_AGAIN) from error


def _read_pickle(path: Path) -> dict[str, Tensor]:
    start = read_bytes(path, 2)
    try:
        if start == b"PK":
            with zipfile.ZipFile(path) as archive:
                member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                content = _Describer(archive.open(member), path).load()
        else:
            with path.open("rb") as file:  # before torch 1.6: three pickles of preamble, then the content
                content = [_Describer(file, path).load() for _ in range(4)][-1]
    except SetupError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise SetupError(f"{path} is truncated, or is not a PyTorch checkpoint", _COPY_AGAIN) from error
    if isinstance(content, Tensor):
        return {"": content}
    tensors = {k: v for k, v in content.items() if isinstance(v, Tensor)} if isinstance(content, dict) else {}
    if not tensors:
        raise SetupError(f"{path} holds no state dict", "save the model with save_pretrained().")
    return tensors


class _Describer(pickle.Unpickler):
    """Turns torch's tensors into descriptions. It imports and calls nothing that the file names."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module in ("torch", "torch.storage"):  # a storage class or a dtype: only its name matters
            return _STORAGES.get(name, name)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):  # for dtypes with no storage class
            return lambda storage, offset, shape, stride, grad, hooks, dtype, *_: Tensor(dtype, tuple(shape))
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return lambda dtype, offset, shape, *rest: Tensor(dtype, tuple(shape))
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *rest: tensor
        if (module, name) == ("torch._utils", "_rebuild_meta_tensor_no_storage"):
            return lambda dtype, shape, *rest: Tensor("meta", tuple(shape))
        raise SetupError(
            f"{self._path} holds more than weights: loading it would run {module}.{name}",
            "pickles are only loaded weights-only. If you trust this one, load it yourself and "
            "save the model with save_pretrained().",
        )

    def persistent_load(self, reference: tuple[str, ...]) -> str:
        return reference[1]  # ("storage", its class, ...)
