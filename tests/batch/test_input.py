import json
import os
import subprocess
import threading

import pytest

from launcher.batch import input_file
from launcher.batch.input_file import BadLine, InputFile
from shard.types import SetupError
from tests.support.http_cases import CHATS
from tests.support.jobs import records, request, run_batch, write_lines

LINES = [json.dumps(request(n, prompt=f"é {n} \u2028 🙂"), ensure_ascii=False) for n in range(3)]


def read(path):
    with InputFile(path) as source:
        return list(source.pending(()))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\n".join(LINES), "utf-8-sig"),
        ("\r\n".join(LINES) + "\r\n", "utf-8"),
        ("\r".join(LINES), "utf-8"),
        ("\r\n".join(LINES) + "\r\n", "utf-16"),
        ("\n" + "\n \t\n\r\n".join(LINES) + "\n\n", "utf-8"),
        ("".join(f"\ufeff{line}\n" for line in LINES), "utf-8"),
    ],
)
def test_a_file_as_it_is_really_saved_reads_as_a_clean_one(text, encoding, tmp_path):
    (tmp_path / "saved").write_bytes(text.encode(encoding))
    bodies = [json.loads(line.body) for line in read(tmp_path / "saved")]
    assert bodies == [json.loads(line)["body"] for line in LINES]


def test_each_bad_line_fails_alone_with_its_number(service, source, output, monkeypatch, logs):
    monkeypatch.setattr(input_file, "MAX_LINE_CHARACTERS", 1000)
    bad = [
        (b'{"custom_id": "secret', "invalid_json_line", None),
        (json.dumps(request(2)).encode().replace(b"Prompt", b"secret \xe9"), "invalid_json_line", None),
        (request(3, prompt="half \ud83d"), "invalid_json_line", None),
        (b"[" * 900, "invalid_json_line", None),
        (["secret"], "invalid_json_line", None),
        (request(4, prompt="secret" * 900), "line_too_long", None),
        ({**request(5), "custom_id": 5}, "invalid_custom_id", None),
        ({"method": "POST"}, "invalid_custom_id", None),
        (request(0), "duplicate_custom_id", None),
        ({**request(6), "method": "GET"}, "invalid_method", "id-6"),
        (request(7, url="@elsewhere/v1/completions"), "invalid_url", "id-7"),
        (request(8, url="/v1/../../secret"), "invalid_url", "id-8"),
        (request(13, url="/v1/unload_lora_adapter"), "invalid_url", "id-13"),
        (request(14, url="/adapters/sql/update"), "invalid_url", "id-14"),
        ({**request(9), "body": "secret"}, "invalid_request", "id-9"),
        ({**request(10), "max_tokens": 1}, "invalid_request", "id-10"),
        (request(11, prompt="secret", stream=True), "invalid_request", "id-11"),
        (request(12, "/invocations", inputs="a", parameters={"stream": True}), "invalid_request", "id-12"),
    ]
    write_lines(source, [request(0), b"", *(line for line, *_ in bad), request(99)])

    assert run_batch(source, output, "--url", service.url) == 3

    first, *failed, last = records(output).items()
    assert [(each["error"]["code"], each["custom_id"]) for _, each in failed] == [each[1:] for each in bad]
    assert [number for number, _ in failed] == list(range(3, 3 + len(bad)))
    assert all(each["error"]["message"].startswith(f"Line {number}: ") for number, each in failed)
    assert [each["response"]["body"]["echo"] for _, each in (first, last)] == [
        request(n)["body"] for n in (0, 99)
    ]
    assert len(service.heard) == 2
    assert "18 of 20 lines failed, first line 3" in logs[-3] and "secret" not in "".join(logs)
    shown = subprocess.check_output(logs[-1], shell=True).splitlines()
    assert [json.loads(line) for line in shown] == [each for _, each in failed]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (json.dumps([request(1)], indent=2).encode(), "No line of .* is a request. Line 1: .*JSON"),
        (b"\xff\xfe\x00\xd8\x00\xd8", "is not text"),
        (None, "Cannot read .*No such file"),
    ],
)
def test_a_file_with_no_request_is_refused_before_the_model_is_looked_for(content, message, tmp_path, output):
    if content:
        (tmp_path / "in").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        run_batch(tmp_path / "in", output, tmp_path / "no such model")
    assert not output.exists()


def test_a_pipe_can_be_the_input(tmp_path, source):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[source.read_bytes()], daemon=True).start()
    assert read(pipe) == read(source)


def test_shared_prefixes_are_grouped_within_a_window(source, monkeypatch):
    def chat(n):
        return [{"role": "system", "content": "abc"[n % 3]}, {"role": "user", "content": str(n)}]

    monkeypatch.setattr(input_file, "WINDOW_LINES", 6)
    write_lines(source, [request(n, CHATS, seed=n, messages=chat(n)) for n in range(9)])
    assert [line.number - 1 for line in read(source)] == [0, 3, 1, 4, 2, 5, 6, 7, 8]


def test_an_input_that_changes_under_the_job_stops_it(source, monkeypatch):
    monkeypatch.setattr(input_file, "WINDOW_LINES", 1)
    with InputFile(source) as opened:
        lines = opened.pending(())
        assert not isinstance(next(lines), BadLine)
        write_lines(source, map(request, range(10, 20)))
        with pytest.raises(SetupError, match="was changed while the job was reading it"):
            next(lines)
