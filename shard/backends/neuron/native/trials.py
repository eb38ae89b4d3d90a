"""Warm-up's trials of the two heads. Top-k on a device may cost what it saves, so only a timing can tell."""

import time
import timeit
from functools import partial

import numpy as np
from loguru import logger

from shard.backends.base import ForwardSpan, Rows
from shard.backends.neuron.native.heads import Heads
from shard.backends.shortlists import Ask, Shortlists

_REPEATS = 3
_ROUNDING = 0.02  # of the logits' magnitude: two graphs may round a 16-bit product apart


def sizes_to_shortlist(heads: Heads, vocab_size: int) -> set[int]:
    """The sizes of head at which the shortlist is right and quicker. The last trunk must have had a token."""
    if not all(_is_right(heads, rows, vocab_size) for rows in heads.sizes):
        logger.warning(
            "The shortlist head disagrees with the plain head, so whole rows of logits will be read"
        )
        return set()
    quicker, timings = set(), []
    for rows in heads.sizes:
        plain, listed = (
            1000 * min(timeit.repeat(way, timer=time.perf_counter, repeat=_REPEATS, number=1))
            for way in (partial(_read_and_sum, heads, rows, vocab_size), partial(_shortlists, heads, rows))
        )
        if listed < plain:
            quicker.add(rows)
        timings.append(
            f"{rows}: {'shortlist' if listed < plain else 'plain'} ({listed:.2f} against {plain:.2f})"
        )
    logger.info(
        f"The head for each number of rows (ms of the shortlist against the plain): {', '.join(timings)}"
    )
    return quicker


def _is_right(heads: Heads, rows: int, vocab_size: int) -> bool:
    """Each size is a graph of its own. All of its rows are given one hidden state."""
    (row,), lists = _plain(heads, 1, vocab_size), _shortlists(heads, rows)
    count = min(heads.listed, vocab_size)
    values, tolerance = lists.values[:, :count], _ROUNDING * max(float(np.abs(row).max()), 1.0)
    pairs = (
        (values, np.sort(row)[::-1][:count]),
        (values, row[lists.ids[:, :count]]),
        (np.log(lists.masses.sum(1)), np.log(np.exp(row - row.max()).sum())),
        (lists[rows - 1], row),
    )
    return all(np.abs(ours - usual).max() <= tolerance for ours, usual in pairs)  # NaN fails too


def _plain(heads: Heads, rows: int, vocab_size: int) -> Rows:
    logits = np.empty((rows, vocab_size), np.float32)
    heads.plain([0] * rows, logits)
    return logits


def _read_and_sum(heads: Heads, rows: int, vocab_size: int) -> None:
    """With the least that the host does to a whole row, and that a shortlist spares it."""
    for row in _plain(heads, rows, vocab_size):
        np.exp(row - row.max()).sum()


def _shortlists(heads: Heads, rows: int) -> Shortlists:
    return heads.shortlists([0] * rows, [ForwardSpan(0, 0, [0] * rows, rows, True)], [Ask(1.0)])
