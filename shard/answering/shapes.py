"""Which graphs the encoder has on Neuron, and what an export records of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from shard.answering.model import REVISION, REVISION_KEY
from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.native.layout import HLO_TYPES
from shard.backends.neuron.native.record import CompiledGraph, RecordFormat
from shard.backends.neuron.native.shapes import Shape
from shard.config import ShardConfig

RECORD_FILE = "encoder.json"
ENCODER_FORMAT = RecordFormat(RECORD_FILE, REVISION_KEY, oldest=1, newest=REVISION, migrations={})

_SHORT_WIDTH = 128
_FEW_ROWS = (1, 4)


class EncoderRecord(BaseModel, frozen=True):
    """The ordered inputs and outputs of each NEFF."""

    encoder_revision: int = 1
    graphs: list[CompiledGraph]

    def write(self, folder: Path) -> None:
        ENCODER_FORMAT.write(self, folder)

    @classmethod
    def read(cls, folder: Path) -> "EncoderRecord":
        return ENCODER_FORMAT.read(cls, folder)

    def check_suits(self, config: ShardConfig) -> None:
        """Embeddings of another type would be fed as wrong numbers, and no call would fail."""
        widest = max(self.graphs, key=lambda graph: graph.shape.width)
        dtype, width = widest.inputs[0].spec.dtype, widest.shape.width
        if dtype != HLO_TYPES[config.dtype] or width < config.max_input_tokens:
            raise NeffMismatch(
                f"The graphs were compiled for windows of up to {width} tokens in {dtype}, "
                f"not {config.max_input_tokens} in {HLO_TYPES[config.dtype]}",
                "serve the settings of the export, or run `neuron-shard export` again.",
            )


def widths(config: ShardConfig) -> tuple[int, ...]:
    length = config.max_input_tokens
    return config.prompt_buckets or tuple(sorted({min(_SHORT_WIDTH, length), length}))


def plan_shapes(config: ShardConfig) -> list[Shape]:
    """Like a decoder's prompt graph, each starts from nothing and reaches only its own tokens."""
    rows = sorted({min(count, config.max_batch_size) for count in (*_FEW_ROWS, config.max_batch_size)})
    return [Shape("prompt", count, width, width) for width in widths(config) for count in rows]


def assign(lengths: Sequence[int], shapes: Sequence[Shape]) -> Iterator[tuple[Shape, list[int]]]:
    """Calls that take windows of these lengths, each with the numbers of its windows.

    The longest window that is left decides a call's width. Shorter ones fill the rows that it has to spare.
    """
    waiting = sorted(range(len(lengths)), key=lambda number: -lengths[number])

    def width_for(number: int) -> int:
        return min(shape.width for shape in shapes if shape.width >= lengths[number])

    while waiting:
        width = width_for(waiting[0])
        count = sum(width_for(number) == width for number in waiting)
        choices = sorted(shape for shape in shapes if shape.width == width)
        shape = next((shape for shape in choices if shape.rows >= count), choices[-1])
        yield shape, waiting[: shape.rows]
        waiting = waiting[shape.rows :]
