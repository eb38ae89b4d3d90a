"""Records what TGI's routers send, for replay where they are absent: python -m tests.end_to_end.record"""

import base64
import json
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc

from shard.config import ShardConfig
from shard.wire.schema import Schema
from tests.end_to_end.schemas import SCHEMAS, TOOLS
from tests.end_to_end.traffic import crowd_plan, run_crowd
from tests.support.backends import FakeBackend, endless_logits
from tests.support.fronts import http_client
from tests.support.models import write_tiny_model
from tests.support.peers import PEERS
from tests.support.routers import ROUTERS, http_side
from tests.support.shards import make_engine, serving_engine, wait_until

RECORDED = Path(__file__).with_name("recorded")
SHAPE = {"max_batch_size": 4, "max_input_tokens": 800, "max_total_tokens": 1000}


def endless_engine(model_dir, **fields):
    """No token ends a request, so a recording holds whatever the tokens are."""
    return make_engine(model_dir, partial(FakeBackend, logits_for=endless_logits), **SHAPE, **fields)[0]


def read_calls(version):
    lines = (RECORDED / f"router-{version}.txt").read_text().splitlines()
    return [(method, base64.b64decode(data)) for method, _, data in (line.partition(" ") for line in lines)]


@contextmanager
def tapped(socket_path, schema, calls):
    """A second socket that notes each request's bytes and passes them on."""
    tap_path, lock = f"{socket_path}-tap", threading.Lock()

    def forward(method, data, context):
        with lock:
            calls.append((method, data))
            if method == "ServiceDiscovery":
                return schema["ServiceDiscoveryResponse"](urls=[f"unix://{tap_path}"]).SerializeToString()
            try:
                return channel.unary_unary(f"/{schema.service}/{method}")(data)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

    handlers = {
        method: grpc.unary_unary_rpc_method_handler(partial(forward, method))
        for method in Schema("v3").methods
    }
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(schema.service, handlers)]
    )
    server.add_insecure_port(f"unix:{tap_path}")
    with grpc.insecure_channel(f"unix:{socket_path}") as channel:
        server.start()
        try:
            yield tap_path
        finally:
            server.stop(None).wait()


def chat(client, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "seed": 1, **fields}
    return client.post("/v1/chat/completions", json=body)


def record(version, model_dir):
    """Returns the calls of a session, and the grammar that the router made of each schema."""
    schema, calls, grammars = Schema(version), [], {}
    engine = endless_engine(model_dir)

    def last_grammar():
        data = next(data for method, data in reversed(calls) if method == "Prefill")
        parameters = schema["PrefillRequest"].FromString(data).batch.requests[0].parameters
        return {"type": parameters.grammar_type, "grammar": parameters.grammar}

    with serving_engine(engine) as socket_path, tapped(socket_path, schema, calls) as tap_path:
        config = ShardConfig(str(model_dir), socket_path=tap_path, **SHAPE)
        with http_side(config, PEERS / ROUTERS[version]) as url, http_client(url) as client:
            run_crowd(client, crowd_plan())
            wait_until(lambda: engine.free_slots == 4)
            assert chat(client, model="some/name").is_success
            scored = {"max_new_tokens": 2, "decoder_input_details": True, "details": True}
            assert client.post("/generate", json={"inputs": "Paris", "parameters": scored}).is_success
            # After a failed request, the router's health check is a Prefill.
            broken = {"max_new_tokens": 2, "grammar": {"type": "regex", "value": "(a"}}
            assert client.post("/generate", json={"inputs": "a", "parameters": broken}).status_code == 424
            assert client.get("/health").is_success
            session = list(calls)
            for name, value in SCHEMAS.items():
                parameters = {"max_new_tokens": 1, "grammar": {"type": "json", "value": value}}
                client.post("/generate", json={"inputs": "a", "parameters": parameters}).raise_for_status()
                grammars[name] = last_grammar()
            chat(client, tools=TOOLS, tool_choice="required", tool_prompt="Call.")  # too short to succeed
            grammars["tools"] = last_grammar()
            assert "lamp" in grammars["tools"]["grammar"]
    return session, grammars


def main():
    with tempfile.TemporaryDirectory() as folder:
        for version in ROUTERS:
            calls, grammars = record(version, write_tiny_model(folder, max_position_embeddings=1024))
            lines = (f"{method} {base64.b64encode(data).decode()}".strip() for method, data in calls)
            (RECORDED / f"router-{version}.txt").write_text("\n".join(lines) + "\n")
    (RECORDED / "grammars.json").write_text(json.dumps(grammars, indent=1) + "\n")


if __name__ == "__main__":
    main()
