"""What the launcher tells a shard that is one of several."""

import json
import os
from typing import NamedTuple

_VARIABLE = "NEURON_SHARD_REPLICA_IDENTITY"


class Identity(NamedTuple):
    number: int
    sockets: tuple[str, ...]  # of all the replicas, in order

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self)}

    @classmethod
    def from_environment(cls) -> "Identity | None":
        if _VARIABLE not in os.environ:
            return None
        number, sockets = json.loads(os.environ[_VARIABLE])
        return cls(number, tuple(sockets))


def socket_paths(first: str, count: int) -> tuple[str, ...]:
    """TGI's scheme: the path of the first ends in -0, and the others count on from there."""
    return (first, *(f"{first.removesuffix('-0')}-{number}" for number in range(1, count)))
