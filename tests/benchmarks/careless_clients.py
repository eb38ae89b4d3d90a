"""What one careless client costs the others: python -m tests.benchmarks.careless_clients [ROW ...]

A real server, with 256 file descriptors and a tiny model, streams to an innocent client while each row's
input arrives. Where that input ends the HTTP side or stops the shard, the time to recover counts instead.
"""

import argparse
import atexit
import gc
import json
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
from safetensors.numpy import load_file, save_file

from tests.support.fronts import connect, events, http_client, request_bytes, start_request
from tests.support.http_cases import CHATS, chat, generate
from tests.support.models import EOS, write_tiny_model
from tests.support.peers import PEERS
from tests.support.routers import ROUTERS
from tests.support.servers import NEURON_SHARD, serving, wait_for

MOST_GAP_SECONDS, MOST_GROWTH_MB, MOST_OUTAGE_SECONDS, MOST_FALSE_HEALTH_SECONDS = 1, 300, 10, 15
DEVICE_TIMEOUT, DRAIN_SECONDS, CONCURRENT = 14, 0.2, 16
FLAGS = (
    *("--max-batch-size", 8, "--max-input-tokens", 1024, "--max-total-tokens", 4096),
    *("--max-concurrent-requests", CONCURRENT, "--device-timeout", DEVICE_TIMEOUT),
    *("--graceful-termination-timeout", DRAIN_SECONDS),
)
FEW_DESCRIPTORS = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *NEURON_SHARD)
INNOCENT = generate(max_new_tokens=1000)
ROWS = {}


class Wrong(Exception):
    """The server did not do what a row requires of it."""


def row(function):
    ROWS[function.__name__.replace("_", "-")] = function
    return function


def post(client, path, body, times=1):
    """Sends the request that many times at once, and counts the statuses."""
    content = json.dumps(body, separators=(",", ":"))

    def once(_):
        try:
            return client.post(
                path, content=content, headers={"content-type": "application/json"}
            ).status_code
        except httpx.TransportError as error:
            return type(error).__name__

    with ThreadPoolExecutor(times) as pool:
        return ", ".join(
            f"{count} x {status}" for status, count in Counter(pool.map(once, range(times))).items()
        )


def status_of(client, path, body=None):
    with suppress(httpx.TransportError):
        return client.request("POST" if body else "GET", path, json=body, timeout=3).status_code
    return None


def with_schema(schema):
    return generate(grammar={"type": "json", "value": schema})


@row
def nothing(server, client):
    return "the baseline"


@row
def recursive_schema(server, client):
    return post(client, "/generate", with_schema({"type": "object", "properties": {"next": {"$ref": "#"}}}))


@row
def long_repeat(server, client):
    return post(client, "/generate", generate(grammar={"type": "regex", "value": "a{" + "1" * 300_000}))


@row
def optional_properties(server, client):
    def send(number):
        properties = {f"{number}{index:x}": {} for index in range(35_000)}
        return post(client, "/generate", with_schema({"type": "object", "properties": properties}))

    with ThreadPoolExecutor(6) as pool:
        return ", ".join(sorted(set(pool.map(send, range(6))))) + " each"


@row
def slow_grammars(server, client):
    def send(number):
        pattern = r"[\p{L}&\p{N}]?" * 20_000 + str(number)  # within every limit but those on compiling
        return post(client, "/generate", generate(grammar={"type": "regex", "value": pattern}))

    with ThreadPoolExecutor(6) as pool:
        return ", ".join(sorted(set(pool.map(send, range(6))))) + " each"


@row
def huge_model_name(server, client):
    with start_request(client, CHATS, chat(model="m" * 1_900_000, stream=True, max_tokens=200)) as unread:
        time.sleep(2)
        return unread.recv(12).decode()


@row
def tokenize(server, client):
    return post(client, "/tokenize", generate("1" * 1_990_000), 2)


@row
def tokenize_at_the_limit(server, client):
    return post(client, "/tokenize", generate("1" * 250_000), 2)


@row
def unread_streams(server, client):
    # Each ends with its prompt, which as JSON is more than the kernel buffers.
    body = generate("é," * 600_000, truncate=5, max_new_tokens=2, return_full_text=True)
    with ExitStack() as stack:
        for _ in range(CONCURRENT):
            stack.enter_context(start_request(client, "/generate_stream", body)).recv(1)
        wait_for(
            lambda: status_of(client, "/v1/completions", {"prompt": [*"abcd"], "max_tokens": 1}) == 200,
            "room",
            10,
        )
    return "others are admitted"


@row
def half_sent_bodies(server, client):
    lines = server.output().count("\n")
    with ExitStack() as stack:
        for _ in range(260):
            stack.enter_context(connect(client)).sendall(request_bytes("/generate", generate())[:-5])
        time.sleep(1)
        if status_of(client, "/health") != 200:
            raise Wrong("/health does not answer")
    lines = server.output().count("\n") - lines
    return f"/health answers; {lines} log lines"


@row
def half_sent_large_bodies(server, client):
    request = request_bytes("/generate", generate("a" * 1_990_000))[:-5]
    with ExitStack() as stack:
        for _ in range(170):
            with suppress(OSError):
                stack.enter_context(connect(client)).sendall(request)
        return f"an ordinary request gets {status_of(client, '/generate', generate())}"


@row
def one_huge_word(server, client):
    return post(client, "/generate", generate("ab" * 990_000, truncate=100))


@row
def past_calls(server, client):
    return post(
        client, CHATS, chat({"role": "assistant", "tool_calls": [{"function": {"name": "a"}}] * 70_000})
    )


@row
def chat_at_the_limit(server, client):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": '{"b": 1}'}}]}
    return post(client, CHATS, chat(*[call] * 10_000), 4)


@row
def empty_arrays(server, client):
    return post(client, "/generate", {**generate(), "options": [[[]]] * 390_000}, 4)


@row
def forged_log_lines(server, client):
    text = "x\nFORGED \x1b[2J"
    outcome = post(
        client, "/generate", with_schema({"properties": {"a": {"type": "string", "format": text}}})
    )
    time.sleep(0.3)
    if "\nFORGED" in server.output() or "\x1b[2J" in server.output():
        raise Wrong("the log has the client's line break or escape code")
    return f"{outcome}; the log is clean"


@row
def killed_http_side(server, client):
    http_side(server).kill()
    return "SIGKILL"


@row
def drain_limit(server, client):
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(client.post, "/generate_stream", json=generate(max_new_tokens=4000))
        time.sleep(0.3)
        server.process.send_signal(signal.SIGTERM)
    try:
        last = events(stream.result())[-1]
    except httpx.TransportError:
        raise Wrong("the stream's body is broken") from None
    if "error" not in last:
        raise Wrong("the stream ended before the drain did")
    return f"the last event is {last['error_type']}"


@row
def stopped_shard(server, client):
    server.child("shard").suspend()
    stopped = time.monotonic()
    wait_for(lambda: status_of(client, "/health") != 200, "/health to fail", MOST_FALSE_HEALTH_SECONDS)
    noticed = time.monotonic() - stopped
    wait_for(lambda: server.process.poll() is not None, "the launcher to give up", DEVICE_TIMEOUT + 15)
    return f"/health fails after {noticed:.0f} s; the launcher ends after {time.monotonic() - stopped:.0f} s"


ENDS_THE_SERVER = (drain_limit, stopped_shard)


def http_side(server):
    return server.child("launcher.front" if "builtin" in server.process.args else "text-generation-router")


class Watch:
    """The innocent client, and the memory of the server's processes."""

    def __init__(self, server):
        self.longest_gap = self.longest_outage = self.growth = 0.0
        self._server = server
        self._last_token = None
        self._done = threading.Event()

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(2) as pool:
            watchers = [pool.submit(self._stream), pool.submit(self._weigh)]
            try:
                wait_for(lambda: self._last_token, "the innocent stream", 30)
                yield
                time.sleep(1)  # work that is left behind counts too
                ended = time.monotonic()
                wait_for(lambda: self._last_token > ended, "the innocent stream to go on", 30)
            finally:
                self._done.set()
        for watcher in watchers:
            watcher.result()

    def _stream(self):
        """One stream after another, so the wait for a first token is a gap too."""
        is_broken = False
        with http_client(self._server.url) as client:
            while not self._done.is_set():
                try:
                    with client.stream("POST", "/generate_stream", json=INNOCENT, timeout=30) as reply:
                        for line in reply.iter_lines():
                            if self._done.is_set():
                                return
                            if '"token"' in line:
                                self._note_token(is_broken)
                                is_broken = False
                except httpx.TransportError:
                    is_broken = True
                    time.sleep(0.05)

    def _note_token(self, after_an_outage):
        now = time.monotonic()
        gap, self._last_token = now - (self._last_token or now), now
        if after_an_outage:
            self.longest_outage = max(self.longest_outage, gap)
        else:
            self.longest_gap = max(self.longest_gap, gap)

    def _weigh(self):
        before = self._megabytes()
        while not self._done.wait(0.05):
            self.growth = max(self.growth, self._megabytes() - before)

    def _megabytes(self):
        total = 0
        for process in (psutil.Process(self._server.process.pid), *self._server.descendants()):
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total / 1e6


def write_endless_model(folder):
    """The logit of its end-of-text token is always 0, which is never the largest."""
    model = write_tiny_model(folder, max_position_embeddings=4096)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][EOS] = 0
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def measure(name, server):
    """Prints the row, and returns whether it met the targets."""
    watch, fresh = Watch(server), httpx.Limits(max_keepalive_connections=0)
    is_watched = ROWS[name] not in ENDS_THE_SERVER
    pid = http_side(server).pid
    with http_client(server.url, limits=fresh) as client:
        try:
            with watch.running() if is_watched else ExitStack():
                outcome, is_right = ROWS[name](server, client), True
        except (Wrong, AssertionError, OSError) as error:
            outcome, is_right = str(error), False
    if watch.longest_outage and http_side(server).pid == pid:
        outcome, is_right = f"{outcome}; the innocent stream broke", False
    is_right &= watch.longest_gap < MOST_GAP_SECONDS and watch.growth < MOST_GROWTH_MB
    is_right &= watch.longest_outage < MOST_OUTAGE_SECONDS
    gap, growth = (f"{watch.longest_gap:.2f}", f"{watch.growth:.0f}") if is_watched else ("-", "-")
    outage = f"{watch.longest_outage:.1f}" if watch.longest_outage else "-"
    print(
        f"{name:<24}{gap:>7}{growth:>11}{outage:>9}  {'ok  ' if is_right else 'MISS'}  {outcome}", flush=True
    )
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"By default all of: {', '.join(ROWS)}.")
    parser.add_argument("--router", choices=["builtin", *ROUTERS], default="builtin")
    args = parser.parse_args()
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"no row is named {', '.join(unknown)}")
    router = PEERS / ROUTERS[args.router] if args.router in ROUTERS else "builtin"
    print(
        f"Targets: gap < {MOST_GAP_SECONDS} s, growth < {MOST_GROWTH_MB} MB, back < {MOST_OUTAGE_SECONDS} s"
    )
    print(f"{'input':<24}{'gap, s':>7}{'growth, MB':>11}{'back, s':>9}")
    verdicts, server = [], None
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        model = write_endless_model(folder)
        gc.freeze()  # collecting torch's objects would stop the innocent client, and look like a gap
        atexit.register(gc.unfreeze)  # or torch's extensions report those objects as leaks
        for name in args.rows or ROWS:
            if server is None or server.process.poll() is not None:
                flags = ("--model-id", model, "--router", router, *FLAGS)
                server = servers.enter_context(
                    serving(*flags, env={"OMP_NUM_THREADS": 1}, command=FEW_DESCRIPTORS)
                )
            verdicts.append(measure(name, server))
            if ROWS[name] in ENDS_THE_SERVER:
                servers.close()
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
