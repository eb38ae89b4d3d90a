"""Where a convolution finds the tokens before each token, when several sequences lie end to end."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.intp]


def earlier_rows(counts: Numbers, kept: int, first_new: int) -> tuple[Numbers, Numbers]:
    """[tokens, kept] for the tokens before each, and [sequences, kept] for the last of each, oldest first.

    They index a table that has `kept` rows from each sequence's state and, from `first_new` on, the tokens.
    """
    firsts, owners = counts.cumsum() - counts, np.arange(len(counts)).repeat(counts)

    def before(sequences: Numbers, places: Numbers) -> Numbers:
        wanted, sequences = places[:, None] + np.arange(-kept, 0), sequences[:, None]
        return np.where(wanted < 0, (sequences + 1) * kept, first_new + firsts[sequences]) + wanted

    return before(owners, np.arange(len(owners)) - firsts[owners]), before(np.arange(len(counts)), counts)
