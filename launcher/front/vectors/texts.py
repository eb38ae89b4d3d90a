"""From texts to the windows that the model was trained on: with its prompt, its template and its length."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers

from launcher.chat.text_template import TextTemplate
from launcher.front.core.errors import ApiError, invalid
from shard.backends.base import Window
from shard.checkpoint.sentence_files import SentenceFiles

Texts = tuple[str] | tuple[str, str]  # one text, or a pair
Input = Texts | list[int]

# Of the texts whose encodings are held together, at up to 300 bytes a token. A longer text goes alone.
_CHARACTERS_AT_ONCE = 100_000


class Reading(NamedTuple):
    """What a request asks of all its inputs."""

    key: str  # that holds them, for messages
    kept_tokens: int | None = None  # None refuses an input that is too long
    keeps_end: bool = False
    prompt_name: str | None = None
    prompt: str | None = None


def empty(key: str) -> ApiError:
    return ApiError(400, "empty", f"Input validation error: `{key}` cannot be empty")


class TextReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        files: SentenceFiles,
        template: TextTemplate | None,
        longest: int,
        vocab_size: int,
        token_types: int,
    ) -> None:
        if files.lowercases:
            steps = filter(None, (normalizers.Lowercase(), tokenizer.normalizer))
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        self._tokenizer, self._files, self._template = tokenizer, files, template
        self._longest, self._vocab_size, self._token_types = longest, vocab_size, token_types
        self._special = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}

    def prompt(self, reading: Reading) -> str:
        prompts, name = self._files.prompts, reading.prompt_name
        if name is None:
            return self._files.default_prompt if reading.prompt is None else reading.prompt
        if reading.prompt is not None:
            raise invalid("`prompt` and `prompt_name` are both given: leave one out")
        if name not in prompts:
            known = (
                f"choose one of {', '.join(f'`{each}`' for each in prompts)}" if prompts else "it has none"
            )
            raise invalid(f"`prompt_name` is `{name:.100}`, which is not a prompt of this model: {known}")
        return prompts[name]

    def windows(self, inputs: Sequence[Input], reading: Reading) -> list[Window]:
        if isinstance(inputs[0], list):
            if reading.prompt_name is not None or reading.prompt is not None:
                raise invalid("a prompt cannot be put before token ids: send text")
            made: Iterable[Window] = (self._of_ids(list(ids), reading) for ids in inputs)  # type: ignore[arg-type]
        else:
            made = self._of_texts(inputs, reading)  # type: ignore[arg-type]
        windows = []
        for number, (given, window) in enumerate(zip(inputs, made, strict=True)):
            where = f" (at index {number})" * (len(inputs) > 1)
            self._check(window, reading.key, isinstance(given, tuple) and len(given) > 1, where)
            windows.append(window)
        return windows

    def _check(self, window: Window, key: str, is_pair: bool, where: str) -> None:
        """The shard would refuse the whole call, with the texts of other requests in it."""
        if not window.size:
            raise invalid(f"`{key}` has no tokens{where}")
        if window.shape[1] > self._longest:
            raise invalid(
                f"`{key}` must have at most {self._longest} tokens{' for both texts of a pair' * is_pair}. "
                f'Given: {window.shape[1]}{where}. Shorten it, or send `"truncate": true`'
            )
        unknown, kind = map(int, window[:2].max(1))
        if unknown >= self._vocab_size:
            token = self._tokenizer.id_to_token(unknown)
            raise invalid(f"the model has no embedding for {f'`{token}`' if token else unknown}{where}")
        if 0 < self._token_types <= kind:
            raise invalid(f"the model has no token type for the second text of a pair{where}: send one text")

    def _of_ids(self, ids: list[int], reading: Reading) -> Window:
        window = np.array([ids, [0] * len(ids)], np.int32)
        if not reading.kept_tokens:
            return window
        before = 0 if ids[0] not in self._special else 1
        sequences = np.full(len(ids), -1)
        sequences[before : len(ids) - (ids[-1] in self._special)] = 0
        return window[:, _kept(sequences, reading)]

    def _of_texts(self, inputs: Sequence[Texts], reading: Reading) -> Iterator[Window]:
        prompt = self.prompt(reading)
        unpooled = 0 if self._files.pools_prompt or self._template else self._length_of_prompt(prompt)
        if unpooled and reading.keeps_end and reading.kept_tokens:
            raise invalid("this model does not pool its prompt, so a text with one cannot be cut on the left")
        if self._template and not all(map(self._template.shows, {len(texts) for texts in inputs})):
            raise invalid("the model's template takes a pair where this is one text, or the reverse")
        for some in _groups(inputs, len(prompt)):
            # Unlike `encode`, it lets other threads run.
            encodings = self._tokenizer.encode_batch(
                [self._spelt(texts, prompt) for texts in some], add_special_tokens=not self._template
            )
            for texts, encoding in zip(some, encodings, strict=True):
                window = np.array([encoding.ids, encoding.type_ids], np.int32)
                if reading.kept_tokens and window.shape[1] > reading.kept_tokens:
                    window = window[:, self._cut(texts, prompt, encoding, reading)]
                if unpooled:
                    window = np.vstack([window, np.arange(window.shape[1]) >= unpooled])
                yield window

    def _spelt(self, texts: Texts, prompt: str) -> str | tuple[str, str]:
        if self._template:
            return self._template.render(texts, prompt)
        return (prompt + texts[0], texts[-1]) if texts[1:] else prompt + texts[0]

    def _length_of_prompt(self, prompt: str) -> int:
        """With the special tokens before it."""
        ids = self._tokenizer.encode(prompt).ids if prompt else []
        return len(ids) - (bool(ids) and ids[-1] in self._special)

    def _cut(self, texts: Texts, prompt: str, encoding: Encoding, reading: Reading) -> np.ndarray:
        """Which tokens stay. A template keeps its end, where the model gives its answer."""
        if not (template := self._template):
            return _kept(np.array([-1 if each is None else each for each in encoding.sequence_ids]), reading)
        if reading.keeps_end:
            raise invalid("this model reads its texts through a template, so they cannot be cut on the left")
        assert reading.kept_tokens
        shortest, other = (
            self._tokenizer.encode(
                template.render((*texts[:-1], filler), prompt), add_special_tokens=False
            ).ids
            for filler in ("a", "7")
        )
        if len(shortest) > reading.kept_tokens:
            cause = "the query leaves the text" if texts[1:] else "the template leaves the text"
            raise invalid(f"{cause} no room within {reading.kept_tokens} tokens")
        end = len(list(takewhile(bool, map(eq, shortest[::-1], other[::-1]))))
        return np.r_[: reading.kept_tokens - end, len(encoding) - end : len(encoding)]


def _groups(inputs: Sequence[Texts], prompt_length: int) -> Iterator[Sequence[Texts]]:
    first = characters = 0
    for number, texts in enumerate(inputs):
        own = prompt_length + sum(map(len, texts))
        if characters and characters + own > _CHARACTERS_AT_ONCE:
            yield inputs[first:number]
            first, characters = number, 0
        characters += own
    yield inputs[first:]


def _kept(sequences: np.ndarray, reading: Reading) -> np.ndarray:
    """`sequences` has each token's text, or -1 for a special one. Of a pair, the longer text is cut first.

    The tokenizer's own truncation is a setting that threads would share, and it pairs all the cut pieces.
    """
    assert reading.kept_tokens
    stays, places = sequences < 0, [np.flatnonzero(sequences == number) for number in range(2)]
    shorter, longer = sorted(places, key=len)
    if (room := reading.kept_tokens - int(stays.sum())) < 1 + bool(len(shorter)):
        raise invalid(f"{reading.kept_tokens} tokens leave no room beside the model's special ones")
    first = min(len(shorter), room // 2)
    for own, count in ((shorter, first), (longer, room - first)):
        stays[own[::-1][:count] if reading.keeps_end else own[:count]] = True
    return stays
