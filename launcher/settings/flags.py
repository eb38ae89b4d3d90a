"""The table as argparse flags. Values stay as typed, so that flags and variables are parsed alike."""

import argparse
import difflib
import os
import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple, NoReturn

from launcher.settings.setting import Group, Setting
from launcher.settings.table import TABLE
from launcher.settings.values import Parser, is_boolean, optional_text
from shard.system.environment import tidy
from shard.types import SetupError

HIDDEN = "(hidden)"
MODEL_FLAG = "--model-id"
_SWITCHES = {flag for row in TABLE if row.is_switch for flag in row.flags}
_SECRETS = [flag for row in TABLE if row.secret for flag in row.flags]


class UsageError(SetupError):
    """The command line itself is malformed."""


class Typed(NamedTuple):
    """A flag or a variable, and its value as it was typed."""

    origin: str
    text: str


class CommandLine(argparse.ArgumentParser):
    """Raises UsageError instead of exiting, and never repeats a value, which might be a secret."""

    def __init__(self, prog: str, description: str, operands: str = "", epilog: str | None = None) -> None:
        usage = f"{prog} {operands} [flags]".replace("  ", " ")
        super().__init__(prog=prog, usage=usage, description=description, epilog=epilog, allow_abbrev=False)
        self.set_defaults(typed=())
        self._takes_model = False

    def add_model(self) -> None:
        """Lets one word that belongs to no flag name the model. It is read as the value of --model-id."""
        self._takes_model = True
        self.add_argument_group("MODEL", f"Short for {MODEL_FLAG} MODEL. It may stand before or after flags.")

    def add_value(self, flag: str, parse: Parser, help: str, default: object = None) -> None:
        """A flag of one command alone, with no variable."""

        def convert(text: str) -> object:
            try:
                value = parse(tidy(text))
            except ValueError as expected:
                raise UsageError(f"{flag} {text} is not valid", f"set {flag} to {expected}") from None
            return default if value is None else value

        self.add_argument(flag, type=convert, default=default, help=help, metavar=flag.split("-")[-1].upper())

    def add_settings(
        self, groups: Collection[Group], without: Collection[str] = (), only: Collection[str] = ()
    ) -> None:
        """Every flag of the table is accepted. The help shows those of `groups`, or `only` some of them."""
        sections = {group: self.add_argument_group(group.value) for group in groups}
        for row in TABLE:
            if not row.flags or row.flags[0] in without:
                continue
            shown = row.group in groups and (not only or row.name in only)
            section = sections.get(row.group, self)
            section.add_argument(
                *row.flags,
                action=_Record,
                dest="typed",
                default=(),
                nargs="?" if row.is_switch else None,
                metavar=_metavar(row),
                help=_help(row) if shown else argparse.SUPPRESS,
            )
            for negation in row.negations:
                hint = f"The same as {row.flags[0]} false." if shown else argparse.SUPPRESS
                section.add_argument(negation, action=_Record, dest="typed", default=(), nargs=0, help=hint)

    def read(self, argv: Sequence[str], spare: Collection[str] = ()) -> argparse.Namespace:
        """Parses `argv`. Left-over words are an error, except those in `spare`, which go to `.spare`."""
        end = argv.index("--") if self._takes_model and "--" in argv else len(argv)
        args, rest = self.parse_known_args(self._attach_switch_values(argv[:end], spare))
        for word in rest:
            if word.startswith("-"):
                raise self._unknown_flag(word)
        rest += argv[end + 1 :]
        args.spare = [word for word in rest if word in spare]
        loose = [word for word in rest if word not in spare]
        if loose and self._takes_model:
            args.typed = (*args.typed, self._model(loose, args.typed, argv))
        elif loose:
            raise UsageError(
                f"{len(loose)} of the arguments belong to no flag",
                f"name the model with {MODEL_FLAG}, quote values that have spaces, and {self._see_help()}",
            )
        return args

    def error(self, message: str) -> NoReturn:
        raise UsageError(message[0].upper() + message[1:], self._see_help())

    def _model(self, loose: list[str], typed: Sequence[Typed], argv: Sequence[str]) -> Typed:
        """No message quotes a loose word, which may be the rest of a secret that has a space in it."""
        named = {tidy(text) for origin, text in typed if origin == MODEL_FLAG} - {""}
        model = tidy(loose[0])
        if len(loose) > 1 or (model and named - {model}):
            cause = (
                f"{len(loose)} of the arguments belong to no flag, and only one can be MODEL"
                if len(loose) > 1
                else f"An argument that belongs to no flag is MODEL, and {MODEL_FLAG} names another model"
            )
            switches = [flag for flag, word in pairwise(argv) if flag in _SWITCHES and word in loose]
            hint = f", give {switches[0]} no value but true or false" if switches else ""
            raise UsageError(cause, f"name the model once{hint}, and quote values that have spaces")
        if (
            model
            and "/" not in model
            and not os.path.isdir(model)
            and (flag := _secret_before(loose[0], argv))
        ):
            raise UsageError(
                f"The argument after the value of {flag} may be MODEL, or more of that value",
                f"put MODEL before {flag}, or quote a value that has spaces",
            )
        return Typed(MODEL_FLAG, loose[0])

    def _attach_switch_values(self, argv: Sequence[str], spare: Collection[str]) -> list[str]:
        """A switch takes the next word as its value, unless that may be meant as something else."""
        has_operands = any(not action.option_strings for action in self._actions)

        def is_value(word: str) -> bool:
            if is_boolean(tidy(word)) or (self._takes_model and not optional_text(tidy(word))):
                return True
            return not (has_operands or self._takes_model or word.startswith("-") or word in spare)

        words = list(argv)
        end = words.index("--") if "--" in words else len(words)
        for index in range(end):
            if words[index] in _SWITCHES and not (index + 1 < end and is_value(words[index + 1])):
                words[index] += "=true"
        return words

    def _unknown_flag(self, word: str) -> UsageError:
        flag = re.split(r"[=,:\s]", word)[0]
        if flag in self._option_string_actions:  # an easy slip in a container's list of arguments
            return UsageError(
                f"{flag} and what follows it came as one argument",
                f'give each flag and each value as its own, as in ["{flag}", "VALUE"]',
            )
        flag = next((f"{secret}{HIDDEN}" for secret in _SECRETS if flag.startswith(secret)), flag)
        close = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.75)
        return UsageError(f"Unknown flag {flag}", f"use {close[0]}" if close else self._see_help())

    def _see_help(self) -> str:
        return f"see `{self.prog} --help`"


class _Record(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        text = "false" if self.nargs == 0 else str(values)
        namespace.typed = (*namespace.typed, Typed(str(option_string), text))


def _secret_before(word: str, argv: Sequence[str]) -> str | None:
    """The flag of the secret whose value `word` follows, if it does."""
    words = [part for each in argv for part in (each.split("=", 1) if each.startswith("-") else [each])]
    return next((a for a, b in zip(words, words[2:], strict=False) if a in _SECRETS and b == word), None)


def _metavar(row: Setting) -> str:
    if row.is_switch:
        return "BOOL"
    return "N" if row.name.startswith(("max_", "num_", "replicas")) else row.name.rpartition("_")[2].upper()


def _help(row: Setting) -> str:
    default = f" Default: {row.default}." if row.default not in ("", "off") else ""
    variables = ", ".join(row.variables + row.fallbacks)
    return row.help + default + (f" [{variables}]" if variables else "")
