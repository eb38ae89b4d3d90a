"""The adapters that the back end holds, by the names that requests choose them with."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from shard.backends.base import Capabilities
from shard.config import ShardConfig
from shard.sampling.grammar import GrammarCompiler
from shard.text import Vocabulary
from shard.types import PLACEHOLDER_MODELS, Request, UnknownAdapterError


class Held(NamedTuple):
    """An adapter, or the base model."""

    place: int  # as a ForwardSpan's `adapter`. Another adapter may have it later
    serial: int  # which no other ever has
    vocabulary: Vocabulary
    grammars: GrammarCompiler


class Adapters:
    """Any thread may read, and one at a time may change it."""

    def __init__(self, config: ShardConfig, capabilities: Capabilities, vocabulary: Vocabulary) -> None:
        self._model_id, self._may_change = config.model_id, config.adapter_root is not None
        self._vocab_size, self._serials = capabilities.vocab_size, itertools.count(1)
        self.base = Held(0, 0, vocabulary, self._new_compiler(vocabulary))
        self.by_name: dict[str, Held] = {}  # replaced, and never edited
        folders = dict(config.adapter_tokenizers)
        for place, name in enumerate(capabilities.adapters, 1):
            self.add(name, place, self.vocabulary_in(folders.get(name)))

    def __iter__(self) -> Iterator[Held]:
        return iter((self.base, *self.by_name.values()))

    def vocabulary_in(self, folder: str | None) -> Vocabulary:
        return Vocabulary.load(folder, [each.vocabulary for each in self]) if folder else self.base.vocabulary

    def add(self, name: str, place: int, vocabulary: Vocabulary) -> None:
        alike = (each.grammars for each in self if _share_grammars(each.vocabulary, vocabulary))
        grammars = next(alike, None) or self._new_compiler(vocabulary)
        self.by_name = {**self.by_name, name: Held(place, next(self._serials), vocabulary, grammars)}

    def remove(self, name: str) -> None:
        self.by_name = {other: held for other, held in self.by_name.items() if other != name}

    def chosen_by(self, request: Request) -> Held:
        """Routers put the OpenAI routes' `model` field in `adapter_id`."""
        name, adapters = request.adapter_id, self.by_name
        if name in adapters:
            return adapters[name]
        if name in (None, self._model_id, *PLACEHOLDER_MODELS):
            return self.base
        if adapters or self._may_change:
            raise UnknownAdapterError(
                f"The adapter or model {name!r:.80} is not served. Choose "
                + (f"one of {', '.join(adapters)}, or " if adapters else "")
                + f"{self._model_id or 'tgi'} for the base model"
            )
        if request.add_special_tokens:  # only chat turns them off, and there any name will do
            raise UnknownAdapterError(
                f"The adapter_id {request.adapter_id!r:.80} is not served: no adapter is loaded. "
                "Start the server with --lora-adapters, or on /v1/completions set `model` to "
                f"{self._model_id or 'tgi'!r}"
            )
        return self.base

    def eos_ids(self, vocabulary: Vocabulary) -> set[int]:
        return {token for token in vocabulary.eos_ids if token < self._vocab_size}

    def _new_compiler(self, vocabulary: Vocabulary) -> GrammarCompiler:
        return GrammarCompiler(vocabulary.tokenizer.to_str, self.eos_ids(vocabulary), self._vocab_size)


def _share_grammars(one: Vocabulary, other: Vocabulary) -> bool:
    return one.tokenizer is other.tokenizer and one.eos_ids == other.eos_ids
