"""The command that follows the one which has just run, spelt so that a shell takes it as it is."""

import contextlib
import re
import shlex
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from loguru import logger

from launcher.settings.options import Options
from launcher.settings.setting import Group, show
from launcher.settings.table import BY_NAME, TABLE

OF_GRAPHS = (Group.MODEL, Group.SHAPE)  # the settings that export reads
OF_A_SHARD = (*OF_GRAPHS, Group.SHARD)
OF_A_SERVER = (*OF_A_SHARD, Group.HTTP, Group.ROUTER, "graceful_termination_timeout")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY = '--api-key "$API_KEY"'
_COMMANDS_AND_FLAGS = re.compile(r"-.*|serve|generate|export|doctor|verify|bench|batch")


def name_next(purpose: str, command: str) -> None:
    """It goes to the log, so stdout holds only a command's result. There it has a line to itself."""
    with contextlib.suppress(ValueError):  # stdout is closed
        sys.stdout.flush()
    logger.info(f"Next, {purpose}:")
    log_command(command)


def log_command(command: str) -> None:
    logger.bind(is_bare=True).info(command)


def given_settings(options: Options, wanted: Collection[Group | str]) -> dict[str, object]:
    """Those from variables too, which may have been set for one command alone."""
    rows = (row for row in TABLE if row.flags and {row.group, row.name} & set(wanted))
    given = {row.name: options.asked(row.name) for row in rows if row.name in options.origins}
    return {name: value for name, value in given.items() if value is not None}


def command_line(command: str, settings: Mapping[str, object], *more: str) -> str:
    """`settings` are by the names of the table. A secret is left to its variable, which must then be set."""
    secrets, words = "", ["neuron-shard", command]
    if model := str(settings.get("model_id") or ""):
        words.append(f"./{model}" if _COMMANDS_AND_FLAGS.fullmatch(model) else model)
    for name, value in settings.items():
        row = BY_NAME[name]
        if row.secret:
            secrets += f'{row.variables[0]}="${row.variables[0]}" '
        elif name != "model_id":
            words += [row.flags[0]] if row.is_switch and value is True else [row.flags[0], show(value)]
    return secrets + shlex.join([*words, *more])


def generate_line(options: Options, prompt: str) -> str:
    return command_line("generate", given_settings(options, ["shard_uds_path"]), prompt)


def after_generate(options: Options, has_own_shard: bool) -> int:
    """For a request that was answered. Returns the exit status."""
    if has_own_shard:
        name_next("serve it over HTTP", command_line("serve", given_settings(options, OF_A_SHARD)))
    else:
        name_next("measure its speed", command_line("bench", given_settings(options, ["shard_uds_path"])))
    return 0


def doctor_line(settings: Mapping[str, object], instance_type: str | None, *more: str) -> str:
    return command_line("doctor", settings, *more, *_for_instance(instance_type))


def export_line(settings: Mapping[str, object], instance_type: str | None) -> str:
    """Its --output is in the working folder, and is not taken yet."""
    model = Path(str(settings["model_id"])).expanduser().resolve()
    model = model.parent if model.name == "config.json" else model
    parent = model.parent if model.is_dir() and Path().resolve().is_relative_to(model) else Path()
    names = (f"{model.name}-neuron" + f"-{number}" * (number > 1) for number in range(1, sys.maxsize))
    output = next(parent / name for name in names if not (parent / name).exists())
    read = {name: value for name, value in settings.items() if BY_NAME[name].group in OF_GRAPHS}
    return command_line("export", read, *_for_instance(instance_type), "--output", str(output))


def _for_instance(instance_type: str | None) -> list[str]:
    return ["--instance-type", instance_type] if instance_type else []
