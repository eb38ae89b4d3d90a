"""The command lines of `neuron-shard bench` and `neuron-shard bench host`."""

import argparse
import itertools
import shlex
import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path

from loguru import logger

from launcher.bench.chat import ChatWorkload, run_chat_level
from launcher.bench.host import LEAST_VOCAB_SIZE, SPARE_TOKENS, measure_host, simulated_engine, write_model
from launcher.bench.load import Level, run_level
from launcher.bench.report import print_report
from launcher.bench.targets import Endpoint, HttpTarget, shard_target
from launcher.bench.workload import SAMPLINGS, Workload
from launcher.commands.invocation import Invocation
from launcher.commands.next_step import API_KEY, name_next
from launcher.http_config import HttpConfig
from launcher.settings import values
from launcher.settings.flags import CommandLine, Typed, UsageError
from launcher.settings.setting import Group
from launcher.settings.values import Parser
from shard.config import ShardConfig
from shard.system.environment import tidy
from shard.system.logs import phase

_MOST_CLIENTS = 1024
_STILL_RISING = 1.1  # times the rate of fewer clients
_SIMULATED = (
    "The device is simulated: a timer that returns stored logits. Only the host's work is real.\n"
    "Host ms is the part of a step in which the device waits; engine ms is sampling and text."
)


def run(argv: list[str], session: Invocation) -> int:
    if argv[:1] == ["host"]:
        _host(argv[1:], session)
    else:
        _load(argv, session)
    return 0


def _load(argv: list[str], session: Invocation) -> None:
    line = CommandLine(
        "neuron-shard bench",
        "Measure latency and throughput of a running shard or HTTP endpoint.",
        epilog="`neuron-shard bench host` measures the host's cost per step, with no model or device.",
    )
    line.add_value("--url", values.text, "A server with TGI's HTTP API. Default: the shard's socket.")
    line.add_value("--api-key", values.api_key, "The key of the server at --url.")
    line.add_value("--shard-uds-path", values.text, "As given to serve. [SHARD_UDS_PATH]")
    line.add_value(
        "--concurrency", _listed(values.integer(1, _MOST_CLIENTS)), "Default: 1,2,4,8.", [1, 2, 4, 8]
    )
    line.add_value(
        "--rounds", values.integer(1, 10_000), "Requests, or chats, from each client. Default: 3.", 3
    )
    kinds = "single: requests that share nothing (default). chat: conversations over one system prompt."
    line.add_value("--workload", values.choice("single", "chat"), kinds, "single")
    line.add_value(
        "--system-tokens", values.integer(0, 2**17), f"For chat. Default: {ChatWorkload.system_tokens}."
    )
    line.add_value("--turns", values.integer(1, 1000), f"For chat. Default: {ChatWorkload.turns}.")
    line.add_value("--new-tokens", values.integer(1), "Default: 64.", Workload.new_tokens)
    line.add_value(
        "--sampling", values.choice(*SAMPLINGS), f"{', '.join(SAMPLINGS)}. Default: top-p.", "top-p"
    )
    args = _read(line, argv)
    if args.url and args.shard_uds_path:
        raise UsageError("--url and --shard-uds-path name two targets", "keep one")
    if args.api_key and not args.url:
        raise UsageError("A shard's socket has no --api-key", "remove it, or pass --url")
    workload = _workload(args)
    typed = [Typed("--shard-uds-path", args.shard_uds_path)] if args.shard_uds_path else []
    settings = session.read_settings(typed, (Group.LOGS, Group.SHARD), keep_stdout_clean=True)

    longest = workload.longest if isinstance(workload, ChatWorkload) else workload
    aimed: AbstractContextManager[Endpoint] = (
        nullcontext(HttpTarget(args.url, args.api_key))
        if args.url
        else shard_target(settings.options().socket_path, longest)
    )
    levels, sent = [], 1
    with aimed as target:
        _run_level(target, workload, 1, 1, 0)  # pays the first-call costs
        for concurrency in args.concurrency:
            with phase(f"Measuring at concurrency {concurrency}"):
                # No prompt is sent twice, which would flatter a server that caches prefixes.
                levels.append(_run_level(target, workload, concurrency, args.rounds, sent))
            sent += concurrency * args.rounds
    described = {"kind": args.workload, **asdict(workload), "rounds": args.rounds}
    sections = {"target": target.description, "workload": described}
    note = "Time to the first token includes waiting for a slot."
    print_report(sections, [asdict(level) for level in levels], note, args.json)
    name_next(*_next_step(args, levels, settings.value("shard_uds_path")))


def _next_step(args: argparse.Namespace, levels: list[Level], socket: object) -> tuple[str, str]:
    """More clients for as long as they raise the rate, and then the other workload."""
    *fewer, most = sorted(levels, key=lambda level: level.concurrency)
    has_room = all(most.tokens_per_second > _STILL_RISING * each.tokens_per_second for each in fewer)
    flags = {"--url": args.url} if args.url else {"--shard-uds-path": socket}
    flags |= {
        "--prompt-tokens": args.prompt_tokens,
        "--new-tokens": args.new_tokens,
        "--sampling": args.sampling,
    }
    if has_room and 2 * most.concurrency <= _MOST_CLIENTS:
        purpose = "see whether more clients raise the rate"
        flags |= {"--workload": args.workload, "--system-tokens": args.system_tokens, "--turns": args.turns}
        flags["--concurrency"] = f"{most.concurrency},{2 * most.concurrency}"
    elif args.workload == "single":
        purpose, flags["--workload"] = "measure chats, which reuse prefixes", "chat"
    else:
        purpose = "compare it with requests that share nothing"
    words = [str(word) for flag in flags.items() if flag[1] is not None for word in flag]
    return purpose, shlex.join(["neuron-shard", "bench", *words]) + f" {API_KEY}" * bool(args.api_key)


def _workload(args: argparse.Namespace) -> Workload | ChatWorkload:
    lengths = args.prompt_tokens, args.new_tokens, args.sampling
    chat = {name: value for name in ("system_tokens", "turns") if (value := getattr(args, name)) is not None}
    if args.workload == "chat":
        return ChatWorkload(*lengths, **chat)
    if chat:
        raise UsageError("--system-tokens and --turns describe a chat", "add --workload chat, or remove them")
    return Workload(*lengths)


def _run_level(
    target: Endpoint, workload: Workload | ChatWorkload, concurrency: int, rounds: int, first_number: int
) -> Level:
    if isinstance(workload, ChatWorkload):
        return run_chat_level(target, workload, concurrency, rounds, first_number)
    return run_level(target, workload, concurrency, rounds, first_number)


def _host(argv: list[str], session: Invocation) -> None:
    line = CommandLine("neuron-shard bench host", "Measure the host's cost per step over a simulated device.")
    line.add_value("--batch-size", _listed(values.integer(1, 128)), "Default: 1,8,32.", [1, 8, 32])
    modes = ["greedy", "top-p", "penalty"]
    help_ = f"Any of {','.join(SAMPLINGS)}. Default: {','.join(modes)}."
    line.add_value("--sampling", _listed(values.choice(*SAMPLINGS)), help_, modes)
    line.add_value("--lookahead", _listed(values.boolean), "true or false. Default: both.", [True, False])
    engines = values.choice("library", "native")
    line.add_value("--neuron-engine", engines, "library or native. Default: library.", "library")
    delay = values.number("a number from 0 to 10000", lambda n: 0 <= n <= 10_000)
    line.add_value("--step-ms", delay, "How long the device takes. Default: 25.", 25.0)
    line.add_value("--steps", values.integer(1, 100_000), "Steps timed for each row. Default: 100.", 100)
    line.add_value("--vocab-size", values.integer(LEAST_VOCAB_SIZE, 2**19), "Default: 128256.", 128_256)
    args = _read(line, argv)
    session.read_settings((), [Group.LOGS], keep_stdout_clean=True)

    costs, step_seconds = [], args.step_ms / 1000
    with tempfile.TemporaryDirectory(prefix="neuron-shard-") as folder:
        write_model(Path(folder), args.vocab_size)
        for size, lookahead in itertools.product(args.batch_size, args.lookahead):
            logger.info(f"Measuring batch {size}, {'with' if lookahead else 'without'} lookahead")
            config = ShardConfig(
                folder,
                max_batch_size=size,
                max_input_tokens=args.prompt_tokens,
                max_total_tokens=args.prompt_tokens + args.steps + SPARE_TOKENS + size,
                lookahead=lookahead,
                neuron_engine=args.neuron_engine,
                prefix_caching=False,
            )
            with simulated_engine(config, step_seconds) as (serving, device_seconds):
                for sampling in args.sampling:
                    costs.append(
                        measure_host(serving, device_seconds, args.prompt_tokens, sampling, args.steps)
                    )
    sections = {
        "device": {
            "simulated": True,
            "engine": args.neuron_engine,
            "step_ms": args.step_ms,
            "vocab_size": args.vocab_size,
        },
        "workload": {"prompt_tokens": args.prompt_tokens, "steps": args.steps},
    }
    print_report(sections, [asdict(cost) for cost in costs], _SIMULATED, args.json)
    name_next("measure a running server", f"neuron-shard bench --url http://127.0.0.1:{HttpConfig.port}")


def _read(line: CommandLine, argv: list[str]) -> argparse.Namespace:
    line.add_value("--prompt-tokens", values.integer(2, 2**17), "Default: 128.", Workload.prompt_tokens)
    line.add_argument("--json", action="store_true", help="Print the figures as JSON.")
    return line.read(argv)


def _listed(parse: Parser) -> Parser:
    def parse_each(text: str) -> list[object]:
        try:
            items = [parse(tidy(item)) for item in text.split(",")]
        except ValueError as expected:
            raise ValueError(f"{expected}, or several separated by commas") from None
        if None in items:
            raise ValueError("one or more values separated by commas")
        return items

    return parse_each
