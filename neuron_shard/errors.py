"""What the Python API raises. Each message names the cause and, where there is one, the fix."""

from collections.abc import Sequence
from typing import Any


class NeuronShardError(Exception):
    results: Sequence[Any] = ()  # of the call that it ended, in order, with None for what was not done


class LoadError(NeuronShardError, ValueError):
    """A setting, the model or the host is not right, so no model was loaded."""


class InputError(NeuronShardError, ValueError):
    """An input or its parameters were refused. The model stays usable."""

    index: int | None = None  # of that input


class ServerError(NeuronShardError, RuntimeError):
    """The model failed on a request, has stopped, or was closed."""
