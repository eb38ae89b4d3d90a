"""Which graphs a config needs. A compiled graph has fixed sizes, so each kind comes in a few."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from shard.config import ShardConfig
from shard.types import SetupError

Kind = Literal["prompt", "append", "decode", "verify", "head", "shortlist", "pick", "edit", "copy", "clear"]
TRUNKS: tuple[Kind, ...] = ("prompt", "append", "decode", "verify")

LISTED = 64  # the length of a shortlist. A core finds 8 maxima a pass, so each 8 more cost as much again
RECENT_EDITS = 8  # of penalties, that a shortlist head takes for each row beside those of its drafts

# Below about 256 tokens a NeuronCore waits for the weights, and above it wider graphs gain little.
_WIDTHS = (128, 256)
# Each extent costs a compile of the whole model, and attention is the smaller part of a step.
_FIRST_EXTENT, _EXTENT_FACTOR = 128, 4
_FEW_ROWS = (1, 8)  # heads that spare a prompt, or a thin batch, the logits of every slot
_PICKED_ROWS = (1, 4, 8)
_EDITS_A_CALL = 512
_SHORT_WINDOW, _FEW_WINDOWS = 128, (1, 4)


class Shape(NamedTuple):
    kind: Kind
    rows: int  # slots; for a head, rows of logits
    width: int  # tokens in each row; for a shortlist head or an edit, those whose penalties it is fed
    extent: int  # the positions of the cache that it reaches; for a head or a pick, the rows to pick from

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.rows}x{self.width}-{self.extent}"


def widths(config: ShardConfig) -> tuple[int, ...]:
    """Of the graphs that take a piece of a prompt. The last is the chunk that long prompts are cut into."""
    return config.prompt_buckets or tuple(sorted({min(width, config.max_total_tokens) for width in _WIDTHS}))


def extents(config: ShardConfig) -> tuple[int, ...]:
    sizes = [_FIRST_EXTENT]
    while sizes[-1] < config.max_total_tokens:
        sizes.append(sizes[-1] * _EXTENT_FACTOR)
    return config.decode_buckets or (*sizes[:-1], config.max_total_tokens)


def check_buckets(config: ShardConfig) -> None:
    length = config.max_total_tokens
    for name, sizes in (("prompt", widths(config)), ("decode", extents(config))):
        is_sound = sizes[0] > 0 and list(sizes) == sorted(set(sizes)) and sizes[-1] <= length
        if not is_sound or (name == "decode" and sizes[-1] != length):
            raise SetupError(
                f"The {name} buckets {list(sizes)} do not rise to at most --max-total-tokens {length}, "
                "or no decode bucket covers a whole slot",
                "export the model again.",
            )


def plan_shapes(config: ShardConfig) -> list[Shape]:
    """Within each kind, smaller shapes come first."""
    slots, length = config.max_batch_size, config.max_total_tokens
    pieces, reaches, drafted = widths(config), extents(config), config.speculate + 1
    # An append is rarely short enough for the smallest extent, and works as well in the next.
    appended = [extent for extent in reaches if extent > pieces[0] or extent == length]
    states = max(pieces[-1], slots * drafted)
    heads = sorted({*_FEW_ROWS, slots, slots * drafted})
    return [
        *(Shape("prompt", 1, width, min(width + 1, length)) for width in pieces),
        *(Shape("append", 1, width, extent) for width in pieces for extent in appended),
        *(Shape("decode", slots, 1, extent) for extent in reaches),
        *(Shape("verify", slots, drafted, extent) for extent in reaches if config.speculate),
        *(Shape("head", rows, 1, states) for rows in heads),
        *(Shape("shortlist", rows, RECENT_EDITS + config.speculate, states) for rows in heads),
        *(Shape("pick", rows, 1, heads[-1]) for rows in _PICKED_ROWS),
        Shape("edit", 1, _EDITS_A_CALL, slots),
        Shape("copy", 1, pieces[-1], length),
        Shape("clear", 1, pieces[-1], length),
    ]


def window_widths(config: ShardConfig) -> tuple[int, ...]:
    length = config.max_input_tokens
    return config.prompt_buckets or tuple(sorted({min(_SHORT_WINDOW, length), length}))


def plan_encoder_shapes(config: ShardConfig) -> list[Shape]:
    """Like a decoder's prompt graph, each starts from nothing and reaches only its own tokens."""
    rows = sorted({min(count, config.max_batch_size) for count in (*_FEW_WINDOWS, config.max_batch_size)})
    return [Shape("prompt", count, width, width) for width in window_widths(config) for count in rows]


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
