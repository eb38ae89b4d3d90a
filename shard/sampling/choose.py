"""The one route from a forward's logits to tokens. Whatever their form, the tokens are the same."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np

from shard.backends.base import Logits
from shard.backends.columns import Columns, are_few
from shard.backends.shortlists import Shortlists
from shard.sampling.batch import Noise, choose_listed
from shard.sampling.filters import Floats
from shard.sampling.sampler import Choice, Sampler, Shortlist
from shard.types import RequestError

Outcome = Choice | RequestError


def choose(
    logits: Logits,
    samplers: Mapping[int, Sampler],
    read: Callable[[list[int]], Iterable[Floats]],
    noise: Noise | None = None,
    is_only_round: bool = True,
) -> dict[int, Outcome]:
    """For the row of each sampler. A device's shortlists settle what they can, and `read` gives the others.

    Columns are adjusted and searched where they lie, which only one round of choices can do.
    """
    outcomes: dict[int, Outcome] = (
        {**choose_listed(logits, samplers, noise)} if isinstance(logits, Shortlists) else {}
    )
    left = [row for row in samplers if row not in outcomes]
    offers = (
        shortlists(logits, samplers).values() if isinstance(logits, Columns) and is_only_round else read(left)
    )
    for row, offer in zip(left, offers, strict=True):
        try:
            outcomes[row] = samplers[row].choose(offer)
        except RequestError as error:
            outcomes[row] = error
    return outcomes


def shortlists(columns: Columns, samplers: Mapping[int, Sampler]) -> Mapping[int, Floats | Shortlist]:
    """For a whole batch at once, the few logits that the sampler at each index can choose from."""
    if not are_few(sum(not sampler.takes_shortlists for sampler in samplers.values()), columns.width):
        return {index: columns[index] for index in samplers}
    for index, sampler in samplers.items():
        sampler.adjust(columns.view(index))
    floors = {}
    for index, sampler in samplers.items():
        if (floor := sampler.floor(columns.maxima[index], columns.vocab_size)) is not None:
            floors[index] = floor
    if not are_few(len(samplers) - len(floors), columns.width):
        return {index: Shortlist.of_row(columns[index]) for index in samplers}
    heads = columns.at_least(floors)
    return {
        index: Shortlist(*heads[index], columns.vocab_size, partial(columns.__getitem__, index))
        if index in heads
        else Shortlist.of_row(np.ascontiguousarray(columns.view(index)))
        for index in samplers
    }
