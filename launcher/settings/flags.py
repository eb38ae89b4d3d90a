"""The table as argparse flags. Values stay as typed, so that flags and variables are parsed alike."""

import argparse
import difflib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

from launcher.settings.setting import Group, Setting
from launcher.settings.table import TABLE
from launcher.settings.values import Parser, is_boolean
from shard.system.environment import tidy
from shard.types import SetupError

HIDDEN = "(hidden)"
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

    def add_value(self, flag: str, parse: Parser, help: str, default: object = None) -> None:
        """A flag of one command alone, with no variable."""

        def convert(text: str) -> object:
            try:
                value = parse(tidy(text))
            except ValueError as expected:
                raise UsageError(f"{flag} {text} is not valid", f"set {flag} to {expected}") from None
            return default if value is None else value

        self.add_argument(flag, type=convert, default=default, help=help, metavar=flag.split("-")[-1].upper())

    def add_settings(self, groups: Collection[Group], without: Collection[str] = ()) -> None:
        """Every flag of the table is accepted. Those of `groups` are shown in the help."""
        sections = {group: self.add_argument_group(group.value) for group in groups}
        for row in TABLE:
            if not row.flags or row.flags[0] in without:
                continue
            shown = row.group in groups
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
        args, rest = self.parse_known_args(self._attach_switch_values(argv, spare))
        args.spare = [word for word in rest if word in spare]
        for word in rest:
            if word.startswith("-"):
                raise self._unknown_flag(word)
        if len(rest) > len(args.spare):
            raise UsageError(
                f"{len(rest) - len(args.spare)} of the arguments belong to no flag",
                f"name the model with --model-id, quote values that have spaces, and {self._see_help()}",
            )
        return args

    def error(self, message: str) -> NoReturn:
        raise UsageError(message[0].upper() + message[1:], self._see_help())

    def _attach_switch_values(self, argv: Sequence[str], spare: Collection[str]) -> list[str]:
        """A switch takes the next word as its value, unless that may be meant as something else."""
        has_operands = any(not action.option_strings for action in self._actions)

        def is_value(word: str) -> bool:
            return is_boolean(tidy(word)) or not (has_operands or word.startswith("-") or word in spare)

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


def _metavar(row: Setting) -> str:
    if row.is_switch:
        return "BOOL"
    return "N" if row.name.startswith(("max_", "num_", "replicas")) else row.name.rpartition("_")[2].upper()


def _help(row: Setting) -> str:
    default = f" Default: {row.default}." if row.default not in ("", "off") else ""
    variables = ", ".join(row.variables + row.fallbacks)
    return row.help + default + (f" [{variables}]" if variables else "")
