"""A stand-in model that wants to write a given text, with a real tokenizer, grammar and reader around it."""

import functools
import json
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

from launcher.chat.conversation import Conversation
from launcher.chat.messages import Message
from launcher.chat.model import ChatModel, Turn
from launcher.chat.templates import ChatTemplates
from launcher.chat.tools import ToolOffer
from shard.grammar.widths import Source
from shard.sampling.grammar import GrammarCompiler
from shard.text import TextStream, Vocabulary
from shard.types import FinishReason, GeneratedText, Generation, Token
from tests.support.models import SMOLLM2, real_model

END = "<|the end|>"
SPECIAL_TAGS = [
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|python_tag|>",
    "<|eot_id|>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|constrain|>",
    "<|end|>",
    "<|tool_call_end|>",
    "<|eom|>",
    "<|python_start|>",
    "<|python_end|>",
]
PLAIN_TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>"]
_CLOSERS = [
    b'"',
    b"'",
    b"}",
    b"]",
    b")",
    b"</parameter>",
    b"</arg_value>",
    b'<|"|>',
    b"</function>",
    b"</atem:parameter>",
]


CHATML = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def asking(*tools, choice="auto", several=None, **fields):
    """A conversation of one question."""
    offer = ToolOffer.of(tools, choice, several=several)
    return Conversation([Message(role="user", content="When is high tide?")], offer=offer, **fields)


def shaped(*required, **kinds):
    """An object's schema. A kind is the name of a type, or a schema."""
    properties = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in kinds.items()}
    return {"type": "object", "properties": properties, "required": list(required)}


class Reply(NamedTuple):
    thought: str = ""
    content: str = ""
    calls: list = []  # noqa: RUF012 (it is never changed)
    reason: str = "tool_calls"
    vetoes: int = 0  # how often the model could not have the token that it wanted


class Writer:
    def __init__(self, tokenizer):
        tokenizer.add_special_tokens([END])
        self.eos = tokenizer.token_to_id(END)
        self.vocabulary = Vocabulary(tokenizer, None, frozenset([self.eos]))
        self.compiler = GrammarCompiler(tokenizer.to_str, [self.eos], tokenizer.get_vocab_size())
        self.texts = self.compiler._load_tokens().tokens
        self._ids = {text: id_ for id_, text in enumerate(self.texts)}

    def model(self, template, **settings):
        tokens = {"bos_token": "<s>", "eos_token": END}
        return ChatModel(ChatTemplates({"chat_template": template, **tokens}), self.vocabulary, **settings)

    def starts(self, text):
        """The tokens with which the text can start, the longest first."""
        return [
            self._ids[text[:size]] for size in range(min(len(text), 80), 0, -1) if text[:size] in self._ids
        ]

    def write(self, constraint, text, rng=None, most=2000):
        """Tokens and vetoes. Without `rng` it takes the longest token. A veto makes it skip or close."""
        left, tokens, vetoes = text.encode(), [], 0
        while len(tokens) < most and self.eos not in tokens[-1:]:
            starts = self.starts(left) or [self.eos]
            is_free = rng and starts[0] not in self.vocabulary.special_ids
            token = rng.choice(starts) if is_free and rng.random() < 0.5 else starts[0]
            if constraint and constraint.is_masking:
                allowed = constraint.allowed_ids(token)
                is_granted = token in allowed and constraint.takes(token)
            else:
                is_granted = not constraint or constraint.takes(token)
                allowed = None if is_granted else constraint.allowed_ids(token)
            if not is_granted:
                vetoes += 1
                token = self._second_best(set(allowed.tolist()), starts)
                assert constraint.takes(token)
            tokens.append(token)
            left = left[len(self.texts[token]) :] if token in starts else left[1:]
        return tokens, vetoes

    def _second_best(self, allowed, starts):
        closers = [token for text in _CLOSERS for token in self.starts(text)]
        solid = (token for token in allowed if not self.texts[token].isspace())
        wanted = (token for token in [*starts, self.eos, *closers] if token in allowed)
        found = next(wanted, None)
        return (
            max(solid, key=lambda token: (len(self.texts[token]), -token), default=min(allowed))
            if found is None
            else found
        )

    def reply(self, model, conversation, text, rng=None, most=2000, grammar=""):
        turn = Turn(model, conversation)
        source = Source(conversation.answer, grammar, turn.grammar_after, turn.frames)
        tokens, vetoes = self.write(
            self.compiler.constraint(source) if turn.frames or grammar else None, text, rng, most
        )
        answer, stream, pieces = turn.answer(), TextStream(self.vocabulary, self.vocabulary.word), []
        for count, token in enumerate(tokens, 1):
            reason = FinishReason.EOS_TOKEN if token == self.eos else FinishReason.LENGTH
            ending = GeneratedText("", count, reason, None) if count == len(tokens) else None
            spelt = Token(
                token, np.nan, stream.push(token, last=bool(ending)), token in self.vocabulary.special_ids
            )
            pieces += answer.add(Generation(0, spelt, ending))
            if answer.finish_reason:
                break
        thought = "".join(piece.text for piece in pieces if piece.is_thought)
        content = "".join(piece.text for piece in pieces if not (piece.is_thought or piece.tool))
        return Reply(thought, content, _calls(answer, pieces), answer.finish_reason, vetoes)

    def read_whole(self, model, conversation, text):
        """The calls in a reply that comes as one token."""
        answer, ending = (
            Turn(model, conversation).answer(),
            GeneratedText("", 1, FinishReason.EOS_TOKEN, None),
        )
        [word] = self.starts(b"a")
        return _calls(answer, answer.add(Generation(0, Token(word, np.nan, text, False), ending)))


def _calls(answer, pieces):
    calls = [[piece for piece in pieces if piece.tool and piece.call == n] for n in range(answer.whole_calls)]
    return [(parts[0].tool, json.loads("".join(part.text for part in parts))) for parts in calls]


@functools.cache
def writer(name=SMOLLM2, further_tags=()):
    """With the tags of every format of calls added to a real tokenizer."""
    tokenizer = Tokenizer.from_file(f"{real_model(name)}/tokenizer.json")
    tokenizer.add_special_tokens([*SPECIAL_TAGS, *further_tags])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in PLAIN_TAGS])
    return Writer(tokenizer)
