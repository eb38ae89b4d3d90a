"""An adapter's own tokenizer files. Its ids must be the model's; its template and its end are its own."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from launcher.plan.model_folder import definitive_tokenizer, tokenizer_files
from launcher.settings.options import Options, origin_of
from shard.artifact import cache
from shard.checkpoint.definitive import write_definitive
from shard.checkpoint.opening import GENERATION_CONFIG, Checkpoint
from shard.checkpoint.source import Source
from shard.checkpoint.tokenizer import ROLES, Settings, TokenizerFiles, named_templates, token_of
from shard.lora.settings import MERGE_INSTEAD
from shard.system.files import read_json, some, write_json
from shard.types import SetupError

# Trainers and transformers add such tokens, and no prompt holds one.
_UNUSED_ROLES = ("pad_token", "unk_token", "mask_token")
_PADDING = re.compile(r"\W+pad\W+", re.IGNORECASE)  # even after the role has passed to another
_UNREAD = ("transformers_version", "_from_model_config", "pad_token_id", "use_cache")
_PROBE = "Tides  at 06:45 don't\n\n turn CafÉ 潮 "  # shows how a text is normalised, split and framed


@dataclass(frozen=True)
class Text:
    """How one model or adapter reads and writes text."""

    checkpoint: Checkpoint
    options: Options

    @cached_property
    def files(self) -> TokenizerFiles:
        return tokenizer_files(self.checkpoint, self.options)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return definitive_tokenizer(self.files, self.checkpoint, self.options)

    @cached_property
    def settings(self) -> Settings:
        return self.files.chat_settings()


class AdapterTexts:
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self._served, self._options = Text(checkpoint, options), options

    def check(self, source: Source, may_convert: bool) -> bool:
        """False if the ids cannot be compared before a tokenizer is converted."""
        own, served = self._of(source), self._served
        own.checkpoint.generation_config()
        try:
            served_paths = set(served.files.paths)
        except SetupError:  # the check of the model's tokenizer says so, and sizing needs none
            return True
        if set(own.files.paths) <= served_paths:
            return True
        has_one_layout = self._options.tgi_router and not own.files.overrides_template
        if has_one_layout and self._layout(own) != self._layout(served):
            raise SetupError(
                "It has its own chat template, or its own tokens in it, and TGI's router lays out every chat "
                "with the model's",
                "use the built-in front, or name one template for all with "
                f"{origin_of(self._options, 'tokenizer_config_path')}. Or {MERGE_INSTEAD}",
            )
        if not may_convert and (own.files.needs_conversion or served.files.needs_conversion):
            return False
        theirs, ours = own.tokenizer.get_vocab(), served.tokenizer.get_vocab()
        used = sorted(theirs.keys() - _unused_tokens(own))
        if new := [f"{token!r:.80}" for token in used if token not in ours]:
            raise SetupError(f"Its tokenizer adds {some(new)}, which the base model's lacks", MERGE_INSTEAD)
        if moved := [f"{token!r:.80}" for token in used if theirs[token] != ours[token]]:
            raise SetupError(
                f"Its tokenizer and the base model's differ in the ids of {some(moved)}", MERGE_INSTEAD
            )
        return True

    def folder(self, source: Source, model_dir: Path) -> Path | None:
        """What `model_dir` would hold for the adapter, without weights. None where nothing would differ."""
        own, served = self._of(source), self._served
        has_files = not set(own.files.paths) <= set(served.files.paths)
        if _generation(own) == _generation(served) and not (has_files and self._reads_otherwise(own)):
            return None
        config, generation = read_json(model_dir / "config.json"), own.checkpoint.generation_config()
        settings = own.settings | {"chat_template": self._template(own)}

        def build(folder: Path) -> None:
            write_json(folder / "config.json", config)
            if generation:
                write_json(folder / GENERATION_CONFIG, generation)
            write_definitive(own.tokenizer, settings, folder)

        # By content, so that adapters which were trained alike share a folder.
        content = hashlib.sha256(own.tokenizer.to_str().encode()).hexdigest()
        return cache.entry("views", cache.digest([config, generation, settings, content]), build)

    def _of(self, source: Source) -> Text:
        return Text(replace(self._served.checkpoint, overlay=source), self._options)

    def _template(self, text: Text) -> object:
        return text.settings.get("chat_template") or self._served.settings.get("chat_template")

    def _layout(self, text: Text) -> tuple[dict[str, str], dict[str, str | None]]:
        """The chat templates, and the tokens that they write."""
        templates = named_templates({"chat_template": self._template(text)})
        roles = [role for role in ROLES if any(role in template for template in templates.values())]
        return templates, {role: token_of(text.settings, role) for role in roles}

    def _reads_otherwise(self, own: Text) -> bool:
        def traits(text: Text) -> tuple[object, ...]:
            added = text.tokenizer.get_added_tokens_decoder().values()
            return (
                self._layout(text),
                [token_of(text.settings, role) for role in ("bos_token", "eos_token")],
                {(t.content, t.special, t.lstrip, t.rstrip) for t in added if t.content not in ignored},
                text.tokenizer.encode(_PROBE).ids,
            )

        ignored = _unused_tokens(own) | _unused_tokens(self._served)
        return traits(own) != traits(self._served)


def _unused_tokens(text: Text) -> set[str]:
    """A token that pads is often the end token too, or is written by the template."""
    in_use = {token_of(text.settings, role) for role in ROLES if role not in _UNUSED_ROLES}
    templates = " ".join(named_templates(text.settings).values())
    tokens = {token_of(text.settings, role) for role in _UNUSED_ROLES if role not in templates}
    added = (token.content for token in text.tokenizer.get_added_tokens_decoder().values())
    tokens |= {token for token in added if _PADDING.fullmatch(token)}
    return {token for token in tokens - in_use if token and token not in templates}


def _generation(text: Text) -> dict[str, Any]:
    return {key: value for key, value in text.checkpoint.generation_config().items() if key not in _UNREAD}
