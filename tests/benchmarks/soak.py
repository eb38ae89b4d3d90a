"""A bounded soak of mixed lengths, hang-ups and bad input: python -m tests.benchmarks.soak --help"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.end_to_end.schemas import SCHEMAS
from tests.end_to_end.traffic import SHAPE_FLAGS, assert_every_slot_comes_free, mixed_body, stream_ids
from tests.support.fronts import http_client
from tests.support.models import write_tiny_model
from tests.support.peers import PEERS, ROUTER_V3
from tests.support.servers import serving

CLIENTS, DISTINCT, STAGES = 16, 200, 10
ONE_THREAD = {"OMP_NUM_THREADS": 1}  # the model is tiny, and the clients need a core
MOST_GROWTH = 1.05  # of resident memory, from the end of the second stage to the end of the last
# Parameters or inputs that must be refused, and the status that says so.
BAD = [
    ({"inputs": "a " * 400}, 422),
    ({"inputs": "a" * 2_100_000}, 413),
    ({"inputs": ""}, 422),
    ({"input": "a"}, 422),
    ({"inputs": "a", "parameters": {"temperature": -1}}, 422),
    ({"inputs": "a", "parameters": {"stop": ["x"] * 100}}, 422),
    ({"inputs": "a", "parameters": {"max_new_tokens": 10_000}}, 422),
]


def good_body(number):
    body = mixed_body(number, random.Random(number).choice([1, 2, 5, 10, 20, 60]))
    if number % 10 == 0:
        schema = list(SCHEMAS.values())[number // 10 % len(SCHEMAS)]
        body["parameters"]["grammar"] = {"type": "json", "value": schema}
    return body


def send(client, expected, number):
    """What kind of request this was, and whether its answer was right."""
    rng = random.Random(f"soak {number}")
    draw, which = rng.random(), rng.randrange(DISTINCT)
    if draw < 0.05:
        body, status = rng.choice(BAD)
        return "bad input", client.post("/generate", json=body).status_code == status
    if draw < 0.08:
        # Only the shard can refuse these. In company, all that it can do is end them at once.
        unusable = rng.choice([{"grammar": {"type": "regex", "value": f"({number}"}}, {"stop": ["x" * 2000]}])
        reply = client.post(
            "/generate", json={"inputs": "a", "parameters": {"max_new_tokens": 9, **unusable}}
        )
        return "refused by the shard", reply.status_code in (422, 424) or reply.json() == {
            "generated_text": ""
        }
    if draw < 0.11:
        # Each is new, so the grammar cache keeps turning over.
        parameters = {"max_new_tokens": 20, "grammar": {"type": "regex", "value": f"n{number}"}}
        reply = client.post("/generate", json={"inputs": "a", "parameters": parameters})
        return "new grammar", reply.json() == {"generated_text": f"n{number}"}
    hang_up = rng.randint(1, 4) if draw < 0.25 else None
    right = stream_ids(client, good_body(which), hang_up) == expected[which][:hang_up]
    return "hang-up" if hang_up else "whole", right


def soak(router, requests):
    """Returns (kind, right) counts, and each process's resident MiB after each stage."""
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(
            "--model-id", write_tiny_model(folder), "--router", router, *SHAPE_FLAGS, env=ONE_THREAD
        ) as server,
        http_client(server.url) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        processes = {
            "launcher": psutil.Process(server.process.pid),
            "shard": server.child("shard"),
            "http": server.child("launcher.front" if router == "builtin" else "router"),
        }
        expected = [stream_ids(client, good_body(number)) for number in range(DISTINCT)]
        outcomes, memory = Counter(), {name: [] for name in processes}
        for stage in range(STAGES):
            outcomes.update(
                pool.map(lambda number: send(client, expected, number), range(stage, requests, STAGES))
            )
            assert_every_slot_comes_free(server.socket_path)
            assert client.get("/health").status_code == 200
            for name, process in processes.items():
                memory[name].append(process.memory_info().rss / 2**20)
    return outcomes, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--router", default=str(PEERS / ROUTER_V3), help="A router's path, or builtin.")
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    started = time.monotonic()
    outcomes, memory = soak(args.router, args.requests)
    print(f"{outcomes.total()} requests in {time.monotonic() - started:.0f} s, and no slot was lost")
    for kind in sorted({kind for kind, _ in outcomes}):
        print(f"{kind}: {outcomes[kind, True]} right, {outcomes[kind, False]} wrong")
    for name, sizes in memory.items():
        print(f"{name} MiB by stage:", *(f"{size:.0f}" for size in sizes), f"({sizes[-1] / sizes[1]:.3f}x)")
    is_flat = all(sizes[-1] <= MOST_GROWTH * sizes[1] for sizes in memory.values())
    return 0 if is_flat and all(right for _, right in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
