"""What a forward pass returns, in whichever form its engine holds it."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

BLOCK = 256  # ids; a token is drawn by choosing a block, and then an id in it


class Logits(Protocol):
    """Rows of float32 logits: the `wanted` rows of each span, in the order of the spans.

    A [rows, vocabulary] array is one, and so is `Columns`. An engine may also leave the rows on its device
    and fetch one only when it is indexed. So the rows are read on the device's thread, and only until the
    next `forward` of the same kind: one of prompts leaves the logits of a step intact, and the reverse.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        """One whole row, unpadded and contiguous. The caller owns it and may overwrite it."""
