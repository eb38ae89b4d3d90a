import json
from unittest import mock

import pytest

from launcher.bench.chat import ChatWorkload, run_chat_level
from launcher.bench.load import run_level, summarise
from launcher.bench.targets import HttpTarget, shard_target
from launcher.bench.workload import SAMPLINGS, Workload
from shard.types import SetupError
from tests.support.backends import FakeBackend, endless_logits
from tests.support.fronts import running_front
from tests.support.servers import free_port, run_command
from tests.support.shards import make_engine, serving_engine


@pytest.fixture(scope="module")
def server(tiny_model):
    engine, backend = make_engine(tiny_model(), lambda config: FakeBackend(config, endless_logits))
    with serving_engine(engine) as path, running_front(path, tiny_model(), api_key="sesame") as client:
        yield path, str(client.base_url), backend


def test_figures_follow_from_the_arrival_times():
    level = summarise(2, [(10.0, [10.1, 10.12, 10.16]), (10.0, [10.3, 10.5])])
    assert (level.requests, level.tokens) == (2, 5)
    assert level.tokens_per_second == pytest.approx(10)
    assert (level.first_token_median_ms, level.first_token_p99_ms) == pytest.approx((200, 298))
    assert (level.inter_token_median_ms, level.inter_token_p99_ms) == pytest.approx((40, 196.8))
    assert summarise(1, [(0.0, [1.0])]).inter_token_median_ms is None


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_both_targets_put_the_same_work_on_the_device(server, sampling):
    path, url, backend = server
    workload, work = Workload(20, 5, sampling), []
    with shard_target(path, workload) as shard:
        for target in (shard, HttpTarget(url, "sesame")):
            backend.calls.clear()
            level = run_level(target, workload, concurrency=6, rounds=2)
            assert (level.requests, level.tokens) == (12, 60)
            work.append(
                sorted((span.start, list(span.tokens)) for _, spans in backend.calls for span in spans)
            )
    assert work[0] == work[1]
    prompts = {tuple(tokens) for start, tokens in work[0] if start == 0}
    assert [len(prompt) for prompt in prompts] == [20] * 12


def test_both_targets_hold_the_same_conversations(server):
    path, url, _ = server
    workload, talks = ChatWorkload(2, 3, "top-p", system_tokens=3, turns=2), []
    with shard_target(path, workload.longest) as shard:
        for target in (shard, HttpTarget(url, "sesame")):
            with mock.patch.object(target, "answer", wraps=target.answer) as asked:
                level = run_chat_level(target, workload, concurrency=3, rounds=2)
            requests = [call.args[0] for call in asked.call_args_list]
            assert (level.requests, level.tokens) == (12, sum(each.max_new_tokens for each in requests))
            talks.append({each.id: each.inputs for each in requests})
    assert talks[0] == talks[1]


def test_the_command_holds_conversations(server):
    flags = "--workload Chat --turns 2 --system-tokens 0 --prompt-tokens 2 --new-tokens 2 --concurrency 2"
    done = run_command("bench", "--url", server[1], "--api-key", "sesame", *flags.split(), "--json")
    report = json.loads(done.stdout)
    assert (report["workload"]["kind"], report["workload"]["system_tokens"]) == ("chat", 0)
    assert report["results"][0]["requests"] == 2 * 3 * 2


@pytest.mark.parametrize("route", ["/", "/generate", "/generate_stream", "/invocations", "/v1"])
def test_a_url_may_name_a_route(server, route):
    target = HttpTarget(server[1].rstrip("/") + route, "sesame")
    assert len(target.token_times(Workload(8, 3).request(0))) == 3


def test_the_command_prints_a_row_for_each_concurrency(server):
    flags = "--concurrency", "1, 5", "--rounds", 1, "--prompt-tokens", 8, "--new-tokens", 4
    done = run_command("bench", "--shard-uds-path", server[0].removesuffix("-0"), *flags, "--json")
    report = json.loads(done.stdout)
    assert [(row["concurrency"], row["tokens"]) for row in report["results"]] == [(1, 4), (5, 20)]
    assert (report["target"]["slots"], report["workload"]["new_tokens"]) == (4, 4)
    table = run_command("bench", "--url", server[1], "--api-key", "sesame", *flags).stdout
    assert "tokens/s" in table
    assert ["5", "20"] in [line.split()[:2] for line in table.splitlines()]
    assert "sesame" not in table


def test_a_failed_request_is_never_counted(server):
    path, url, _ = server
    for target, workload, cause in (
        (HttpTarget(url), Workload(8, 3), "401.*Fix: pass the server's --api-key"),
        (HttpTarget(url, "sesame"), Workload(8, 999), "max_new_tokens.*lower"),
        (HttpTarget(url.rstrip("/") + "/nowhere", "sesame"), Workload(8, 3), "404.*Fix: give --url the root"),
        (HttpTarget(f"http://127.0.0.1:{free_port()}"), Workload(), "No answer from"),
    ):
        with pytest.raises(SetupError, match=cause):
            run_level(target, workload, 2, 2)
    with pytest.raises(SetupError, match="not 8 and 1007"), shard_target(path, Workload(8, 999)):
        pass


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "No shard answers"),
        (["--url", "localhost:3000"], "not a plain HTTP address"),
        (["--url", "http://127.0.0.1:port"], "not a plain HTTP address"),
        (["--url", "http://127.0.0.1", "--shard-uds-path", "x"], "two targets"),
        (["--api-key", "x"], "has no --api-key"),
        (["--turns", "2"], "add --workload chat"),
        (["--concurrency", "1,0"], "from 1 to 1024, or several"),
        (["host", "--rounds", "2"], "Unknown flag --rounds"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    done = run_command("bench", *flags)
    assert done.returncode
    assert cause in done.stderr.splitlines()[-1]
