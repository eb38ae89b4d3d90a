"""TGI's unmodified Neuron shard on the simulated device, as race.py starts it.

python -m tests.benchmarks.tgi_shard CONFIG_JSON PRICES_FILE device|host

The file has the seconds of a step and of a prompt, which TGI pads to its whole slot, and may change between
calls. Sampling on the device and the transfer of logits are free, and optimum-neuron's own padding and
reordering on the host are left out.
"""

import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from grpc_tools import protoc
from loguru import logger

from shard.backends.simulated import chat_like_logits
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from tests.benchmarks.tgi_generator import import_generator, load_tokenizer
from tests.support.peers import PEERS

STORED_ROWS = 256
OVERSLEEP_SECONDS = 3e-4


def generated_protocol():
    """TGI's two modules for gRPC, which its own build also makes with protoc."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sys, "path", [folder, *sys.path]):
        outputs = f"--python_out={folder}", f"--grpc_python_out={folder}"
        assert protoc.main(["protoc", f"-I{PEERS}/src/tgi/proto", *outputs, "generate.proto"]) == 0
        return importlib.import_module("generate_pb2"), importlib.import_module("generate_pb2_grpc")


def simulated_model(base, config, prices, samples_on_device):
    logits = torch.from_numpy(
        chat_like_logits(STORED_ROWS, ModelSpec.read(config.model_dir).outline.vocab_size)
    )
    # The device's draws: several from each stored row.
    draws = torch.multinomial((logits / 0.7).softmax(1), 16, replacement=True).flatten()

    class SimulatedModel(base):
        is_warm = False

        def __call__(self, input_ids, attention_mask, **inputs):
            started, (rows, width) = time.perf_counter(), input_ids.shape
            step, prompt = json.loads(prices.read_text())
            seconds = step if width == 1 else rows * prompt
            if samples_on_device:
                answer = draws[torch.randint(len(draws), [rows])]
            else:
                answer = logits[torch.randint(len(logits), [rows])][:, None]
            # The router's warm-up fills every slot, which would only delay the start.
            done, self.is_warm = started + seconds * self.is_warm, True
            time.sleep(max(done - time.perf_counter() - OVERSLEEP_SECONDS, 0))
            while time.perf_counter() < done:
                os.sched_yield()
            return (answer,)

    model = SimulatedModel(config.max_batch_size, config.max_total_tokens)
    model.neuron_config.on_device_sampling = samples_on_device
    return model


def main(config_json, prices, sampling):
    config = ShardConfig.from_json(config_json)
    messages, service = generated_protocol()
    generator, base = import_generator(messages)
    vars(sys.modules["text_generation_server.pb"]).update(generate_pb2=messages, generate_pb2_grpc=service)
    model = simulated_model(base, config, Path(prices), sampling == "device")
    logger.remove()
    logger.add(sys.stderr, level="WARNING")
    loaded = generator(model, load_tokenizer(config.model_dir))
    with mock.patch.object(generator, "from_pretrained", return_value=loaded):
        server = importlib.import_module("text_generation_server.server")
        server.serve(config.model_dir, None, config.socket_path.removesuffix("-0"))


if __name__ == "__main__":
    main(*sys.argv[1:])
