"""What one large request costs the others: python -m tests.benchmarks.fair_shares [PART ...]

Each part starts a real server with a tiny model on the CPU.
"""

import argparse
import atexit
import gc
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from tests.support.fronts import from_address, http_client, metric, start_request
from tests.support.http_cases import CHATS, COMPLETIONS, chat, complete
from tests.support.models import write_tiny_model
from tests.support.servers import serving, wait_for

ROUNDS = 5
MOST_REQUEST_MB = 200


@contextmanager
def client_of(model, *flags):
    with (
        serving("--model-id", model, *flags, env={"OMP_NUM_THREADS": 1}) as server,
        http_client(server.url) as client,
    ):
        client.timeout = 600
        client.post(COMPLETIONS, json=complete(logprobs=5, echo=True)).raise_for_status()
        yield server, client


def seconds_for(client, body):
    started = time.monotonic()
    client.post(COMPLETIONS, json=body).raise_for_status()
    return time.monotonic() - started


def report(what, figure, target, is_met):
    print(f"{what}: {figure} (target: {target}) {'ok' if is_met else 'MISS'}", flush=True)
    return is_met


def choices(model):
    long = complete("hello", max_tokens=2000, ignore_eos=True, stream=True)
    loads = {"full": [long] * 4, "n=128": [long | {"n": 128}]}
    waits = {name: [] for name in loads}
    with client_of(model) as (_, client), from_address(client, "127.0.0.2") as second:
        for _ in range(ROUNDS):
            for name, bodies in loads.items():
                with ExitStack() as stack:
                    for body in bodies:
                        stack.enter_context(start_request(client, COMPLETIONS, body))
                    time.sleep(0.2)
                    waits[name].append(seconds_for(second, complete("hi", max_tokens=1)))
                wait_for(lambda: not metric(client, "tgi_batch_current_size"), "an idle server")
    full, beside = (statistics.median(waits[name]) for name in loads)
    figure = f"{beside:.3f} s, and {full:.3f} s on a full server: {beside / full:.3f}x"
    return report("A first token beside n=128", figure, "2x", beside <= 2 * full)


@contextmanager
def streaming(server, on_token=lambda: None):
    done, begun = threading.Event(), threading.Event()

    def stream():
        body = complete("hello", max_tokens=16_000, ignore_eos=True, stream=True)
        with http_client(server.url) as client:
            while not done.is_set():
                with client.stream("POST", COMPLETIONS, json=body) as reply:
                    for _ in filter(None, reply.iter_lines()):
                        on_token()
                        begun.set()
                        if done.is_set():
                            return

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(stream)
        try:
            assert begun.wait(60)
            yield
        finally:
            done.set()
        running.result()


def ids(first, count):
    return [first, *(10 + place % 300 for place in range(count - 1))]


def prompts(model):
    with (
        client_of(model, "--max-total-tokens", 16384) as (server, client),
        streaming(server),
        ThreadPoolExecutor(3) as pool,
    ):
        long = pool.submit(seconds_for, client, complete(ids(4, 12_000), max_tokens=1))
        time.sleep(0.1)
        short = [
            pool.submit(seconds_for, client, complete(ids(first, count), max_tokens=1))
            for first, count in [(5, 100), (6, 140)]
        ]
        slowest, whole = max(each.result() for each in short), long.result()
    figure = f"{slowest:.3f} s of {whole:.2f} s: {slowest / whole:.3f}x"
    return report("Short prompts behind one of 12,000 tokens", figure, "0.5x", slowest < whole / 2)


def echo(model):
    with client_of(model, "--max-total-tokens", 32768) as (server, client):
        processes, readings = [server.child("shard"), server.child("launcher.front")], []
        with streaming(server, lambda: readings.append(sum(sum(each.cpu_times()[:2]) for each in processes))):
            seconds_for(client, complete(ids(4, 30_000), echo=True, logprobs=5, max_tokens=0))
            time.sleep(0.5)
    gap = max(later - earlier for earlier, later in pairwise(readings))
    return report(
        "CPU time in a stream's longest gap, beside 30,000 echoed tokens", f"{gap:.2f} s", "0.5 s", gap <= 0.5
    )


def growth_mb(process, work):
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not running.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    return (peak - before) / 1e6, running.result()


def memory(model):
    """Without `max_tokens`, a request gets the most that the limits allow."""
    most = {"max_tokens": None, "ignore_eos": True, "temperature": 1}
    largest = {
        "128 chats": (2048, CHATS, chat(n=128, **most)),
        "128 chats with logprobs": (2048, CHATS, chat(n=128, top_logprobs=5, **most)),
        "128 echoes with logprobs": (
            2048,
            COMPLETIONS,
            complete(ids(4, 700), n=128, echo=True, logprobs=5, **most),
        ),
        "One chat of 8,192 tokens with logprobs": (8192, CHATS, chat(top_logprobs=5, **most)),
        "One such response, streamed": (
            8192,
            "/v1/responses",
            {"input": "Hello", "top_logprobs": 5, "ignore_eos": True, "stream": True},
        ),
    }
    verdicts = []
    for name, (length, path, body) in largest.items():
        with client_of(model, "--max-total-tokens", length, "--max-batch-size", 131_072 // length) as (
            server,
            client,
        ):
            grown, reply = growth_mb(server.child("launcher.front"), lambda: client.post(path, json=body))  # noqa: B023
        size = len(reply.raise_for_status().content) / 1e6
        figure = f"the front grew by {grown:.0f} MB for a reply of {size:.0f} MB"
        # A single sequence is held to its own count, which is what raises the limit on longer slots.
        most_mb = MOST_REQUEST_MB if "n" in body else length * 6 * 900 / 1e6
        verdicts.append(report(name, figure, f"{most_mb:.0f} MB", grown <= most_mb))
    return all(verdicts)


PARTS = {part.__name__: part for part in (choices, prompts, echo, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"By default all of: {', '.join(PARTS)}.")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"no part is named {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(folder, max_position_embeddings=32768)
        gc.freeze()  # collecting torch's objects would stop the clients, and look like a gap
        atexit.register(gc.unfreeze)  # or torch's extensions report those objects as leaks
        verdicts = [PARTS[name](model) for name in names]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
