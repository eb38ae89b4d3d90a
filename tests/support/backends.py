"""Back ends that need no torch, whose outputs a test can work out."""

import dataclasses
import zlib
from types import SimpleNamespace

import numpy as np

from shard.backends.base import BLOCK, SCORED_ROWS, Capabilities, ForwardSpan
from shard.backends.guard import check_forward, check_spans
from shard.backends.pool import Pool
from shard.backends.shortlists import Shortlists
from shard.backends.whole_prompts import scored_rows
from shard.model.states import PerToken
from tests.support.models import END_OF_TURN, EOS, VOCAB_SIZE


def hashed_logits(tokens, vocab_size=VOCAB_SIZE):
    """Logits that depend on the whole history, so that any mix-up of slots or positions shows."""
    rng = np.random.default_rng(zlib.crc32(np.array(tokens, np.int64).tobytes()))
    return 2 * rng.standard_normal(vocab_size, np.float32)


def endless_logits(tokens):
    """With these, only its length ends a request."""
    logits = hashed_logits(tokens)
    logits[[EOS, END_OF_TURN]] = -100
    return logits


def echoing_logits(tokens):
    """A model that mostly repeats what followed its last two tokens before, so that drafts hit and miss."""
    logits, tokens = endless_logits(tokens), list(tokens)
    earlier = [at + 2 for at in range(len(tokens) - 2) if tokens[at : at + 2] == tokens[-2:]]
    logits[tokens[earlier[-1]] if earlier else tokens[-min(10, len(tokens))]] += 11
    return logits


def shortlists_of(rows, asks, listed=64):
    """What a device makes of these logits. Which ties it lists, and in what order, is arbitrary."""
    adjusted, vocab_size = rows.copy(), rows.shape[1]
    for row, ask in zip(adjusted, asks, strict=True):
        if ask and ask.adjustments:
            ask.adjustments.apply(row)
    ids = np.argpartition(adjusted, -listed)[:, -listed:]
    ids = np.take_along_axis(ids, np.take_along_axis(adjusted, ids, 1).argsort(1)[:, ::-1], 1)
    values = np.take_along_axis(adjusted, ids, 1)
    scales = np.array([[ask.scale if ask else np.nan] for ask in asks], np.float32)
    masses = np.add.reduceat(np.exp((adjusted - values[:, :1]) * scales), np.arange(0, vocab_size, BLOCK), 1)
    return Shortlists(values, ids, masses, vocab_size, lambda some: rows[list(some)])


def five_methods(backend):
    """The back end as one that takes whole prompts, so that one test can drive either kind."""
    return _OverForward(backend) if backend.capabilities.appends else backend


class _OverForward:
    def __init__(self, backend):
        self._backend = backend

    def prefill(self, spans):
        return self._backend.forward([ForwardSpan(*span) for span in spans])

    def score(self, span):
        if not span.tokens:
            self.prefill([span])  # which refuses it
        yield np.stack(list(scored_rows(self._backend, ForwardSpan(*span))))

    def decode(self, spans):
        return self._backend.forward([ForwardSpan(*span, is_step=True) for span in spans])


class FakeBackend:
    """Keeps each slot's tokens, and answers with `logits_for(tokens)`. Set `fault` to fail one call."""

    def __init__(self, config, logits_for=hashed_logits, vocab_size=VOCAB_SIZE, prompt_logits=True):
        shape = config.max_batch_size, config.max_input_tokens, config.max_total_tokens
        self.capabilities = Capabilities(*shape, vocab_size, "float32", "fake", prompt_logits)
        self.logits_for = logits_for
        self.slots = {}
        self.calls = []
        self.fault = None

    def warmup(self):
        self.slots.clear()

    def prefill(self, spans):
        assert not any(span.start or span.slot in self.slots for span in spans), "the slot was not free"
        return self._write("prefill", spans)

    def score(self, span):
        self.prefill([span])
        rows = np.stack([self.logits_for(span.tokens[: end + 1]) for end in range(len(span.tokens))])
        yield from (rows[start : start + 3] for start in range(0, len(rows), 3))

    def decode(self, spans):
        assert all(span.start <= len(self.slots[span.slot]) and len(span.tokens) == 1 for span in spans)
        return self._write("decode", spans)

    def release(self, slot):
        self.slots.pop(slot, None)

    def _write(self, name, spans):
        check_spans(spans, self.capabilities)
        self.calls.append((name, list(spans)))
        for slot, start, tokens in spans:
            self.slots[slot] = self.slots.get(slot, [])[:start] + list(tokens)
        if self.fault == name:
            self.fault = None
            raise RuntimeError("injected fault")
        return np.stack([self.logits_for(self.slots[span.slot]) for span in spans])


class AppendingBackend(FakeBackend):
    """A FakeBackend with a pool. It holds its caller to every rule of that contract.

    A cell holds the whole text that it was computed from, so reading one that is not the reader's shows.
    """

    prefill = score = decode = None  # the engine must not need them

    def __init__(
        self,
        config,
        logits_for=echoing_logits,
        adapters=(),
        windows=(None,),
        is_recurrent=False,
        short_length=None,
        **traits,
    ):
        super().__init__(config, logits_for, **traits)
        states = {at: PerToken(None, window) for at, window in enumerate(windows)}
        model = SimpleNamespace(
            states=lambda: states, recurrent=lambda: is_recurrent, short_length=short_length
        )
        pool = Pool.of(model, dataclasses.replace(config, block_size=config.block_size or 8))
        self.capabilities = dataclasses.replace(
            self.capabilities, appends=True, max_drafts=4, adapters=adapters, pool=pool
        )
        self._cells = {}  # (group, block, offset) -> (how it was computed, a text, its tokens that count)
        self._states = {0: []}  # state -> the tokens that it has taken in
        self._newest = {}  # kind of forward -> its logits
        self.expected = []

    def expect(self, spans):
        check_forward(spans, self.capabilities)
        self.expected.append(spans)

    def forward(self, spans):
        check_forward(spans, self.capabilities)
        has_steps = spans[0].is_step
        assert list(spans) == sorted(spans, key=lambda span: not span.is_step), "steps come first"
        self.calls.append(("step" if has_steps else "prompts", list(spans)))
        histories, written, read, pool = [], {}, set(), self.capabilities.pool
        for span in spans:
            if span.is_step:
                assert span.wanted <= len(span.tokens) <= 1 + self.capabilities.max_drafts
                assert span.wanted == len(span.tokens) or pool.states
            else:
                assert span.wanted <= 1 or (len(spans) == 1 and len(span.tokens) <= SCORED_ROWS)
            held = self.slots[span.slot] = self._history(span, read) + list(span.tokens)
            if pool.states:
                assert self._states[span.states[0]] == held[: span.start], "the state is another's"
                self._states[span.states[1]] = held
            if span.is_step:
                lengths = len(held), len(held) - span.wanted + 1
                assert {span.is_long} == {0 < pool.short_length < length for length in lengths}
            for group in range(len(span.tables)):
                for position in range(span.start, len(held)):
                    cell = self._cell(span, group, position)
                    assert cell not in written
                    written[cell] = (span.adapter, span.is_long), held, position + 1
            histories += [held[: len(held) - back] for back in reversed(range(span.wanted))]
        assert read.isdisjoint(written)
        self._cells |= written
        self._newest[has_steps] = _DeviceLogits(histories, self.logits_for, lambda: self._newest[has_steps])
        return self._newest[has_steps]

    def release(self, slot):
        pass

    def _cell(self, span, group, position):
        place, offset = divmod(position, self.capabilities.pool.block_size)
        return group, span.tables[group][place], offset

    def _history(self, span, read):
        if not span.start:
            return []
        history, agreeing = self._cells[self._cell(span, 0, span.start - 1)][1][: span.start], {}
        for group, (window, _) in enumerate(self.capabilities.pool.groups):
            positions = range(max(span.start - window + 1, 0) if window else 0, span.start)
            for position in positions[:: -1 if len(positions) <= 128 else -(len(positions) // 4)]:  # or a few
                read.add(cell := self._cell(span, group, position))
                adapter, text, count = self._cells[cell]
                assert (adapter, count) == ((span.adapter, span.is_long), position + 1), (
                    "the cell is another's"
                )
                if id(text) not in agreeing:
                    assert agreeing.setdefault(id(text), text[:count] == history[:count]), (
                        "it has another text"
                    )
        return history

    @property
    def prompt_tokens_computed(self):
        return sum(len(span.tokens) for _, spans in self.calls for span in spans if not span.is_step)


class _DeviceLogits:
    def __init__(self, histories, logits_for, newest):
        self._histories, self._logits_for, self._newest = histories, logits_for, newest

    def __len__(self):
        return len(self._histories)

    def __getitem__(self, row):
        assert self._newest() is self, "a later forward has overwritten these logits"
        return self._logits_for(self._histories[row])


class ScriptedBackend(AppendingBackend):
    """Favours the tokens of `script(prompt)` in turn, and `final` after them."""

    def __init__(self, config, script, final, vocab_size=VOCAB_SIZE):
        super().__init__(config, self._logits, vocab_size=vocab_size)
        self._script, self._final, self._prompts = script, final, []

    def forward(self, spans):
        logits = super().forward(spans)
        ended = [self.slots[span.slot] for span in spans if span.wanted and not span.is_step]
        self._prompts += [prompt for prompt in ended if prompt not in self._prompts]
        return logits

    def _logits(self, tokens):
        prompts = [prompt for prompt in self._prompts if list(tokens[: len(prompt)]) == prompt]
        prompt = max(prompts, key=len, default=tokens)
        script, step = self._script(prompt), len(tokens) - len(prompt)
        logits = np.zeros(self.capabilities.vocab_size, np.float32)
        logits[script[step] if step < len(script) else self._final] = 30
        return logits
