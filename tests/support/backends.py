"""Back ends that need no torch, whose outputs a test can work out."""

import zlib

import numpy as np

from shard.backends.base import Capabilities, check_spans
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


class ScriptedBackend(FakeBackend):
    """Favours the tokens of `script(prompt)` in turn, and `final` after them."""

    def __init__(self, config, script, final, vocab_size=VOCAB_SIZE):
        super().__init__(config, self._logits, vocab_size)
        self._script, self._final, self._prompts = script, final, []

    def prefill(self, spans):
        self._prompts += [list(span.tokens) for span in spans if list(span.tokens) not in self._prompts]
        return super().prefill(spans)

    def _logits(self, tokens):
        prompts = [prompt for prompt in self._prompts if list(tokens[: len(prompt)]) == prompt]
        prompt = max(prompts, key=len, default=tokens)
        script, step = self._script(prompt), len(tokens) - len(prompt)
        logits = np.zeros(self.capabilities.vocab_size, np.float32)
        logits[script[step] if step < len(script) else self._final] = 30
        return logits
