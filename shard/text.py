"""Text to tokens, and tokens to streamed text."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from shard.files import read_optional_json
from shard.types import SetupError, Token

_INCOMPLETE = "\ufffd"  # what the bytes of half a character decode to
_MAX_CONTEXT = 8
_WORD_END = re.compile(r"[^\W_]\W")  # after which any tokenizer begins afresh
_HEAD_CHARACTERS = 64
_SPLICE_TOKENS = 1024  # far more than the head and the splice can change


class Vocabulary:
    """A model's tokenizer, with the ids that begin and end its texts."""

    def __init__(self, tokenizer: Tokenizer, bos_id: int | None, eos_ids: frozenset[int]) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer = tokenizer
        self.bos_id = bos_id
        self.eos_ids = eos_ids
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = eos_ids | {token_id for token_id, token in added.items() if token.special}
        # What the tokenizer puts around a text.
        probe = tokenizer.encode("a")
        body = [place for place, owner in enumerate(probe.sequence_ids) if owner is not None]
        self._opening: list[int] = probe.ids[: body[0]] if body else probe.ids
        self._closing: list[int] = probe.ids[body[-1] + 1 :] if body else []

    @classmethod
    def load(cls, folder: str | Path) -> "Vocabulary":
        path = Path(folder) / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            fix = "download it again, or upgrade `tokenizers` if a newer release wrote it."
            raise SetupError(f"Cannot read the tokenizer {path}: {error}", fix) from error
        bos_ids, eos_ids = (_declared_ids(Path(folder), tokenizer, role) for role in ("bos", "eos"))
        return cls(tokenizer, next(iter(bos_ids + eos_ids), None), frozenset(eos_ids))

    def encode(self, text: str, add_special_tokens: bool | None = True, truncate: int = 0) -> list[int]:
        """With None, special tokens are added unless the text has its own, as a chat prompt does.

        `truncate` keeps that many tokens, counting the added ones, and drops text from the left.
        """
        body = self._tokenize_ends(text, truncate) if truncate else self._tokenize(text)
        opening, closing = self._opening, self._closing
        if add_special_tokens is None and opening and body[: len(opening)] == opening:
            body, closing = body[len(opening) :], []
        elif add_special_tokens is False:
            opening, closing = [], []
        if not truncate:
            return opening + body + closing
        room = max(truncate - len(opening) - len(closing), 0)
        return (opening + body[max(len(body) - room, 0) :] + closing)[:truncate]

    def _tokenize(self, text: str) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run and skips the offsets.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _tokenize_ends(self, text: str, count: int) -> list[int]:
        """Right in the first token and the last `count`. Every stream waits, so a long middle is skipped."""
        start = len(text) - 8 * (count + _SPLICE_TOKENS)
        if start > _HEAD_CHARACTERS and (boundary := _WORD_END.search(text, start)):
            ids = self._tokenize(text[:_HEAD_CHARACTERS] + text[boundary.start() :])
            if len(ids) >= count + _SPLICE_TOKENS:
                return ids
        return self._tokenize(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def token(self, token_id: int, logprob: float) -> Token:
        """A token read on its own, as prompt tokens and top-n alternatives are."""
        return Token(token_id, logprob, self.decode([token_id]), token_id in self.special_ids)


def _declared_ids(folder: Path, tokenizer: Tokenizer, role: str) -> list[int]:
    """Every id that any of the model's files gives this role."""
    ids: list[int | None] = []
    for name in ("generation_config.json", "config.json"):
        declared = read_optional_json(folder / name).get(f"{role}_token_id")
        ids += declared if isinstance(declared, list) else [declared]
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        declared = read_optional_json(folder / name).get(f"{role}_token")
        text = declared.get("content") if isinstance(declared, dict) else declared
        if isinstance(text, str):
            ids.append(tokenizer.token_to_id(text))
            break
    return [id_ for id_ in ids if isinstance(id_, int) and id_ >= 0 and tokenizer.id_to_token(id_)]


class TextStream:
    """Decodes an output a token at a time, at a cost that does not grow with its length.

    Tokenizers space a token by what precedes it, so each is decoded behind the last piece sent.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        # The shortest end of the prompt that begins on a whole character.
        tails = (list(prompt[-count:]) for count in range(1, _MAX_CONTEXT + 1))
        self._prompt_tail = next((tail for tail in tails if _INCOMPLETE not in vocabulary.decode(tail)), [])
        self._context = self._prompt_tail
        self._held: list[int] = []

    def push(self, token: int, *, last: bool = False) -> str:
        """The text that `token` completes: empty in the middle of a character, unless it is the last."""
        self._held.append(token)
        piece = self._after(self._context, self._held)
        if not last and (not piece or piece.endswith(_INCOMPLETE)):
            return ""
        self._context, self._held = self._held, []
        return piece

    def whole(self, output: Sequence[int]) -> str:
        """The text of the whole output, without special tokens."""
        special = self._vocabulary.special_ids
        context, plain = ([t for t in tokens if t not in special] for tokens in (self._prompt_tail, output))
        return self._after(context, plain)

    def _after(self, context: list[int], tokens: list[int]) -> str:
        decode = self._vocabulary.decode
        return decode(context + tokens)[len(decode(context)) :]


class StopStrings:
    """Finds a stop string anywhere in the streamed text, also inside a token or across several."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._recent = ""

    def found_after(self, piece: str) -> bool:
        recent = self._recent = self._recent[-self._longest :] + piece
        return any(stop in recent for stop in self._stops)
