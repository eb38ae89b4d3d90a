"""What a compiler and a runtime must offer."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

Compiler = Callable[[bytes], bytes]  # from an HloModuleProto to a NEFF
Buffer = Any  # one tensor on each core, all of one shape, for as long as something refers to it
# Gives every core the same inputs, and returns each output of the first 0, 1 or all (-1) cores along axis 0.
# The next run may overwrite what this one returns.
Run = Callable[[Sequence[Tensor], int], list[Tensor]]


class Runtime(Protocol):
    """It holds its cores from the moment that it is made."""

    name: str

    def upload(self, shards: Sequence[Tensor]) -> Buffer:
        """Copy one tensor to each core."""

    def download(self, buffer: Buffer) -> list[Tensor]:
        """A copy of each core's tensor."""

    def write(self, buffer: Buffer, shards: Sequence[Tensor]) -> None:
        """Overwrite each core's tensor, for all graphs that are bound to it."""

    def first_rows(self, buffer: Buffer, count: int) -> Buffer:
        """The start of a buffer along axis 0, sharing its memory."""

    def load(
        self,
        neff: bytes,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        fed: Sequence[Buffer],
        returned: Sequence[Buffer],
    ) -> Run:
        """A NEFF, bound to its buffers. `fed` are among `inputs`, and `returned` among `outputs`."""

    def memory_in_use(self) -> int | None:
        """Bytes on the fullest core, where that can be known."""
