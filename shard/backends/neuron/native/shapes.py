"""Which graphs a config needs. A compiled graph has fixed sizes, so each kind comes in a few."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from shard.backends.neuron import costs
from shard.backends.neuron.native.layout import Layout
from shard.config import DTYPE_BYTES, ShardConfig
from shard.model.blocks.experts import Experts
from shard.system.neuron_device import EXACT_INTEGERS
from shard.tasks import CALL_TOKENS, TASKS
from shard.types import SetupError

Kind = Literal["trunk", "head", "shortlist", "pick", "edit", "clear", "prompt"]  # the last is an encoder's
OF_THE_SHORTLIST: tuple[Kind, ...] = ("edit", "pick", "shortlist")

LISTED = 64  # the length of a shortlist. A core finds 8 maxima a pass, so each 8 more cost as much again
FAR = 1e9  # stands for infinity in a shortlist head, since a NeuronCore turns one into NaN as it transposes
RECENT_EDITS = 8  # of penalties, that a shortlist head takes for each row beside those of its drafts

# Of prompts in a step. Below about 256 tokens a NeuronCore waits for the weights, and above it gains little.
_PIECES = (128, 256)
_DRAFT_ROOM = 32  # tokens in a step without prompts. Each costs as much used or not, and most rows have none
# The shortest flat list reads about so much of the weights' bytes, since a shorter one would save little.
_LEAST_SHARE, _LEAST_TOKENS = 0.09, 4096
_SHARED_SHARE = 8  # a shared list is this many times shorter than its trunk's flat one
# Each trunk costs a compile of the whole model, and device memory. Longer requests need more of them.
_USUAL_LENGTH, _USUAL_TRUNKS, _TRUNKS_A_DOUBLING = 4096, 12, 3
_THIN = 8  # tokens, in the trunk for a few requests
# The tokens of the trunks that gather their experts, each with its flat lists as multiples of the shortest.
_GATHERING = {1: (1, 4, 16), 4: (1, 4), 16: (1, 4)}
_LANE = 64  # tokens of a recurrence that go at once. The work for each grows with the square of it
_CELLS_A_CLEAR = 256
_FEW_ROWS = (1, 8)  # heads that spare a prompt, or a thin batch, the logits of every slot
_PICKED_ROWS = (1, 4, 8)
_EDITS_A_CALL = 512
_SHORT_ROWS, _FEW_WINDOWS = (128, 512, 2048, 8192), (1, 4)  # of an encoder


class Shape(NamedTuple):
    kind: Kind
    rows: int  # a trunk's tokens, a head's rows of logits, or an encoder's rows
    width: int  # a trunk's shared list, in blocks; the tokens of a window, or whose penalties it is fed
    extent: int  # a trunk's flat list, in blocks; for a head or a pick, the rows to pick from

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.rows}x{self.width}-{self.extent}"


def pieces(config: ShardConfig) -> tuple[int, ...]:
    """The prompt tokens that trunks have room for beside a step."""
    usual = _PIECES[-1:] if config.few_graphs else _PIECES
    return config.prompt_buckets or tuple(sorted({min(width, config.max_total_tokens) for width in usual}))


def step_tokens(layout: Layout) -> int:
    """Those that a trunk has room for apart from prompts."""
    return min(layout.slots * layout.depth, layout.slots + _DRAFT_ROOM)


def reaches(layout: Layout) -> tuple[int, ...]:
    """The tokens of the flat lists, each twice the last. What none can take goes in several calls."""
    config, size, request = layout.config, layout.pool.block_size, longest_history(layout)
    if config.decode_buckets:
        return config.decode_buckets
    least = _shortest_flat(layout, layout.matrix_bytes())
    lengths = [min(layout.slots * request, layout.pool.tokens // size)]
    while lengths[0] / 2 >= least:
        lengths.insert(0, -(-lengths[0] // 2))
    while len(lengths) > min(_most_trunks(config) // 2 - 1, 6):
        lengths.pop(-1 if lengths[-2] >= request else 0)
    return tuple(length * size for length in lengths[-1 if config.few_graphs else 0 :])


def _shortest_flat(layout: Layout, weights: float) -> float:
    """In blocks, for a trunk that reads so many bytes of weights."""
    size = layout.pool.block_size
    token_bytes = sum(spec.nbytes // (spec.sizes[0] * size) for _, spec in layout.caches.values())
    return max(_LEAST_SHARE * weights / max(token_bytes, 1), _LEAST_TOKENS) / size


def long_lanes(layout: Layout, shape: Shape) -> tuple[int, int]:
    """How many a trunk has, and their tokens. With one to spare, a second prompt can begin in a call."""
    width, takes_prompts = min(_LANE, shape.rows), shape.rows > step_tokens(layout)
    return -(-shape.rows // width) + 1 if takes_prompts else 0, width


def gathers(layout: Layout, block: Experts, tokens: int) -> bool:
    """Whether it is quicker, by the cost model, that each token reads its own experts than all read all."""
    experts, chosen, hidden = block.router.experts, block.router.experts_per_token, block.expert.hidden_size
    share, itemsize = (
        block.expert.down.matrices[0].split.share(layout.cores),
        DTYPE_BYTES[layout.config.dtype],
    )
    one = share * hidden * (1 if layout.config.quantize else itemsize)
    own = costs.product(tokens, chosen * share, hidden, 1, itemsize)._replace(gathered=tokens * chosen * one)
    every = costs.product(1, tokens, hidden, experts * share, itemsize)._replace(read=experts * one)
    return own.seconds() < every.seconds()


def gathering_rows(layout: Layout) -> list[int]:
    """The tokens of the trunks that are there to gather experts."""
    blocks, counts = layout.model.blocks(Experts), {min(rows, step_tokens(layout)) for rows in _GATHERING}
    return [rows for rows in sorted(counts) if any(gathers(layout, block, rows) for block in blocks)]


def list_lengths(layout: Layout, shape: Shape, group: int) -> tuple[int, int]:
    """The blocks of a trunk's shared and flat lists in one group. A window bounds them."""
    most = _history(layout, group)
    return min(shape.width, 2 * most), min(shape.extent, min(shape.rows, layout.slots) * most)


def check_buckets(layout: Layout) -> None:
    config, needed = layout.config, (longest_history(layout) - 1) * layout.pool.block_size + 1
    for name, sizes, least in (("prompt", pieces(config), 1), ("decode", reaches(layout), needed)):
        if not (sizes[0] > 0 and list(sizes) == sorted(set(sizes)) and sizes[-1] >= least):
            raise SetupError(
                f"The {name} buckets {list(sizes)} do not rise, or none of them reaches {least} token(s)",
                "export the model again.",
            )


def plan_shapes(layout: Layout) -> list[Shape]:
    """Within each kind, smaller shapes come first."""
    slots, states = layout.slots, layout.states.sizes[0] - 1
    heads = sorted({*_FEW_ROWS, slots, slots * layout.depth})
    shapes = [
        *sorted(_trunks(layout)),
        *(Shape("head", rows, 1, states) for rows in heads),
        *(Shape("shortlist", rows, RECENT_EDITS + layout.config.speculate, states) for rows in heads),
        *(Shape("pick", rows, 1, heads[-1]) for rows in _PICKED_ROWS),
        Shape("edit", 1, _EDITS_A_CALL, slots),
        Shape("clear", 1, _CELLS_A_CLEAR, 1),
    ]
    return [shape for shape in shapes if is_wanted(shape, layout)]


def _trunks(layout: Layout) -> list[Shape]:
    config, request = layout.config, longest_history(layout)
    flats = list(dict.fromkeys(map(layout.pool.blocks_for, reaches(layout))))
    narrow = step_tokens(layout)
    *halves, wide = (narrow + piece for piece in pieces(config))

    def trunk(tokens: int, flat: int, shared: int = 0) -> Shape:
        return Shape("trunk", tokens, min(shared or -(-flat // _SHARED_SHARE), request), flat)

    wanted = [trunk(wide, flats[-1], request), *(trunk(narrow, flat) for flat in flats)]
    wanted += [trunk(wide, flat) for flat in flats[:-1]]
    if not config.few_graphs:
        # A long prompt needs a long shared list, however few requests run beside it.
        histories = (request >> halved for halved in range(3))
        wanted += [trunk(wide, flats[0], each) for each in histories if each * _SHARED_SHARE > 2 * flats[0]]
        partly_filled = [trunk(tokens, flat) for flat in flats[:3] for tokens in halves]
        thin = [trunk(_THIN, -(-flats[0] // 4))] * (narrow > 2 * _THIN)
        wanted += partly_filled[:1] + thin + partly_filled[1:]
        # Where the cache outweighs the weights, a step has a list between each two.
        wanted += [trunk(narrow, 3 * flat // 4) for flat in reversed(flats[3:])]
    wanted = list(dict.fromkeys(wanted))[: _most_trunks(config)]
    for rows in gathering_rows(layout)[: 1 if config.few_graphs else None]:
        shortest = math.ceil(_shortest_flat(layout, rows * layout.matrix_bytes(is_active=True)))
        multiples = next(each for most, each in _GATHERING.items() if most >= rows)[
            : 1 if config.few_graphs else None
        ]
        wanted += [trunk(rows, min(each * shortest, rows * request, flats[-1])) for each in multiples]
    return list(dict.fromkeys(wanted))


def _most_trunks(config: ShardConfig) -> int:
    return _USUAL_TRUNKS + _TRUNKS_A_DOUBLING * ((config.max_total_tokens - 1) // _USUAL_LENGTH).bit_length()


def _history(layout: Layout, group: int) -> int:
    """The most blocks that one span reads."""
    pool, window = layout.pool, layout.pool.groups[group].window
    whole = pool.blocks_for(layout.slot_length)
    return min(whole, pool.blocks_for(window) + 1) if window else whole


def longest_history(layout: Layout) -> int:
    return max(_history(layout, group) for group in layout.groups)


def is_wanted(shape: Shape, layout: Layout) -> bool:
    """A shortlist head computes the cells of its penalties, which must be whole numbers in float32."""
    if shape.kind not in OF_THE_SHORTLIST:
        return True
    table_rows, width = layout.table.sizes
    rows = max(table_rows, shape.rows if shape.kind == "shortlist" else 0)
    return layout.config.shortlist and rows * width <= EXACT_INTEGERS


def essential(shapes: Collection[Shape]) -> list[Shape]:
    """With these alone every request is served, since the largest trunk takes any span."""
    return [max(shape for shape in shapes if shape.kind == kind) for kind in ("trunk", "head", "clear")]


def by_need(shapes: Collection[Shape]) -> list[Shape]:
    """The essential, and then those that bring speed: first the trunk that takes any step."""
    order = ("head", "trunk", *OF_THE_SHORTLIST)
    trunks = [shape for shape in shapes if shape.kind == "trunk"]
    any_step = max(trunks, key=lambda shape: (shape.extent, -shape.rows))
    of_speed = [shape for kind in order for shape in sorted(shapes) if shape.kind == kind]
    return list(dict.fromkeys([*essential(shapes), any_step, *of_speed]))


def window_widths(config: ShardConfig) -> tuple[int, ...]:
    length = config.max_input_tokens
    shorter = () if config.few_graphs else _SHORT_ROWS if TASKS[config.task].pools else _SHORT_ROWS[:1]
    return config.prompt_buckets or (*(width for width in shorter if width < length), length)


def plan_encoder_shapes(config: ShardConfig) -> list[Shape]:
    """Like a decoder's prompt graph, each starts from nothing and reaches only its own tokens."""

    def counts(width: int) -> list[int]:
        most = config.max_batch_size
        if not TASKS[config.task].pools:
            return sorted({min(count, most) for count in (*_FEW_WINDOWS, most)})
        most = min(most, CALL_TOKENS // width)
        return sorted({max(1, count) for count in (1, most // 4, most)})

    return [Shape("prompt", rows, width, width) for width in window_widths(config) for rows in counts(width)]


def assign(
    lengths: Sequence[int], shapes: Sequence[Shape], packs: bool
) -> Iterator[tuple[Shape, list[list[int]]]]:
    """Calls that take windows of these lengths, each with the numbers of the windows in each of its rows.

    The longest window that is left decides a call's width. Shorter ones fill the rows that it has to spare
    and, if it `packs`, the rest of each row.
    """
    waiting = sorted(range(len(lengths)), key=lambda number: -lengths[number])

    def width_for(number: int) -> int:
        return min(shape.width for shape in shapes if shape.width >= lengths[number])

    while waiting:
        width, rows, room = width_for(waiting[0]), list[list[int]](), list[int]()
        for number in waiting:
            row = next((row for row, left in enumerate(room) if left >= lengths[number]), len(rows))
            if row == len(rows):
                rows.append([])
                room.append(width)
            rows[row].append(number)
            room[row] -= lengths[number] if packs else width
        count = sum(width_for(row[0]) == width for row in rows)
        choices = sorted(shape for shape in shapes if shape.width == width)
        shape = next((shape for shape in choices if shape.rows >= count), choices[-1])
        yield shape, rows[: shape.rows]
        left = {number for row in rows[shape.rows :] for number in row}
        waiting = [number for number in waiting if number in left]
