"""Which of a checkpoint's files make up its tokenizer and its chat templates, and what they set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.own_code import own_tokenizer_class
from shard.checkpoint.source import Source
from shard.checkpoint.word_patterns import word_pattern
from shard.families.value_types import LIST, NUMBER, OBJECT, SWITCH, TEXT, Kind, check_kinds
from shard.system.files import read_bytes, read_json, read_text, some
from shard.types import SetupError

FAST = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TEKKEN = "tekken.json"
SIDE_FILES = (SETTINGS, "special_tokens_map.json", "added_tokens.json")
_SLOW = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", TEKKEN, "vocab.txt"),
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_PROCESSOR = "processor_config.json"  # where the first processors kept their template
MORE_TEMPLATES = "additional_chat_templates"
TOKENIZER_NAMES = (FAST, *_SLOW, "merges.txt", *SIDE_FILES, *_TEMPLATE_FILES, _PROCESSOR)

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_KINDS = {
    "add_prefix_space|clean_up_tokenization_spaces|legacy|do_lower_case|split_special_tokens": SWITCH,
    "use_default_system_prompt|spaces_between_special_tokens|from_slow|fix_mistral_regex": SWITCH,
    "strip_accents|tokenize_chinese_chars": SWITCH,
    "model_max_length": NUMBER,
    "tokenizer_class|completion_template": TEXT,
    "additional_special_tokens|fast_tokenizer_files": LIST,
    "added_tokens_decoder|model_specific_special_tokens": OBJECT,
    "extra_special_tokens": Kind(lambda value: isinstance(value, list | dict), "a list or an object"),
    "|".join(ROLES): Kind(lambda token: isinstance(content_of(token), str), "the token's text"),
}

Settings = dict[str, Any]


@dataclass(frozen=True)
class TokenizerFiles:
    """Local files, all downloaded."""

    folder: Path
    vocabulary: list[Path]  # tokenizer.json, or what it has to be converted from
    side_files: list[Path]
    templates: list[Path]
    override: Path | None  # --tokenizer-config-path
    runs_code: bool  # whether it has a class of its own, which the user trusts
    code: list[Path]
    model_type: str  # by which transformers may choose the tokenizer's class

    @classmethod
    def find(
        cls, checkpoint: Checkpoint, override: str | None = None, trusted: bool = False
    ) -> "TokenizerFiles":
        source = checkpoint.holder_of(FAST, *_SLOW)
        if source is None:
            raise SetupError(
                f"{checkpoint.source.name} has no tokenizer ({FAST}, tokenizer.model, or vocab.json with "
                f"merges.txt); it holds {some(checkpoint.source.names(), 8)}",
                "add the base model's: AutoTokenizer.from_pretrained(BASE).save_pretrained(FOLDER).",
            )
        settled = checkpoint.holder_of(SETTINGS) or source
        nearest = checkpoint.holder_of(*SIDE_FILES) or settled  # an adapter may have only the older files
        holders = {name: nearest if nearest.has(name) else settled for name in SIDE_FILES}
        settings = _read_settings(settled.path(SETTINGS)) if settled.has(SETTINGS) else {}
        if versions := settings.get("fast_tokenizer_files"):
            raise SetupError(
                f"{SETTINGS} of {settled.name} leaves the choice among {versions!r:.200} to transformers",
                f"copy the right one to {FAST}, and remove fast_tokenizer_files.",
            )
        runs_code = own_tokenizer_class(settings, settled.name, trusted) is not None
        vocabulary = source.fetch(_vocabulary_names(source, runs_code))
        for path in vocabulary:
            read_bytes(path, 0)
        chatty = checkpoint.holder_of(*_TEMPLATE_FILES, SETTINGS) or source
        # transformers reads chat_template.json only for a multimodal model's processor.
        is_text_only = not any(map(checkpoint.spec.raw.get, ("text_config", "vision_config")))
        is_overruled = is_text_only and chatty == settled and settings.get("chat_template")
        templates: tuple[str, ...] = _TEMPLATE_FILES[:1] if is_overruled else _TEMPLATE_FILES
        if not is_text_only and chatty.json(_PROCESSOR).get("chat_template"):
            templates += (_PROCESSOR,)
        return cls(
            folder=source.folder,
            vocabulary=vocabulary,
            side_files=[holder.path(name) for name, holder in holders.items() if holder.has(name)],
            templates=chatty.fetch(filter(chatty.has, (*templates, *_more_templates(chatty)))),
            override=Path(override).expanduser().absolute() if override else None,
            code=settled.code() if runs_code else [],
            runs_code=runs_code,
            model_type=checkpoint.spec.model_type,
        )

    @property
    def needs_conversion(self) -> bool:
        return self.runs_code or self.vocabulary[0].name != FAST

    @property
    def is_tekken(self) -> bool:
        return self.vocabulary[0].name == TEKKEN and not self.runs_code

    @property
    def overrides_template(self) -> bool:
        return self.override is not None and "chat_template" in read_json(self.override)

    @property
    def paths(self) -> list[Path]:
        return [
            *self.vocabulary,
            *self.side_files,
            *self.templates,
            *self.code,
            *filter(None, [self.override]),
        ]

    def settings(self) -> Settings:
        """tokenizer_config.json, with what older savers put in files of their own, and its `word_pattern`."""
        files = {path.name: _read_settings(path) for path in self.side_files}
        settings = files.get(SETTINGS, {})
        if "added_tokens_decoder" not in settings or len({path.parent for path in self.side_files}) > 1:
            settings |= files.get("special_tokens_map.json", {})
            settings["added_tokens"] = files.get("added_tokens.json", {})
        settings["word_pattern"] = None if self.runs_code else word_pattern(self.model_type, settings)
        return {"bos_token": "<s>", "eos_token": "</s>"} | settings if self.is_tekken else settings

    def chat_settings(self) -> Settings:
        """The template files and then the override win over tokenizer_config.json."""
        settings, templates = self.settings(), {}
        home = next((path for path in self.side_files if path.name == SETTINGS), self.folder / SETTINGS)
        for path in reversed(self.templates):
            if path.suffix == ".json":
                settings["chat_template"], home = read_json(path).get("chat_template"), path
            else:
                templates[path.stem if path.parent.name == MORE_TEMPLATES else "default"] = read_text(path)
        if templates:
            listed = [{"name": name, "template": text} for name, text in sorted(templates.items())]
            settings["chat_template"] = templates["default"] if list(templates) == ["default"] else listed
        if self.override:
            settings |= (override := _read_settings(self.override))
            home = self.override if "chat_template" in override else home
        named_templates(settings, home)
        return settings


def tokenizer_names(source: Source) -> list[str]:
    """Each of its files that may be part of a tokenizer, whichever model it is served with."""
    return list(filter(source.has, (*TOKENIZER_NAMES, *_more_templates(source))))


def _more_templates(source: Source) -> list[str]:
    return [f"{MORE_TEMPLATES}/{name}" for name in source.inside(MORE_TEMPLATES).names()]


def _vocabulary_names(source: Source, runs_code: bool) -> list[str]:
    if source.has(FAST) and not runs_code:
        return [FAST]
    names = list(filter(source.has, (FAST, *_SLOW, "merges.txt")))
    if names == ["vocab.json"]:
        raise SetupError(f"{source.name} has vocab.json and no merges.txt", "copy the whole tokenizer.")
    if TEKKEN in names and len(names) > 1 and not runs_code:
        raise SetupError(
            f"{source.name} has several tokenizers and no {FAST}: {some(names)}",
            "keep only the one that the model was trained with.",
        )
    return names


def named_templates(settings: Settings, where: Path | str = SETTINGS) -> dict[str, str]:
    """The chat templates by name. A single one is the default."""
    declared = settings.get("chat_template")
    fix = 'make it a Jinja template, or a list of objects such as {"name": "default", "template": "..."}.'
    if isinstance(declared, str | None):
        return {"default": declared} if declared else {}
    if not isinstance(declared, list):
        raise SetupError(f"chat_template in {where} is not text", fix)
    for number, entry in enumerate(declared, 1):
        for key in ("name", "template"):
            if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
                keys = (
                    f"; its keys are {some(list(map(repr, entry)))}"
                    if isinstance(entry, dict) and entry
                    else ""
                )
                raise SetupError(f'Entry {number} of chat_template in {where} has no "{key}" text{keys}', fix)
    return {entry["name"]: entry["template"] for entry in declared}


def _read_settings(path: Path) -> Settings:
    settings = read_json(path)
    if path.name == "added_tokens.json":  # its keys are tokens, not names of settings
        return settings
    check_kinds(settings, str(path), _KINDS)
    for token in (*(settings.get("added_tokens_decoder") or {}).values(), *map(settings.get, ROLES)):
        if isinstance(token, dict):
            check_kinds(token, f"The token {token.get('content')!r} in {path}", {"|".join(FLAGS): SWITCH})
    for key in ("add_bos_token", "add_eos_token"):
        if not isinstance(settings.get(key), bool | None):
            raise SetupError(
                f"In {path}, {key} is {settings[key]!r}, not true or false", f"make {key} {SWITCH.wording}."
            )
    return settings


def token_of(settings: Settings, role: str) -> str | None:
    """The text of the token in a role such as eos_token."""
    text: str | None = content_of(settings.get(role))
    return text


def further_roles(settings: Settings) -> dict[str, str]:
    """Tokens in roles that only some models have, such as image_token. A template may name them."""
    named = {key: token for key, token in settings.items() if key.endswith("_token") and key not in ROLES}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        named |= settings[key] if isinstance(settings.get(key), dict) else {}
    return {
        role: text for role, token in named.items() if isinstance(text := content_of(token), str) and text
    }


def content_of(token: object) -> Any:
    return token.get("content") if isinstance(token, dict) else token
