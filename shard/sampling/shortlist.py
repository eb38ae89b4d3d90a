"""Finds, for a whole batch of columns at once, the few logits that each sampler can choose from."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from shard.backends.columns import Columns, are_few
from shard.sampling.filters import Floats
from shard.sampling.sampler import Sampler, Shortlist


def shortlists(columns: Columns, samplers: Mapping[int, Sampler]) -> Mapping[int, Floats | Shortlist]:
    """What to give the sampler at each index. It chooses the same token as from its whole row."""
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
