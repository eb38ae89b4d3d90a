"""A bounded soak of every serving feature at once: python -m tests.benchmarks.soak --help

The real launcher, HTTP side and shards serve with replicas, adapters, prefix reuse, chunks and speculation,
in a pool a third of the demand. Clients mix whole answers, hang-ups and bad input. The right answers come
from a server that has only the adapters. By default the model is a stand-in, whose logits depend on every
token before them and which fails if it reads the block of another text or adapter.
`--model cpu` runs a tiny real one.
"""

import argparse
import http.client
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil

from shard.replicas.identity import socket_paths
from shard.wire.client import ShardClient
from tests.end_to_end.schemas import SCHEMAS
from tests.end_to_end.traffic import assert_every_slot_comes_free, mixed_body
from tests.support.adapters import three_adapters
from tests.support.models import write_tiny_model
from tests.support.servers import NEURON_SHARD, serving
from tests.support.stand_ins import FAST_NEURON_SHARD

DISTINCT, STAGES, SLOTS = 300, 10, 32
COMMANDS = {"stand-in": FAST_NEURON_SHARD, "cpu": NEURON_SHARD}
ENVIRONMENT = {"OMP_NUM_THREADS": 1, "STAND_IN_APPENDS": 1}  # the model is tiny, and the clients need a core
MOST_GROWTH = 1.05  # of resident memory, from the end of the second stage to the end of the last
SHAPE = "--max-batch-size", SLOTS, "--max-input-tokens", 160, "--max-total-tokens", 192, "--dtype", "float32"
PLAIN = "--prefix-caching", "false", "--prefill-chunk-tokens", 0, "--speculate", 0
FEATURES = "--prefix-caching", "true", "--prefill-chunk-tokens", 64, "--speculate", 2
POOL = "--max-batch-total-tokens", 224, "--block-size", 4  # a request has 60 tokens on average
OPENINGS = "", "1234 " * 13, "98765 " * 11  # long enough to decide a request's replica
# Short answers keep a request cheap. What can go wrong lies in joining and leaving a batch.
LENGTHS = [1, 1, 2, 2, 2, 3, 3, 4, 5, 10]
# Parameters or inputs that must be refused, and the status that says so.
BAD = [
    ({"inputs": "a " * 400}, 422),
    ({"inputs": ""}, 422),
    ({"input": "a"}, 422),
    ({"inputs": "a", "parameters": {"temperature": -1}}, 422),
    ({"inputs": "a", "parameters": {"stop": ["x"] * 100}}, 422),
    ({"inputs": "a", "parameters": {"max_new_tokens": 10_000}}, 422),
]


class Client:
    """The standard library's client, which takes far less CPU than httpx."""

    def __init__(self, url):
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
        self.close = self._connection.close

    def post(self, body):
        reply = self._send("/generate", body)
        # TGI's router refuses a malformed body in plain text.
        return reply.status, json.loads(reply.read()) if reply.status == 200 else reply.read()

    def token_ids(self, body):
        status, reply = self.post(body)
        return [token["id"] for token in reply["details"]["tokens"]] if status == 200 else reply

    def hang_up_after(self, count, body):
        ids = []
        with closing(self._connection), self._send("/generate_stream", body) as reply:
            for line in reply:
                if line.startswith(b"data:"):
                    ids.append(json.loads(line[5:]).get("token", {}).get("id"))
                if len(ids) == count:
                    break
        return ids

    def _send(self, path, body):
        self._connection.request(
            "POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return self._connection.getresponse()


def good_bodies(adapters):
    """Each prompt comes under every adapter and under none, so that a prefix that is mixed up shows."""
    names = [None, *adapters]
    for number in range(DISTINCT // len(names)):
        for name in names:
            body = mixed_body(number, LENGTHS[number % len(LENGTHS)])
            body["inputs"] = OPENINGS[number % len(OPENINGS)] + body["inputs"]
            body["parameters"] |= {"details": True, "adapter_id": name}
            if number % 25 == 9:
                schema = list(SCHEMAS.values())[number // 25 % len(SCHEMAS)]
                body["parameters"]["grammar"] = {"type": "json", "value": schema}
            yield body


def send(client, cases, number):
    """What kind of request this was, and whether its answer was right."""
    rng = random.Random(number)
    draw, (body, expected) = rng.random(), rng.choice(cases)
    if draw < 0.02:
        body, status = rng.choice(BAD)
        return "bad input", client.post(body)[0] == status
    if draw < 0.025:
        # Only the shard can refuse these. In company behind a router, all that it can do is end them at once.
        unusable = rng.choice([{"grammar": {"type": "regex", "value": f"({number}"}}, {"stop": ["x" * 2000]}])
        status, reply = client.post({"inputs": "a", "parameters": {"max_new_tokens": 9, **unusable}})
        return "refused by the shard", status in (422, 424) or reply == {"generated_text": ""}
    if draw < 0.03:
        # Each is new, so the grammar cache keeps turning over.
        parameters = {"max_new_tokens": 20, "grammar": {"type": "regex", "value": f"n{number}"}}
        _, reply = client.post({"inputs": "a", "parameters": parameters})
        return "new grammar", reply == {"generated_text": f"n{number}"}
    if draw < 0.1 and "grammar" not in body["parameters"]:
        count = rng.randint(1, min(2, len(expected)))
        longer = {**body, "parameters": {**body["parameters"], "max_new_tokens": 30}}
        return "hang-up", client.hang_up_after(count, longer) == expected[:count]
    return "whole", client.token_ids(body) == expected


def run_client(url, cases, numbers):
    with closing(Client(url)) as client:
        return Counter(send(client, cases, number) for number in numbers)


def soak(server, cases, args):
    """Returns (kind, right) counts, and each process's resident MiB after each stage."""
    replicas = [server.replica(number) for number in range(args.replicas)]
    processes = {
        "launcher": psutil.Process(server.process.pid),
        "http": server.child("launcher.front" if args.router == "builtin" else "router"),
        **{f"replica {number}": process for number, process in enumerate(replicas)},
    }
    outcomes, memory, clients = Counter(), {name: [] for name in processes}, SLOTS * args.replicas
    spent = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    with ThreadPoolExecutor(clients) as pool:
        for stage in range(STAGES):
            numbers = range(stage, args.requests, STAGES)
            shares = [numbers[first::clients] for first in range(clients)]
            outcomes += sum(pool.map(partial(run_client, server.url, cases), shares), Counter())
            for path in socket_paths(server.socket_path, args.replicas):
                assert_every_slot_comes_free(path)
            assert server.get("/health").status_code == 200
            for name, process in processes.items():
                memory[name].append(process.memory_info().rss / 2**20)
            print(f"{outcomes.total()} requests sent", file=sys.stderr)
    for name, process in processes.items():
        seconds = sum(process.cpu_times()[:2]) - spent[name]
        print(f"{name}: {1000 * seconds / args.requests:.2f} ms of CPU a request")
    return outcomes, memory


def used_every_feature(server, replicas):
    counts = []
    for number, path in enumerate(socket_paths(server.socket_path, replicas)):
        with ShardClient(path) as shard:
            stats = shard.stats()
        counts += [
            stats.reused_tokens,
            stats.accepted_tokens,
            stats.preemptions,
            not stats.pool_tokens_in_use,
        ]
        print(
            f"replica {number} reused {stats.reused_tokens} of {stats.prompt_tokens} prompt tokens", end=" "
        )
        print(f"and accepted {stats.accepted_tokens} of {stats.drafted_tokens} drafts")
        print(f"it preempted {stats.preemptions} times, and ends with {stats.pool_tokens_in_use} tokens held")
    return all(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--router", default="builtin", help="Or the path of TGI's v3 router.")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--model", choices=list(COMMANDS), default="stand-in")
    args = parser.parse_args()
    start = partial(serving, env=ENVIRONMENT, command=COMMANDS[args.model])
    with tempfile.TemporaryDirectory() as folder:
        adapters = dict(three_adapters(write_tiny_model(folder)))
        flags = "--model-id", folder, "--lora-adapters", ",".join(map("=".join, adapters.items())), *SHAPE
        with (
            start(*flags, *PLAIN, "--router", args.router) as plain,
            closing(Client(plain.url)) as client,
        ):
            cases = [(body, client.token_ids(body)) for body in good_bodies(adapters)]
        refused = [case for case in cases if not isinstance(case[1], list)]
        assert not refused, refused[0]
        layout = "--router", args.router, "--replicas", args.replicas
        with start(*flags, *FEATURES, *POOL, *layout) as server:
            started = time.monotonic()
            outcomes, memory = soak(server, cases, args)
            print(f"{outcomes.total()} requests in {time.monotonic() - started:.0f} s, and no slot was lost")
            is_thorough = used_every_feature(server, args.replicas)
    for kind in sorted({kind for kind, _ in outcomes}):
        print(f"{kind}: {outcomes[kind, True]} right, {outcomes[kind, False]} wrong")
    for name, sizes in memory.items():
        print(f"{name} MiB by stage:", *(f"{size:.0f}" for size in sizes), f"({sizes[-1] / sizes[1]:.3f}x)")
    is_flat = all(sizes[-1] <= MOST_GROWTH * sizes[1] for sizes in memory.values())
    return 0 if is_flat and is_thorough and all(right for _, right in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
