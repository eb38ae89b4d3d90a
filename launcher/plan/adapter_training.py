"""Whether an adapter meets the weights and the tokens that it was trained with.

What is certainly otherwise is refused. What may be is returned as doubts, for a warning.
"""

import os
import re
from dataclasses import replace
from functools import cached_property

from launcher.settings.options import Options
from shard.checkpoint.adapter import ADAPTER_CONFIG
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.source import Source
from shard.checkpoint.tokenizer import FAST, SETTINGS, TokenizerFiles, named_templates, token_of
from shard.files import some
from shard.lora.base_model import check_base
from shard.lora.settings import MERGE_INSTEAD, LoraSettings
from shard.types import SetupError

_SHORTEST_COMMIT = 7
# Trainers and transformers add such tokens, and no prompt holds one.
_UNUSED_ROLES = ("pad_token", "unk_token", "mask_token")
_PADDING = re.compile(r"\W+pad\W+", re.IGNORECASE)  # even after the role has passed to another


class ServedBase:
    def __init__(self, options: Options, checkpoint: Checkpoint) -> None:
        self._options, self._checkpoint = options, checkpoint
        self.model_id = checkpoint.manifest.model_id if checkpoint.manifest else options.model_id or ""

    def doubts_about(self, settings: LoraSettings, source: Source) -> list[str]:
        """Each continues a sentence that begins with the adapter's name."""
        return [*self._check_weights(settings), *self._check_revision(settings), *self._check_text(source)]

    def _check_weights(self, settings: LoraSettings) -> list[str]:
        if base := self._checkpoint.merged_into:
            if os.path.realpath(settings.base) == os.path.realpath(self.model_id):  # hub ids too
                return []
            raise SetupError(
                f"It would be applied on top of {self.model_id}, which is an adapter merged into {base}",
                f"pass {base} as --model-id, and list both adapters in --lora-adapters. If it was trained on "
                f"the merged model, set base_model_name_or_path in its {ADAPTER_CONFIG} to {self.model_id}.",
            )
        if check_base(settings.base, self.model_id, self._checkpoint.source.folder):
            return []
        return [
            f"was made for {settings.base!r:.200}, and nothing confirms that {self.model_id} is that model"
        ]

    def _check_revision(self, settings: LoraSettings) -> list[str]:
        """Two commits often differ in their README alone, so this refuses nothing."""
        wanted, manifest = settings.revision, self._checkpoint.manifest
        commit = (manifest.model_sha if manifest else self._checkpoint.source.sha) or ""
        is_commit = len(wanted) >= _SHORTEST_COMMIT and commit.startswith(wanted)
        can_choose = self._checkpoint.source.snapshot and not manifest
        if is_commit or wanted == ((can_choose and self._options.revision) or "main") or not wanted:
            return []
        advice = "which --revision can choose" if can_choose else "which may not be the one that is served"
        return [f"was made for revision {wanted!r:.200} of its base, {advice}"]

    def _check_text(self, source: Source) -> list[str]:
        home = self._checkpoint.holder_of(FAST, SETTINGS)
        if home is None:  # the check of the tokenizer says so
            return []
        theirs = TokenizerFiles.find(replace(self._checkpoint, source=source, base=home))
        if set(theirs.paths) <= set(self._files.paths):
            return []
        own, served = theirs.chat_settings(), self._files.chat_settings()
        doubts = self._check_tokens(theirs, unused={token_of(own, role) for role in _UNUSED_ROLES})
        if named_templates(own) not in ({}, named_templates(served)):
            doubts.append("has its own chat template, and chats use the model's or --tokenizer-config-path's")
        if (ending := token_of(own, "eos_token")) not in (None, token_of(served, "eos_token")):
            doubts.append(f"ends its answers with {ending!r:.80}, so its requests may need that in `stop`")
        return doubts

    def _check_tokens(self, files: TokenizerFiles, unused: set[str | None]) -> list[str]:
        theirs = dict.fromkeys(files.added_tokens()) if self._files.needs_conversion else files.tokens()
        used = [token for token in sorted(theirs) if token not in unused and not _PADDING.fullmatch(token)]
        if new := [f"{token!r:.80}" for token in used if token not in self._tokens]:
            if self._files.needs_conversion:
                return [f"declares {some(new)}, which the base model's tokenizer may lack"]
            raise SetupError(f"Its tokenizer adds {some(new)}, which the base model's lacks", MERGE_INSTEAD)
        if moved := [f"{token!r:.80}" for token in used if theirs[token] not in (None, self._tokens[token])]:
            raise SetupError(
                f"Its tokenizer and the base model's differ in the ids of {some(moved)}", MERGE_INSTEAD
            )
        return []

    @cached_property
    def _files(self) -> TokenizerFiles:
        return TokenizerFiles.find(self._checkpoint, self._options.tokenizer_config_path)

    @cached_property
    def _tokens(self) -> dict[str, int | None]:
        return self._files.tokens()
