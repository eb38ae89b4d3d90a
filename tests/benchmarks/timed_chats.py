"""Chats through the real engine on a clock that only the cost model moves, as paging.py starts them.

python timed_chats.py MODEL_DIR LOAD_JSON runs in the root of a checkout: this one, or release 807a4c4.
"""

import importlib.util
import json
import random
import sys
from collections import deque
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from loguru import logger

HOST_SECONDS = 2e-3  # for each Decode, on either side
SYSTEM_TOKENS, TURNS = 512, 4


class Load(NamedTuple):
    clients: int
    rounds: int
    settings: dict  # of ShardConfig
    documents: float = 0  # the share of chats that start with 8,000 to 28,000 tokens of their own


def from_here(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, Path(__file__).parents[2] / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def pricing(layout):
    """The seconds of each graph, by this checkout's cost model."""
    if importlib.util.find_spec("shard.backends.neuron.costs"):
        from shard.backends.neuron.native.estimates import call_seconds

        return partial(call_seconds, layout)
    from shard.backends.neuron.native.compiling import _WRITERS
    from shard.backends.neuron.native.graph import trace

    costs, counting = (
        from_here("shard/backends/neuron/costs.py"),
        from_here("tests/benchmarks/emulated_work.py"),
    )

    def seconds(shape):
        traced = trace(shape.kind, partial(_WRITERS[shape.kind], layout=layout, shape=shape))
        returned = sum(port.spec.nbytes for port in traced.outputs if port.role == "host")
        cores_read = layout.cores if shape.kind in ("head", "pick") else 1
        return counting.work_of(traced.module, costs)._replace(returned=cores_read * returned).seconds()

    return seconds


def conversations(load, client, system):
    """Yields each prompt with the length of its answer, and is sent that answer. As `bench`'s chats."""
    for number in range(client, load.clients * load.rounds, load.clients):
        chance = random.Random(number)
        document = chance.randint(8000, 28000) if chance.random() < load.documents else 0
        text = system + chance.choices(range(1000), k=document)
        for _ in range(TURNS):
            text = text + chance.choices(range(1000), k=chance.randint(32, 224))
            text = text + (yield text, chance.randint(16, 112))


def main(model_dir, load):
    from shard.backends import simulated
    from shard.backends.costs import Costs
    from shard.backends.neuron.native.profile import checked_layout
    from shard.checkpoint.spec import ModelSpec
    from shard.types import Request, Sampling
    from tests.support.shards import make_engine

    logger.remove()
    clock, calls, priced = [0.0], {}, []

    def run(cores, shape, names, fed, cores_read):
        clock[0] += priced[0](shape)
        calls[shape.name] = calls.get(shape.name, 0) + 1
        return cores._answer(shape, dict(zip(names, fed, strict=True)))

    def load_backend(config):
        config = replace(config, backend="neuron", neuron_engine="native", emulate=True)
        backend = simulated.load_simulated(config, Costs(), head="shortlist")
        priced.append(cache(pricing(checked_layout(ModelSpec.read(model_dir), config))))
        return backend

    simulated.SimulatedCores.run = run
    engine, _ = make_engine(model_dir, load_backend, prefill_chunk_tokens=256, **load.settings)
    system = random.Random(-1).choices(range(1000), k=SYSTEM_TOKENS)
    clients = [conversations(load, client, system) for client in range(load.clients)]
    waiting, running, batches, gaps, count = deque((each, next(each)) for each in clients), {}, [], [], 0

    def deliver(step):
        batches.extend([step.batch] if step.batch else [])
        for generation in step.generations:
            client, answer, times = running[generation.request_id]
            answer.append(generation.token.id)
            times.append(clock[0])
            if generation.generated_text:
                gaps.append(np.diff(running.pop(generation.request_id)[2]))
                try:
                    waiting.append((client, client.send(answer)))
                except StopIteration:
                    continue

    while waiting or running:
        requests = []
        while waiting and len(running) < engine.limits.slots:
            (client, (prompt, length)), count = waiting.popleft(), count + 1
            running[count], sampling = (client, [], []), Sampling(temperature=0.7, top_p=0.9, seed=count)
            requests.append(
                Request(count, "", length, sampling, ignore_eos_token=True, input_ids=tuple(prompt))
            )
        if requests:
            deliver(engine.prefill(count, requests))
        if named := batches[:]:
            batches.clear()
            clock[0] += HOST_SECONDS
            deliver(engine.decode(named))
    tokens, stats = sum(len(each) + 1 for each in gaps), engine.stats()
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / clock[0],
        "p99_gap_ms": 1000 * np.percentile(np.concatenate(gaps), 99),
        "reused": stats.reused_tokens / stats.prompt_tokens,
        "calls": calls,
    }


if __name__ == "__main__":
    sys.path[0] = "."
    print(json.dumps(main(sys.argv[1], Load(*json.loads(sys.argv[2])))))
