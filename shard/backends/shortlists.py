"""Logits that stay on a device, of which only a shortlist of each row crosses to the host."""

from collections.abc import Sequence
from typing import Protocol

BLOCK = 256  # ids; a token is drawn by choosing a block and then an id in it

# A token, the factor of its repetition penalty, and what is then taken from its logit.
Edit = tuple[int, float, float]


class Adjustments(Protocol):
    """What one request does to its logits before it chooses."""

    edits: list[Edit]  # it only grows, and a token's last edit is the one that holds

    def edits_after(self, drafts: Sequence[int]) -> list[list[Edit]]:
        """For each draft, the edits that would follow if it were chosen next."""
