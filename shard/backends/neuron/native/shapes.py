"""Which graphs a config needs. A compiled graph has fixed sizes, so each kind comes in a few."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from shard.backends.neuron.native.layout import Layout
from shard.config import ShardConfig
from shard.system.neuron_device import EXACT_INTEGERS
from shard.types import SetupError

Kind = Literal["prompt", "append", "decode", "verify", "head", "shortlist", "pick", "edit", "copy", "clear"]
TRUNKS: tuple[Kind, ...] = ("prompt", "append", "decode", "verify")
OF_THE_SHORTLIST: tuple[Kind, ...] = ("edit", "pick", "shortlist")

LISTED = 64  # the length of a shortlist. A core finds 8 maxima a pass, so each 8 more cost as much again
FAR = 1e9  # stands for infinity in a shortlist head, since a NeuronCore turns one into NaN as it transposes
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
    usual = _WIDTHS[-1:] if config.few_graphs else _WIDTHS
    return config.prompt_buckets or tuple(sorted({min(width, config.max_total_tokens) for width in usual}))


def extents(config: ShardConfig) -> tuple[int, ...]:
    sizes = [_FIRST_EXTENT]
    while sizes[-1] < config.max_total_tokens and not config.few_graphs:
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


def plan_shapes(layout: Layout) -> list[Shape]:
    """Within each kind, smaller shapes come first."""
    config = layout.config
    slots, length = config.max_batch_size, config.max_total_tokens
    pieces, reaches, drafted = widths(config), extents(config), config.speculate + 1
    # An append is rarely short enough for the smallest extent, and works as well in the next.
    appended = [extent for extent in reaches if extent > pieces[0] or extent == length]
    states = max(pieces[-1], slots * drafted)
    heads = sorted({*_FEW_ROWS, slots, slots * drafted})
    shapes = [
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
    return [shape for shape in shapes if is_wanted(shape, layout)]


def is_wanted(shape: Shape, layout: Layout) -> bool:
    """A shortlist head computes the cells of its penalties, which must be whole numbers in float32."""
    if shape.kind not in OF_THE_SHORTLIST:
        return shape.kind != "verify" or bool(layout.config.speculate)
    table_rows, width = layout.table.sizes
    rows = max(table_rows, shape.rows if shape.kind == "shortlist" else 0)
    return layout.config.shortlist and rows * width <= EXACT_INTEGERS


def essential(shapes: Collection[Shape]) -> list[Shape]:
    """With these alone every request is served, since an append takes a slot's first piece too."""
    kinds = ("append", "decode", "head", "clear")
    return [max(shape for shape in shapes if shape.kind == kind) for kind in kinds]


def by_need(shapes: Collection[Shape]) -> list[Shape]:
    """The essential, then those that bring a feature, and then those that only bring speed."""
    of_features = [shape for shape in sorted(shapes) if shape.kind == "copy"]
    of_features += [shape for shape in sorted(shapes) if shape.kind == "verify"][-1:]
    order = ("head", "decode", "prompt", "verify", "append", *OF_THE_SHORTLIST)
    of_speed = [shape for kind in order for shape in sorted(shapes) if shape.kind == kind]
    return list(dict.fromkeys([*essential(shapes), *of_features, *of_speed]))


def window_widths(config: ShardConfig) -> tuple[int, ...]:
    length = config.max_input_tokens
    shortest = length if config.few_graphs else min(_SHORT_WINDOW, length)
    return config.prompt_buckets or tuple(sorted({shortest, length}))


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
