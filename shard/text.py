"""Text to tokens, and tokens to streamed text."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer

from shard.system.files import read_optional_json
from shard.types import LimitError, SetupError, Token

_INCOMPLETE = "\ufffd"  # what the bytes of half a character decode to
_CHARACTER_TOKENS = 4  # a character has at most four bytes
_MAX_HELD_CHARACTERS = 32
_WORD_END = re.compile(r"[^\W_]\W")  # after which any tokenizer begins afresh
_HEAD_CHARACTERS = 64
_SPLICE_TOKENS = 1024  # far more than a cut between words can change
_LONGEST_WORD = 65_536  # characters; a longer run with no break is cut anyway
_STRIDE = 2**6 * 3**2 * 5 * 7  # skipping a multiple of this keeps the tokens of a repeated pattern in step
_ALWAYS_COUNTED = 20_000  # characters; a refusal of a prompt this short gives its exact length
# How a byte-level vocabulary spells bytes: a visible one as itself, and the others from U+0100 on.
_UNSEEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
# Only generation_config.json lists these, and a fine-tune's is often made anew from config.json.
_TURN_ENDS = {
    "gemma4": ("<turn|>", "<|tool_response>"),
    "gpt_oss": ("<|return|>", "<|call|>"),
    "muse_glimmer": ("<|eot|>",),
    "olmo3": ("<|im_end|>",),
}

LETTER_OF = {byte: chr(0x100 + _UNSEEN.index(byte) if byte in _UNSEEN else byte) for byte in range(256)}
BYTE_OF = {letter: byte for byte, letter in LETTER_OF.items()}


class PromptTooLongError(LimitError):
    """The first `characters` of a prompt have `tokens` tokens, far over the limit. The rest was not read."""

    def __init__(self, tokens: int, characters: int, limit: int) -> None:
        super().__init__(
            f"The prompt has {tokens} tokens in its first {characters} characters, and the limit is {limit}. "
            "Shorten it, set `truncate`, or raise --max-input-tokens"
        )
        self.tokens = tokens
        self.characters = characters


class Vocabulary:
    """A model's tokenizer, with the ids that begin and end its texts. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, bos_id: int | None, eos_ids: frozenset[int]) -> None:
        if tokenizer.padding or tokenizer.truncation:  # one that is shared may be in use, and has neither
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self.tokenizer = tokenizer
        self._digest = b""  # of the file that the tokenizer came from
        self.bos_id = bos_id
        self.eos_ids = eos_ids
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = eos_ids | {token_id for token_id, token in added.items() if token.special}
        # What the tokenizer puts around a text.
        probe = tokenizer.encode("a")
        body = [place for place, owner in enumerate(probe.sequence_ids) if owner is not None]
        self._opening: list[int] = probe.ids[: body[0]] if body else probe.ids
        self._closing: list[int] = probe.ids[body[-1] + 1 :] if body else []
        self.word: list[int] = [probe.ids[body[-1]]] if body else []  # behind it, no space is dropped
        # The tokens on which a SentencePiece model falls back for a character that it lacks.
        spelt = {byte: tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        self._byte_ids = {byte: id_ for byte, id_ in spelt.items() if id_ is not None}
        falls_back = all(
            byte in self._byte_ids and tokenizer.decode([self._byte_ids[byte]]) == _INCOMPLETE
            for byte in _INCOMPLETE.encode()
        )
        self._bytes = {id_: byte for byte, id_ in self._byte_ids.items()} if falls_back else {}
        self._texts: dict[int, str] = {}

    @classmethod
    def load(cls, folder: str | Path, others: Iterable["Vocabulary"] = ()) -> "Vocabulary":
        """It shares the tokenizer of any other with the same tokenizer.json, since one takes tens of MB."""
        path = Path(folder) / "tokenizer.json"
        try:
            digest = hashlib.sha256(path.read_bytes()).digest()
            known = next((each.tokenizer for each in others if each._digest == digest), None)
            tokenizer = Tokenizer.from_file(str(path)) if known is None else known
        except Exception as error:  # the library raises nothing narrower
            fix = "download it again, or upgrade `tokenizers` if a newer release wrote it."
            raise SetupError(f"Cannot read the tokenizer {path}: {error}", fix) from error
        bos_ids, eos_ids = (_declared_ids(Path(folder), tokenizer, role) for role in ("bos", "eos"))
        vocabulary = cls(tokenizer, next(iter(bos_ids + eos_ids), None), frozenset(eos_ids))
        vocabulary._digest = digest
        return vocabulary

    def encode(
        self, text: str, add_special_tokens: bool | None = True, truncate: int = 0, limit: int = 0
    ) -> list[int]:
        """With None, special tokens are added unless the text has its own, as a chat prompt does.

        `truncate` keeps that many tokens, counting the added ones, and drops text from the left.
        `limit` bounds the work: a text whose start is already far over it raises PromptTooLongError.
        One that is only a little over is returned, so that the caller's refusal can give its length.
        """
        if limit and not 0 < truncate <= limit:
            self._check_start(text, limit)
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

    def _check_start(self, text: str, limit: int) -> None:
        span = 8 * limit + _ALWAYS_COUNTED
        while span < len(text):
            if (tokens := len(self._tokenize(text[:span]))) > limit + _SPLICE_TOKENS:
                raise PromptTooLongError(tokens, span, limit)
            span *= 4

    def _tokenize_ends(self, text: str, count: int) -> list[int]:
        """Right in the first token and the last `count`, with a long middle skipped.

        Only where the cut falls in a run of _LONGEST_WORD may the same text be divided into other tokens.
        """
        span = 8 * (count + _SPLICE_TOKENS)
        while (start := len(text) - span) > _HEAD_CHARACTERS:
            boundary = _WORD_END.search(text, start, start + span // 2)
            if boundary or span >= 2 * _LONGEST_WORD:
                cut = boundary.start() if boundary else start - (start - _HEAD_CHARACTERS) % _STRIDE
                ids = self._tokenize(text[:_HEAD_CHARACTERS] + text[cut:])
                if len(ids) >= count + _SPLICE_TOKENS:
                    return ids
            span *= 2
        return self._tokenize(text)

    def decode(self, ids: Sequence[int]) -> str:
        if self._bytes and not self._bytes.keys().isdisjoint(ids):
            ids = self._with_valid_bytes(ids)
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def _with_valid_bytes(self, ids: Sequence[int]) -> list[int]:
        """The tokenizer would replace a whole run of byte tokens, good characters too, for one bad byte."""
        valid: list[int] = []
        for are_bytes, run in groupby(filter(self.knows, ids), self._bytes.__contains__):
            if are_bytes:
                text = bytes(self._bytes[id_] for id_ in run).decode(errors="replace")
                valid += (self._byte_ids[byte] for byte in text.encode())
            else:
                valid += run
        return valid

    def knows(self, token_id: int) -> bool:
        """A model may have more embeddings than its tokenizer has tokens. The others have no text."""
        return self.tokenizer.id_to_token(token_id) is not None

    def token(self, token_id: int, logprob: float) -> Token:
        """A token as it reads in the middle of a text, where a word has its leading space."""
        if (text := self._texts.get(token_id)) is None:
            text = self._texts[token_id] = self.decode([*self.word, token_id])[len(self.decode(self.word)) :]
        return Token(token_id, logprob, text, token_id in self.special_ids)

    def spellings(self, ids: Sequence[int]) -> Iterator[str]:
        """The texts of a prompt's tokens, as they would be if the model had generated them."""
        stream = TextStream(self, self.word)
        return (stream.push(id_, last=place == len(ids)) for place, id_ in enumerate(ids, 1))

    def as_first(self, token: Token) -> Token:
        """The token as it reads at the start of a text, where SentencePiece drops a word's leading space.

        A chat's reply is a text of its own: this is for its first token that is not special, and for that
        token's alternatives.
        """
        dropped = len(self.token(token.id, 0).text) - len(self.decode([token.id]))
        return token._replace(text=token.text[dropped:]) if dropped > 0 else token


def _declared_ids(folder: Path, tokenizer: Tokenizer, role: str) -> list[int]:
    """Every id that any of the model's files, or its family, gives this role."""
    ids: list[int | None] = []
    config = read_optional_json(folder / "config.json")
    text_model = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    for content in (read_optional_json(folder / "generation_config.json"), config, text_model):
        declared = content.get(f"{role}_token_id")
        ids += declared if isinstance(declared, list) else [declared]
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        declared = read_optional_json(folder / name).get(f"{role}_token")
        text = declared.get("content") if isinstance(declared, dict) else declared
        if isinstance(text, str):
            ids.append(tokenizer.token_to_id(text))
            break
    if role == "eos":
        ids += map(
            tokenizer.token_to_id, _TURN_ENDS.get(str(config.get("model_type")).removesuffix("_text"), ())
        )
    return [id_ for id_ in ids if isinstance(id_, int) and id_ >= 0 and tokenizer.id_to_token(id_)]


class TextStream:
    """Decodes an output a token at a time, at a cost that does not grow with its length.

    Tokenizers space a token by what precedes it, so each is decoded behind the last few.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._prompt_tail = list(prompt[-1:])
        self._context = self._prompt_tail
        self._held = ""  # ends in U+FFFD, which the next token may turn into a character
        self._before_last_push = self._context, self._held, False

    def push(self, token: int, *, last: bool = False) -> str:
        """The text that `token` completes: empty in the middle of a character, unless it is the last."""
        self._before_last_push = self._context, self._held, last
        piece, self._held = self._read(token, *self._before_last_push)
        if piece or self._vocabulary.knows(token):
            self._context = [*self._context, token][-_CHARACTER_TOKENS if self._held else -1 :]
        return piece

    def alternative(self, token_id: int, logprob: float) -> Token:
        """A token with the text that it would have had in place of the one pushed last."""
        piece, _ = self._read(token_id, *self._before_last_push)
        return Token(token_id, logprob, piece, token_id in self._vocabulary.special_ids)

    def _read(self, token: int, context: list[int], held: str, last: bool) -> tuple[str, str]:
        """The text to send, and the text to hold."""
        decode = self._vocabulary.decode
        settled = len(decode(context)) - bool(held)
        text = held[:-1] + decode([*context, token])[settled:]
        if last or not text.endswith(_INCOMPLETE):
            return text, ""
        return ("", text) if len(text) <= _MAX_HELD_CHARACTERS else (text[:-1], _INCOMPLETE)

    def whole(self, output: Sequence[int]) -> str:
        """The text of the whole output, without special tokens."""
        special, decode = self._vocabulary.special_ids, self._vocabulary.decode
        context, plain = ([t for t in tokens if t not in special] for tokens in (self._prompt_tail, output))
        return decode(context + plain)[len(decode(context)) :]


class StopStrings:
    """Finds a stop string anywhere in the streamed text, also inside a token or across several."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._recent = ""

    def found_after(self, piece: str) -> bool:
        recent = self._recent = self._recent[-self._longest :] + piece
        return any(stop in recent for stop in self._stops)
