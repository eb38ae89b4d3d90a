"""What tools cost: python -m tests.benchmarks.tool_calls

Chats with and without tools take turns on the native engine over a simulated device, with Granite 4's
tokenizer and template. Their prompts are of one length, and the model writes the same words and call to each.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from loguru import logger

from launcher.bench.host import private_shard, write_model
from launcher.chat.formats import FORMATS
from launcher.chat.model import ChatModel, Turn
from launcher.chat.templates import ChatTemplates
from launcher.chat.tools import Tool, ToolOffer
from launcher.process.children import python_module
from shard.config import ShardConfig
from shard.text import Vocabulary
from shard.types import FinishReason, GeneratedText, Generation, Token
from tests.support.fronts import http_client
from tests.support.http_cases import CHATS, chat
from tests.support.models import GRANITE4, real_model
from tests.support.routers import http_side
from tests.support.writers import CHATML, asking, shaped, writer

ROWS, STEP_SECONDS = 256, 0.025
WORDS = "The tide turns twice a day, and the harbour master keeps a table of it. " * 5
SCRIPT = WORDS + FORMATS["hermes"].write([("tool_7", {"days": 3, "note": WORDS, "port_7": "Bergen"})])
TOOLS = [
    Tool(
        f"tool_{n}",
        "Looks up tides",
        shaped("note", note="string", days="integer", **{f"port_{n}": "string"}),
    )
    for n in range(40)
]


def serve_script(config_json, prompt_tokens):
    """The shard's process. The stored row for each place in a slot favours the script's next token."""
    import torch

    from shard.backends import simulated
    from shard.backends.costs import Costs
    from shard.backends.simulated import chat_like_logits
    from shard.main import main

    config = ShardConfig.from_json(config_json)
    vocabulary = Vocabulary.load(config.model_dir)
    logits = chat_like_logits(ROWS, vocabulary.tokenizer.get_vocab_size())
    for place, token in enumerate(
        [*vocabulary.encode(SCRIPT, False), *vocabulary.eos_ids], int(prompt_tokens) - 1
    ):
        logits[place % ROWS, token] = logits[place % ROWS].max() + 8
    answer = simulated.SimulatedCores._answer

    def by_place_alone(cores, shape, fed):
        return answer(
            cores, shape, {key: each * 0 if key == "embeddings" else each for key, each in fed.items()}
        )

    simulated.SimulatedCores._answer = by_place_alone
    costs = Costs(step=STEP_SECONDS)
    main(config, partial(simulated.load_simulated, costs=costs, logits=torch.from_numpy(logits)))


def write_granite(folder):
    """Returns the bodies of the chats, and the length of each one's prompt."""
    source = real_model(GRANITE4)
    vocabulary, template = Vocabulary.load(source), (source / "chat_template.jinja").read_text()
    write_model(folder, vocabulary.tokenizer.get_vocab_size())
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": min(vocabulary.eos_ids)}))
    model = ChatModel(ChatTemplates.load(folder), vocabulary)
    bare, length = (len(vocabulary.encode(model.prompt(asking(*tools)).text, False)) for tools in ([], TOOLS))
    question, listing = asking().messages[0].text, ToolOffer(TOOLS).listing()
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in listing]
    return {
        "no tools": chat({"role": "user", "content": question + " a" * (length - bare)}),
        "40 tools": chat({"role": "user", "content": question}, tools=listing),
        "40 strict tools": chat({"role": "user", "content": question}, tools=strict),
    }, length


def decode_rate(client, body):
    """Tokens a second, from a stream's first chunk to its last."""
    streaming = {"max_tokens": ROWS, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    with client.stream("POST", CHATS, json={**body, **streaming}) as reply:
        chunks = [(time.perf_counter(), line) for line in reply.iter_lines() if line.startswith("data: {")]
    first, last = (json.loads(chunks[place][1][6:]) for place in (0, -1))
    assert last["choices"][0]["finish_reason"] == ("tool_calls" if "tools" in body else "stop"), last
    tokens = last["usage"]["completion_tokens"] - first["usage"]["completion_tokens"]
    return tokens / (chunks[-1][0] - chunks[0][0])


def decoding(folder, rounds):
    bodies, length = write_granite(folder)
    shape = {"max_batch_size": 32, "max_input_tokens": length, "max_total_tokens": 4096}
    config = ShardConfig(str(folder), **shape, dtype="bfloat16", num_cores=8, lookahead=True)
    with (
        private_shard(
            config, lambda ours: python_module(__spec__.name, "shard", ours.to_json(), str(length))
        ) as shard,
        http_side(shard, None) as url,
        http_client(url) as client,
        ThreadPoolExecutor(32) as pool,
    ):
        for clients in (1, 8, 32):
            rates = {name: [] for name in bodies}
            for _ in range(rounds):
                for name, body in bodies.items():
                    sampled = [{**body, "temperature": 0.7, "top_p": 0.9}] * clients
                    rates[name].append(sum(pool.map(partial(decode_rate, client), sampled)))
            plain = rates.pop("no tools")
            ratios = (
                f"{name} {statistics.median(np.divide(each, plain)):.3f}" for name, each in rates.items()
            )
            print(f"{clients} clients, {statistics.median(plain):.0f} tokens/s:", *ratios, "(target 0.95)")


def reading_seconds(turn, text):
    answer, started = turn.answer(), time.process_time()
    for place in range(0, len(text), 4):
        ending = GeneratedText("", 0, FinishReason.EOS_TOKEN, None) if place + 4 >= len(text) else None
        answer.add(Generation(0, Token(1000, 0.0, text[place : place + 4], False), ending))
    assert answer.whole_calls == 1
    return time.process_time() - started


def parsing():
    values = {
        "a string": lambda size: WORDS * (size // len(WORDS)),
        "a list": lambda size: [12] * (size // 4),
    }
    for name, calls in FORMATS.items():
        turn = Turn(
            writer().model(CHATML, call_format=name), asking(Tool("f", parameters=shaped(x="string")))
        )
        figures = []
        for kind, value in values.items():
            key = "x" if kind == "a string" else "y"
            small, large = (calls.write([("f", {key: value(size)})]) for size in (62_500, 1_000_000))
            ratio = (
                (seconds := reading_seconds(turn, large))
                / reading_seconds(turn, small)
                * len(small)
                / len(large)
            )
            figures.append(f"{kind} {seconds:.1f} s ({ratio:.2f})")
        print(f"{name}, 1 MB (its time for a byte against a sixteenth's):", *figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    logger.remove()
    with tempfile.TemporaryDirectory() as folder:
        decoding(Path(folder), args.rounds)
    parsing()


if __name__ == "__main__":
    serve_script(*sys.argv[2:]) if sys.argv[1:2] == ["shard"] else main()
