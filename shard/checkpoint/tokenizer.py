"""One tokenizer.json that says it all, so that the shard, the front and TGI's router count alike.

transformers amends tokenizer.json from the files around it each time that it loads one. We make those
amendments once, and write a tokenizer_config.json that asks for no more.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.value_types import LIST, NUMBER, OBJECT, SWITCH, TEXT, Kind, check_kinds
from shard.files import read_bytes, read_json, read_optional_json, read_text, some, write_json
from shard.types import SetupError

FAST = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SIDE_FILES = (SETTINGS, "special_tokens_map.json", "added_tokens.json")
_SLOW = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "tekken.json", "vocab.txt"),
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_MORE_TEMPLATES = "additional_chat_templates"

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_KEPT = ("chat_template", "completion_template", "model_max_length", "clean_up_tokenization_spaces")
# The classes that obey add_bos_token and add_eos_token, each with its default for the former.
_ADDS_BOS = {"Llama": True, "CodeLlama": True, "Gemma": True, "Cohere": True, "GPTNeoX": False}
_KINDS = {
    "add_prefix_space|clean_up_tokenization_spaces|legacy|do_lower_case|split_special_tokens": SWITCH,
    "use_default_system_prompt|spaces_between_special_tokens|from_slow": SWITCH,
    "strip_accents|tokenize_chinese_chars": SWITCH,
    "model_max_length": NUMBER,
    "tokenizer_class|completion_template": TEXT,
    "additional_special_tokens": LIST,
    "added_tokens_decoder": OBJECT,
    "extra_special_tokens": Kind(lambda value: isinstance(value, list | dict), "a list or an object"),
    "|".join(_ROLES): Kind(lambda token: isinstance(_content(token), str), "the token's text"),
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

    @classmethod
    def find(cls, checkpoint: Checkpoint, override: str | None = None) -> "TokenizerFiles":
        source = checkpoint.holder_of(FAST, *_SLOW)
        if source is None:
            raise SetupError(
                f"{checkpoint.source.name} has no tokenizer ({FAST}, tokenizer.model, or vocab.json with "
                f"merges.txt); it holds {some(checkpoint.source.names(), 8)}",
                "add the base model's: AutoTokenizer.from_pretrained(BASE).save_pretrained(FOLDER).",
            )
        if not any(map(source.has, set(_SLOW) - {"vocab.json"} | {FAST, "merges.txt"})):
            raise SetupError(f"{source.name} has vocab.json and no merges.txt", "copy the whole tokenizer.")
        vocabulary = source.fetch([FAST] if source.has(FAST) else filter(source.has, (*_SLOW, "merges.txt")))
        for path in vocabulary:
            read_bytes(path, 0)
        settled = checkpoint.holder_of(SETTINGS) or source
        chatty = checkpoint.holder_of(*_TEMPLATE_FILES, SETTINGS) or source
        named = [f"{_MORE_TEMPLATES}/{name}" for name in chatty.inside(_MORE_TEMPLATES).names()]
        return cls(
            folder=source.folder,
            vocabulary=vocabulary,
            side_files=settled.fetch(filter(settled.has, SIDE_FILES)),
            templates=chatty.fetch(filter(chatty.has, (*_TEMPLATE_FILES, *named))),
            override=Path(override).expanduser().absolute() if override else None,
        )

    @property
    def needs_conversion(self) -> bool:
        return self.vocabulary[0].name != FAST

    @property
    def paths(self) -> list[Path]:
        return [*self.vocabulary, *self.side_files, *self.templates, *filter(None, [self.override])]

    def settings(self) -> Settings:
        """tokenizer_config.json, with what older savers put in files of their own."""
        files = {path.name: _read_settings(path) for path in self.side_files}
        settings = files.get(SETTINGS, {})
        if "added_tokens_decoder" not in settings:
            settings |= files.get("special_tokens_map.json", {})
            settings["added_tokens"] = files.get("added_tokens.json", {})
        return settings

    def added_tokens(self) -> set[str]:
        """The texts of those that any of the files declares."""
        settings = self.settings()
        declared = [*(settings.get("added_tokens_decoder") or {}).values(), *map(settings.get, _ROLES)]
        declared += settings.get("added_tokens", {})
        if not self.needs_conversion:
            declared += load_definitive(self.vocabulary[0], settings).get_added_tokens_decoder().values()
        return {str(_content(token)) for token in declared if token}

    def tokens(self) -> dict[str, int | None]:
        """Each text with its id. Before a conversion, only the texts of the added ones are known."""
        if self.needs_conversion:
            return dict.fromkeys(self.added_tokens())
        return dict(load_definitive(self.vocabulary[0], self.settings()).get_vocab())

    def chat_settings(self) -> Settings:
        """The template files and then the override win over tokenizer_config.json."""
        settings, templates = self.settings(), {}
        home = next((path for path in self.side_files if path.name == SETTINGS), self.folder / SETTINGS)
        for path in reversed(self.templates):
            if path.suffix == ".json":
                settings["chat_template"], home = read_json(path).get("chat_template"), path
            else:
                templates[path.stem if path.parent.name == _MORE_TEMPLATES else "default"] = read_text(path)
        if templates:
            listed = [{"name": name, "template": text} for name, text in sorted(templates.items())]
            settings["chat_template"] = templates["default"] if list(templates) == ["default"] else listed
        if self.override:
            settings |= (override := _read_settings(self.override))
            home = self.override if "chat_template" in override else home
        named_templates(settings, home)
        return settings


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
    for token in (*(settings.get("added_tokens_decoder") or {}).values(), *map(settings.get, _ROLES)):
        if isinstance(token, dict):
            check_kinds(token, f"The token {token.get('content')!r} in {path}", {"|".join(_FLAGS): SWITCH})
    for key in ("add_bos_token", "add_eos_token"):
        if not isinstance(settings.get(key), bool | None):
            raise SetupError(
                f"In {path}, {key} is {settings[key]!r}, not true or false", f"make {key} {SWITCH.wording}."
            )
    return settings


def load_definitive(path: Path, settings: Settings) -> Tokenizer:
    """The tokenizer in the file, as AutoTokenizer would apply it with these settings."""
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(
            f"{path} is there, but tokenizers {tokenizers.__version__} cannot read it: {error}",
            "download it again; if the model is newer than that release, upgrade tokenizers.",
        ) from error
    # Training often leaves these two switched on in the saved file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        _add_declared_tokens(tokenizer, settings)
        _frame(tokenizer, settings)
        _normalise_as_bert(tokenizer, settings)
        if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel) and settings.get("add_prefix_space"):
            tokenizer.pre_tokenizer.add_prefix_space = True
            _expect_prefix_space(tokenizer)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise SetupError(
            f"The special tokens declared beside {path} are malformed ({type(error).__name__}: {error})",
            f"restore {SETTINGS} and special_tokens_map.json as save_pretrained() wrote them.",
        ) from error
    return tokenizer


def write_definitive(tokenizer: Tokenizer, settings: Settings, folder: Path) -> None:
    """`folder` already has the model's config.json, whose ids stand in for tokens that nobody names."""
    config = read_optional_json(folder / "config.json")
    written: Settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    added = {index: token.content for index, token in tokenizer.get_added_tokens_decoder().items()}
    for role in _ROLES:
        index = config.get(f"{role}_id") if role in ("bos_token", "eos_token") else None
        token = _content(settings.get(role, added.get(index) if isinstance(index, int) else None))
        if token in added.values():  # naming any other would make transformers add it
            written[role] = token
    written["add_prefix_space"] = getattr(tokenizer.pre_tokenizer, "add_prefix_space", False)
    written |= {key: settings[key] for key in _KEPT if settings.get(key) is not None}
    (folder / FAST).write_text(tokenizer.to_str(), encoding="utf-8")
    write_json(folder / SETTINGS, written)


def token_of(settings: Settings, role: str) -> str | None:
    """The text of the token in a role such as eos_token."""
    text: str | None = _content(settings.get(role))
    return text


def _content(token: object) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _add_declared_tokens(tokenizer: Tokenizer, settings: Settings) -> None:
    special = [settings.get(role) for role in _ROLES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or []
        special += extra.values() if isinstance(extra, dict) else extra
    special = list(filter(None, special))
    special_texts = set(map(_content, special))

    known = {token.content: _flags(token) for token in tokenizer.get_added_tokens_decoder().values()}
    declared = dict(known)
    for text, _ in sorted(settings.get("added_tokens", {}).items(), key=lambda item: item[1]):
        declared.setdefault(text, {"normalized": text not in special_texts})
    for _, token in sorted(
        (settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])
    ):
        declared[token["content"]] = {flag: token[flag] for flag in _FLAGS if flag in token}
    for token in special:
        flags = {flag: token[flag] for flag in _FLAGS if flag in token} if isinstance(token, dict) else {}
        declared[_content(token)] = declared.get(_content(token), flags) | {"special": True}
    tokenizer.add_tokens(
        [AddedToken(text, **flags) for text, flags in declared.items() if flags != known.get(text)]
    )


def _flags(token: AddedToken) -> dict[str, bool]:
    return {flag: getattr(token, flag) for flag in _FLAGS}


def _family(settings: Settings) -> str:
    return str(settings.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")


def _normalise_as_bert(tokenizer: Tokenizer, settings: Settings) -> None:
    """BERT's classes overrule the file with their settings, and with their defaults too."""
    normalizer = tokenizer.normalizer
    is_bert = isinstance(normalizer, normalizers.BertNormalizer) and isinstance(
        tokenizer.model, models.WordPiece
    )
    if is_bert and _family(settings) in ("", "Bert", "DistilBert"):
        tokenizer.normalizer = normalizers.BertNormalizer(
            clean_text=normalizer.clean_text,
            handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
            strip_accents=settings.get("strip_accents"),
            lowercase=bool(settings.get("do_lower_case", True)),
        )


def _expect_prefix_space(tokenizer: Tokenizer) -> None:
    """RoBERTa's frame trims spaces from offsets, and would trim a letter for a space that the text lacks."""
    if isinstance(tokenizer.post_processor, processors.RobertaProcessing):
        state = json.loads(tokenizer.post_processor.__getstate__())
        tokenizer.post_processor = processors.RobertaProcessing(
            tuple(state["sep"]), tuple(state["cls"]), state["trim_offsets"], add_prefix_space=True
        )


def _frame(tokenizer: Tokenizer, settings: Settings) -> None:
    """Apply add_bos_token and add_eos_token. Where neither is set, a template in the file stands."""
    family = _family(settings)
    if family not in _ADDS_BOS:
        return
    if "add_bos_token" not in settings and "add_eos_token" not in settings:
        state = json.loads(tokenizer.post_processor.__getstate__()) if tokenizer.post_processor else {}
        if state.get("type") in ("TemplateProcessing", "Sequence"):
            return

    def wanted(role: str, default: bool, usual: str) -> list[str]:
        flag = settings.get(f"add_{role}", default)
        token = _content(settings.get(role, usual))
        return [token] if flag and token and tokenizer.token_to_id(token) is not None else []

    before, after = wanted("bos_token", _ADDS_BOS[family], "<s>"), wanted("eos_token", False, "</s>")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*(f"{token}:0" for token in before), "$A:0", *(f"{token}:0" for token in after)],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in {*before, *after}],
    )
