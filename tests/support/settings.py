"""Settings resolved from a command line and an environment, without a process."""

import pytest

from launcher.settings.flags import CommandLine
from launcher.settings.resolve import resolve
from shard.types import SetupError


def settings_of(*argv, **environ):
    line = CommandLine("neuron-shard", "")
    line.add_settings(())
    return resolve(line.read(argv).typed, environ)


def refusal_of(*argv, **environ):
    with pytest.raises(SetupError) as refused:
        settings_of(*argv, **environ)
    return str(refused.value)
