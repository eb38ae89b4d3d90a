"""Whether two checkpoints hold the same weights, from a sample of each tensor and without torch."""

import json
import struct
from typing import NamedTuple

from shard.checkpoint.headers import Tensor, read_header
from shard.checkpoint.source import Source
from shard.checkpoint.weights import find_weights
from shard.types import SetupError

_VALUES = 1024  # from each end; training changes nearly every number of a tensor that it changes at all
_SMALLEST_STEP = 2.0**-24  # between two float16 numbers


class _Float(NamedTuple):
    size: int
    code: str  # struct's
    rounding: float  # the most that it changes a number by, relative to that number


_FLOATS = {
    "F64": _Float(8, "d", 2.0**-53),
    "F32": _Float(4, "f", 2.0**-24),
    "F16": _Float(2, "e", 2.0**-11),
    "BF16": _Float(2, "f", 2.0**-8),
}


class _Sample(NamedTuple):
    tensor: Tensor
    data: bytes

    def values(self) -> list[float]:
        data = self.data
        if self.tensor.dtype == "BF16":  # the upper half of a float32
            data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
        return [value for (value,) in struct.iter_unpack(f"<{_FLOATS[self.tensor.dtype].code}", data)]


def hold_same_weights(left: Source, right: Source) -> bool | None:
    """However they are split into files, and up to the rounding of a dtype. None if that cannot be told."""
    ours, theirs = _samples(left), _samples(right)
    verdicts = [_are_alike(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()]
    if False in verdicts:
        return False
    return (bool(verdicts) and all(verdicts) and len(verdicts) == min(len(ours), len(theirs))) or None


def _are_alike(left: _Sample, right: _Sample) -> bool | None:
    dtypes = {left.tensor.dtype, right.tensor.dtype}
    if not dtypes <= _FLOATS.keys():  # a quantised tensor may be just the one that was trained
        return None
    if len(dtypes) == 1 or left.tensor.shape != right.tensor.shape:
        return left == right
    rounding = sum(_FLOATS[dtype].rounding for dtype in dtypes)
    pairs = zip(left.values(), right.values(), strict=True)
    return all(abs(a - b) <= rounding * max(abs(a), abs(b)) + _SMALLEST_STEP for a, b in pairs)


def _samples(source: Source) -> dict[str, _Sample]:
    """Empty unless a whole set of safetensors is here. Without torch, their library cannot give bfloat16."""
    samples = {}
    try:
        files = find_weights(source)
        for name in files.names if files.is_safetensors and source.is_fetched(files.names) else ():
            tensors = read_header(source.folder / name)
            with (source.folder / name).open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                first = file.tell()
                for key, tensor in tensors.items():
                    start, end = header[key]["data_offsets"]
                    width = _FLOATS[tensor.dtype].size if tensor.dtype in _FLOATS else 0
                    length, data = min(end - start, _VALUES * width), b""
                    for offset in (start, end - length):
                        file.seek(first + offset)
                        data += file.read(length)
                    samples[key] = _Sample(tensor, data)
    except (SetupError, OSError):
        return {}
    return samples
