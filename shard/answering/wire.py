"""How windows reach the encoder's process: one gRPC method of bare arrays, beside TGI's Health."""

from collections.abc import Sequence

import numpy as np

from shard.answering.windows import Logits, Window
from shard.wire.client import ShardClient

SERVICE, METHOD = "neuron_shard.Answering", "Encode"


class EncoderClient(ShardClient):
    def __init__(self, socket_path: str) -> None:
        super().__init__(socket_path)
        self._methods[METHOD] = self._channel.unary_unary(f"/{SERVICE}/{METHOD}")

    def encode(self, windows: Sequence[Window]) -> list[Logits]:
        """The request is the count of windows, their lengths, every id and every type, all as int32."""
        lengths = [window.shape[1] for window in windows]
        heading = np.array([len(lengths), *lengths], np.int32)
        reply = self.call(METHOD, heading.tobytes() + np.hstack(windows).tobytes())
        return np.split(np.frombuffer(reply, np.float32).reshape(-1, 2), np.cumsum(lengths)[:-1])


def read_windows(request: bytes) -> list[Window]:
    numbers = np.frombuffer(request, np.int32)
    lengths, tokens = np.split(numbers[1:], numbers[:1])
    return np.split(tokens.reshape(2, -1), np.cumsum(lengths)[:-1], axis=1)


def write_logits(logits: Sequence[Logits]) -> bytes:
    return np.concatenate(logits).tobytes()
