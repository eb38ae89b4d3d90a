"""`batch --url`, against the real front and against a service that misbehaves."""

import itertools
import os
import threading
from collections import Counter

import pytest

from launcher.client import pacing
from launcher.settings.flags import UsageError
from shard.types import SetupError
from tests.support.fronts import running_front
from tests.support.http_cases import CHATS, COMPLETIONS
from tests.support.jobs import echo, mock_service, records, request, run_batch, write_lines
from tests.support.servers import free_port
from tests.support.shards import scripted_shard

KEY = {"API_KEY": "open sesame"}


def test_a_server_with_few_places_answers_every_line_as_it_does_over_http(tiny_model, source, output, logs):
    chat = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Paris"}]}
    others = [request("chat", CHATS, **chat), request("long", prompt="a " * 999), request("lost", "/v2/chat")]
    write_lines(source, [*others, *(request(n, prompt=f"Say {n}") for n in range(30))])
    with (
        scripted_shard(tiny_model(), lambda prompt: prompt[-2:]) as shard,
        running_front(shard, tiny_model(), max_concurrent_requests=3, api_key=KEY["API_KEY"]) as client,
    ):
        with pytest.raises(SetupError, match="needs another API key"):
            run_batch(source, output, "--url", client.base_url)
        with pytest.raises(SetupError, match="is a path inside a server"):
            run_batch(source, output, "--url", f"{client.base_url}/docs/x", **KEY)
        assert run_batch(source, output, "--url", f"{client.base_url}/v1/", **KEY) == 3
        direct = client.post(CHATS, json=chat, headers={"x-api-key": KEY["API_KEY"]}).json()

    chatted, too_long, lost, *said = (each["response"] for each in records(output).values())
    assert [each["body"]["choices"][0]["text"] for each in said] == [f"Say {n}"[-2:] for n in range(30)]
    assert (chatted["body"]["choices"], chatted["body"]["model"]) == (direct["choices"], direct["model"])
    assert (too_long["status_code"], lost["status_code"]) == (422, 404)
    assert "must have less than 128 tokens" in too_long["body"]["error"]["message"]
    assert records(output)[2]["error"]["message"].startswith("Line 2: Input validation error")
    assert any("failed with 429" in line for line in logs)
    assert sum("Line 1 names another model than test/model" in line for line in logs) == 1


@pytest.mark.parametrize(
    "trouble", [(429, {}), (503, b"<html>"), (502, b""), (424, {}), (200, b"<html>"), None]
)
def test_a_passing_failure_is_tried_again(trouble, service, source, output):
    tries = Counter()

    def answer(heard):
        tries[heard.body["prompt"]] += 1
        return trouble if tries[heard.body["prompt"]] <= 2 else echo(heard)

    service.answer = answer
    assert run_batch(source, output, "--url", service.url) == 0
    assert [each["response"]["body"]["echo"] for each in records(output).values()] == [
        request(n)["body"] for n in range(1, 6)
    ]


def test_a_line_that_the_server_fails_on_is_left_for_the_next_run(service, source, output, logs):
    service.answer = lambda heard: (500, {"error": "secret"}) if "2" in heard.body["prompt"] else echo(heard)
    with pytest.raises(SetupError, match="has 4 of 5 lines.*run the same command again"):
        run_batch(source, output, "--url", service.url)
    assert list(records(output)) == [1, 3, 4, 5]
    assert "Line 2 is left for the next run, after status 500" in logs

    service.answer, service.heard = echo, []
    assert run_batch(source, output, "--url", service.url) == 0
    assert run_batch(source, output, "--url", service.url) == 0
    assert [heard.body for heard in service.heard] == [request(2)["body"]]
    assert list(records(output)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("status", [429, 503, 424, 404])
def test_a_service_that_goes_down_stops_the_job_after_its_retries(status, service, source, output):
    def answer(heard):
        if len(service.heard) <= 2:
            return echo(heard)
        service.pages = dict.fromkeys(service.pages, (503 if status == 424 else status, b""))
        return status, b""

    service.answer = answer
    with pytest.raises(SetupError, match=f"No answer from .*status {status}"):
        run_batch(source, output, "--url", service.url, "--concurrency", 1, "--retries", 4)
    assert (len(service.heard), list(records(output))) == (2 + 1 + 4, [1, 2])


def test_a_bare_404_is_final_only_from_a_model_server(service, source, output, tmp_path, monkeypatch):
    service.answer = lambda _: (404, b"")
    assert run_batch(source, output, "--url", service.url) == 3
    assert {each["error"]["code"] for each in records(output).values()} == {"route"}

    monkeypatch.setattr(pacing, "_MOST_NOT_FOUND", 2)
    service.pages = {}
    with pytest.raises(SetupError, match="status 404.*check --url"):
        run_batch(source, tmp_path / "other", "--url", service.url)
    assert not records(tmp_path / "other")


def test_after_a_429_no_more_are_open_than_the_service_accepts(service, source, output):
    places, refusals = threading.Semaphore(4), itertools.count()

    def answer(heard):
        if not places.acquire(blocking=False):
            next(refusals)
            return 429, {}
        threading.Event().wait(0.003)
        places.release()
        return echo(heard)

    service.answer = answer
    write_lines(source, map(request, range(200)))
    assert run_batch(source, output, "--url", service.url, "--concurrency", 32) == 0
    assert len(records(output)) == 200 and next(refusals) < 200


def test_connections_are_renewed_so_that_new_pods_get_work(service, source, output):
    run_batch(write_lines(source, map(request, range(40))), output, "--url", service.url, "--concurrency", 1)
    assert len({heard.port for heard in service.heard}) == 3


def test_nothing_follows_a_redirect(service, source, output):
    with mock_service() as other:
        service.answer = lambda _: (307, b"", {"Location": other.url + COMPLETIONS})
        with pytest.raises(SetupError, match="redirects with status 307"):
            run_batch(source, output, "--url", service.url, **KEY)
    assert service.heard[0].headers["Authorization"] == "Bearer open sesame"
    assert not other.heard and not records(output)


@pytest.mark.parametrize("left", [1, 0])
def test_a_job_goes_on_at_another_address_but_not_with_another_model(left, service, source, output):
    run_batch(source, output, "--url", service.url)
    os.truncate(output, output.stat().st_size - left)
    with mock_service() as other:
        other.pages["/info"] = (200, {"model_id": "another"})
        with pytest.raises(SetupError, match="came from another model"):
            run_batch(source, output, "--url", other.url)
        other.pages = service.pages
        assert run_batch(source, output, "--url", other.url) == 0
    assert len(other.heard) == left


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ([], UsageError, "No model was given"),
        (["--url", ""], UsageError, "--url is empty"),
        (["model", "--url", "http://127.0.0.1:{}"], UsageError, "MODEL cannot change the service"),
        (["--url", "http://127.0.0.1:{}", "--dtype", "bf16"], UsageError, "--dtype cannot change"),
        (["--url", "127.0.0.1:{}"], SetupError, "neither a plain HTTP address"),
        (["--url", "http://me:secret@127.0.0.1:{}"], SetupError, "neither a plain HTTP address"),
        (["--url", "http://127.0.0.1:{}"], SetupError, "No answer from http://127.0.0.1"),
    ],
)
def test_a_mistaken_command_names_its_cause(flags, error, message, source, output):
    with pytest.raises(error, match=message):
        run_batch(source, output, *(flag.format(free_port()) for flag in flags))
