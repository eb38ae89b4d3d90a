"""One tokenizer.json that says it all, so that the shard, the front and TGI's router count alike.

transformers amends tokenizer.json from the files around it each time that it loads one. We make those
amendments once, and write a tokenizer_config.json that asks for no more.
"""

import json
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shard.checkpoint.tokenizer import FAST, FLAGS, ROLES, SETTINGS, Settings, content_of, further_roles
from shard.checkpoint.word_patterns import TEKKEN_WORDS
from shard.system.files import read_optional_json, read_text, write_json
from shard.types import SetupError

_KEPT = ("chat_template", "completion_template", "model_max_length", "clean_up_tokenization_spaces")
# The classes that obey add_bos_token and add_eos_token, each with its default for the former.
_ADDS_BOS = {"Llama": True, "CodeLlama": True, "Gemma": True, "Cohere": True, "GPTNeoX": False}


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
        _split_words(tokenizer, settings)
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
    for role in ROLES:
        index = config.get(f"{role}_id") if role in ("bos_token", "eos_token") else None
        token = content_of(settings.get(role, added.get(index) if isinstance(index, int) else None))
        if token in added.values():  # naming any other would make transformers add it
            written[role] = token
    written |= {role: token for role, token in further_roles(settings).items() if role.endswith("_token")}
    written["add_prefix_space"] = getattr(tokenizer.pre_tokenizer, "add_prefix_space", False)
    written |= {key: settings[key] for key in _KEPT if settings.get(key) is not None}
    (folder / FAST).write_text(tokenizer.to_str(), encoding="utf-8")
    write_json(folder / SETTINGS, written)


def _add_declared_tokens(tokenizer: Tokenizer, settings: Settings) -> None:
    special = [settings.get(role) for role in ROLES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or []
        special += extra.values() if isinstance(extra, dict) else extra
    special = list(filter(None, special))
    special_texts = set(map(content_of, special))

    known = {token.content: _flags(token) for token in tokenizer.get_added_tokens_decoder().values()}
    declared = dict(known)
    for text, _ in sorted(settings.get("added_tokens", {}).items(), key=lambda item: item[1]):
        declared.setdefault(text, {"normalized": text not in special_texts})
    for _, token in sorted(
        (settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])
    ):
        declared[token["content"]] = {flag: token[flag] for flag in FLAGS if flag in token}
    for token in special:
        flags = {flag: token[flag] for flag in FLAGS if flag in token} if isinstance(token, dict) else {}
        declared[content_of(token)] = declared.get(content_of(token), flags) | {"special": True}
    for text in further_roles(settings).values():
        declared.setdefault(text, {"special": True})
    tokenizer.add_tokens(
        [AddedToken(text, **flags) for text, flags in declared.items() if flags != known.get(text)]
    )


def _flags(token: AddedToken) -> dict[str, bool]:
    return {flag: getattr(token, flag) for flag in FLAGS}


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


def _split_words(tokenizer: Tokenizer, settings: Settings) -> None:
    if not ((pattern := settings.get("word_pattern")) and isinstance(tokenizer.decoder, decoders.ByteLevel)):
        return
    is_qwens = pattern != TEKKEN_WORDS
    has_space = is_qwens and bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=has_space, use_regex=False),
        ]
    )
    if is_qwens:
        tokenizer.normalizer = normalizers.NFC()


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
        # Only transformers 5 writes `backend`, and its classes add nothing that the file does not.
        if state.get("type") in ("TemplateProcessing", "Sequence") or "backend" in settings:
            return

    def wanted(role: str, default: bool, usual: str) -> list[str]:
        flag = settings.get(f"add_{role}", default)
        token = content_of(settings.get(role, usual))
        return [token] if flag and token and tokenizer.token_to_id(token) is not None else []

    before, after = wanted("bos_token", _ADDS_BOS[family], "<s>"), wanted("eos_token", False, "</s>")
    first, second = (
        [f"{piece}:{kind}" for piece in (*before, text, *after)] for kind, text in enumerate(("$A", "$B"))
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=first,
        pair=first + second,
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in {*before, *after}],
    )
