"""Decides each setting from the flags and the environment, and collects every mistake at once."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from launcher.settings import values
from launcher.settings.flags import HIDDEN, Typed
from launcher.settings.options import Options
from launcher.settings.setting import Group, Setting, show
from launcher.settings.strays import CHOOSE_WHAT_ANSWERS, Stray, check_key_is_there, misspelt_variables
from launcher.settings.table import BY_NAME, TABLE
from shard.system.environment import tidy
from shard.types import SetupError

Record = TypeVar("Record")
_CONTEXT = ("sagemaker", "serves_http", "tgi_router", "single_shard")


class Given(NamedTuple):
    value: object
    origin: str  # a flag, a variable, or "SageMaker"


@dataclass
class Settings:
    given: dict[str, Given] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list, repr=False)
    sagemaker: bool = False
    serves_http: bool = False
    tgi_router: bool = False
    single_shard: bool = False

    def __repr__(self) -> str:
        return f"Settings({', '.join(map(self.spell, self.given))})"

    def value(self, name: str) -> object:
        return self.given[name].value if name in self.given else None

    def spell(self, name: str) -> str:
        """A given setting as its user would recognise it: `--port 80` or `PORT=80`."""
        return _spell(BY_NAME[name], self.given[name].origin, self.given[name].value)

    def fill(self, record: type[Record], **fields: object) -> Record:
        """A dataclass of `fields`, then the given settings that it has fields for, then its defaults."""
        names = {each.name for each in dataclasses.fields(record)}  # type: ignore[arg-type]
        given = {name: each.value for name, each in self.given.items() if name in names}
        return record(**{**given, **fields})

    def options(self, **fields: object) -> Options:
        origins = {name: each.origin for name, each in self.given.items()}
        context = {name: getattr(self, name) for name in _CONTEXT}
        given = {name: each.value for name, each in self.given.items()}
        context |= {
            "origins": origins,
            "given": given,
            "spellings": {name: self.spell(name) for name in given},
        }
        return self.fill(Options, **{**context, **fields})

    def named_in(self, *groups: Group) -> list[str]:
        return [name for name in self.given if BY_NAME[name].group in groups]


def resolve(
    flags: Sequence[Typed], environ: Mapping[str, str], groups: Collection[Group | str] = tuple(Group)
) -> Settings:
    """`groups` may also name single settings. The others are of no concern to the command."""
    strays = misspelt_variables(environ)
    settings = Settings(notes=[stray.note for stray in strays], single_shard=Group.PROCESS not in groups)
    if "WORLD_SIZE" in environ and Group.HTTP not in groups:
        environ = _without_tgis_guesses(environ, settings)
    mistakes = []
    for row in TABLE:
        typed = [flag for flag in flags if flag.origin in row.flags + row.negations]
        if row.group not in groups and row.name not in groups:
            settings.notes += [f"{flag.origin} has no effect on this command." for flag in typed[:1]]
            continue
        try:
            if row.name == "api_key":
                check_key_is_there(typed, environ)
            _decide(row, _ranks(row, typed, environ, settings), settings)
            _check_nothing_is_lost(row, strays, settings)
        except SetupError as mistake:
            mistakes.append(mistake)
    if mistakes:
        causes = ". ".join(mistake.cause.rstrip(".") for mistake in mistakes)
        raise SetupError(causes, "; ".join(dict.fromkeys(mistake.fix for mistake in mistakes)))
    return settings


def _check_nothing_is_lost(row: Setting, strays: list[Stray], settings: Settings) -> None:
    if row.name not in CHOOSE_WHAT_ANSWERS or row.name in settings.given:
        return
    for stray in strays:
        if stray.row is row and stray.text.lower() not in ("", "none", "null", row.default):
            raise SetupError(
                f"Nothing reads {stray.name}, so what it names would not be served",
                f"rename {stray.name} to {row.variables[0]}, or unset it",
            )


def _without_tgis_guesses(environ: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """TGI's launcher, which sets WORLD_SIZE for its shard, also sets these by what a GPU could do."""
    row = BY_NAME["prefix_caching"]
    guessed = [name for name in row.fallbacks if not _was_given_to_parent(name)]
    settings.notes += [
        f"Ignoring {name}={environ[name]}, which TGI's launcher sets itself. "
        f"{row.variables[0]}=false turns prefix reuse off."
        for name in guessed
        if _means(row, tidy(environ.get(name, "")), False) and row.variables[0] not in environ
    ]
    return {name: text for name, text in environ.items() if name not in guessed}


def _was_given_to_parent(name: str) -> bool:
    """The kernel keeps the variables that a process was started with, whatever it has set since."""
    try:
        return f"\0{name}=".encode() in b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:  # then the operator may have turned reuse off, and a wrong guess costs only speed
        return True


def _ranks(
    row: Setting, flags: list[Typed], environ: Mapping[str, str], settings: Settings
) -> list[list[Typed]]:
    """What was typed for a setting, from the strongest rank down, without what is empty or not ours."""
    variables = [Typed(name, environ[name]) for name in row.variables if name in environ]
    fallbacks = [[Typed(name, environ[name])] for name in row.fallbacks if name in environ]
    ranks = []
    for rank in (flags, variables, *fallbacks):
        kept = []
        for origin, raw in rank:
            text = tidy(raw)
            if note := _reason_to_skip(row, origin, text):
                settings.notes.append(note)
            elif text:
                kept.append(Typed(origin, text))
                settings.secrets += [text] if row.secret else []
        ranks += [kept] if kept else []
    return ranks


def _reason_to_skip(row: Setting, origin: str, text: str) -> str | None:
    if not text:
        return None
    if origin == "HOSTNAME" and not values.is_ip_address(text):
        return f"HOSTNAME={text} is a machine's name, not an address to listen on."
    if origin == "HF_TASK":  # maps that were written for other containers name their tasks
        try:
            row.parse(text)
        except ValueError as expected:
            return f"Ignoring HF_TASK={text}, which is not {expected}. The model's config decides the task."
    if origin.endswith("_PORT") and text.startswith("tcp://"):
        return f"{origin}={text} is a link to another service, not a port to listen on."
    return None


def _decide(row: Setting, ranks: list[list[Typed]], settings: Settings) -> None:
    if not ranks:
        return
    if row.group is Group.NOTED:
        names = ", ".join(dict.fromkeys(typed.origin for rank in ranks for typed in rank))
        settings.notes.append(f"Ignoring {names}. {row.help}")
        return
    # A word such as `none` or `auto` disagrees with nothing of its own rank, and only a flag overrides by it.
    while ranks[1:] and all(typed.origin[0] != "-" and _parse(row, typed) is None for typed in ranks[0]):
        ranks = ranks[1:]
    rank = [typed for typed in ranks[0] if _parse(row, typed) is not None] or ranks[0]
    winner, value = rank[0], _agreed_value(row, rank)
    for loser in (typed for rank in ranks[1:] for typed in rank):
        if not _means(row, loser.text, value):
            settings.notes.append(f"{_spell(row, *winner)} overrides {_spell(row, *loser)}.")
    if value is None:
        return
    if row.group is not Group.REFUSED or row.changes_vectors:
        settings.given[row.name] = Given(value, winner.origin)
    elif str(value).lower() in row.harmless:
        settings.notes.append(f"Ignoring {winner.origin}. {row.help}")
    else:
        raise SetupError(
            f"{_spell(row, *winner)} is not supported. {row.help}", f"{winner.origin}: {row.fix}"
        )


def _agreed_value(row: Setting, rank: list[Typed]) -> object:
    parsed = [_parse(row, typed) for typed in rank]
    if lists := [each for each in parsed if isinstance(each, tuple)]:  # a flag that may be repeated
        return tuple(dict.fromkeys(item for each in lists for item in each))
    for typed, value in zip(rank, parsed, strict=True):
        if value != parsed[0]:
            raise SetupError(
                f"{_spell(row, *rank[0])} conflicts with {_spell(row, *typed)}",
                f"keep only one of {rank[0].origin} and {typed.origin}, which are the same setting",
            )
    return parsed[0]


def _parse(row: Setting, typed: Typed) -> object:
    try:
        return row.parse(typed.text)
    except ValueError as expected:
        raise SetupError(f"{_spell(row, *typed)} is not valid", f"set {typed.origin} to {expected}") from None


def _means(row: Setting, text: str, value: object) -> bool:
    try:
        return row.parse(text) == value
    except ValueError:
        return False


def _spell(row: Setting, origin: str, value: object) -> str:
    if origin in row.negations or (origin in row.flags and row.is_switch and value in (True, "true")):
        return origin
    text = HIDDEN if row.secret else show(value)
    return f"{origin} {text}" if origin.startswith("-") else f"{origin}={text}"
