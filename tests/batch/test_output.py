import json
import os
from pathlib import Path

import pytest

from launcher.batch.input_file import InputFile
from launcher.batch.output_file import OutputFile
from launcher.client.service import Response
from shard.types import SetupError
from tests.support.jobs import records, request, run_batch, write_lines

ANSWER = Response.of(200, '{\n"text": "é\u2028"}'.encode(), "request")


def finish(source, path, settings="", model="model"):
    """Returns how many lines were left to do."""
    with OutputFile(path, source, settings) as output:
        output.begin(model)
        lines = list(source.pending(output.done))
        for line in lines:
            output.add(line, ANSWER)
    return len(lines)


def test_a_job_cut_at_any_byte_ends_as_one_that_was_not(source, output):
    with InputFile(write_lines(source, map(request, range(3)))) as opened:
        finish(opened, output)
        whole = output.read_bytes()
        for size in range(len(whole) + 1):
            os.truncate(output, size)
            assert finish(opened, output) == 3 - whole[:size].count(b"\n")
            assert output.read_bytes() == whole
    first = records(output)[1]
    assert first == {
        "id": first["id"],
        "custom_id": "id-0",
        "response": {"status_code": 200, "request_id": "request", "body": {"text": "é\u2028"}},
        "error": None,
    }


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b"\n",
        b"x" * 100,
        b'{"id":"batch_req_6789","custom_id":"id-1","response":null,"error":null}\n',
        b'{"id":"batch_req_6789","custom_id":"id-1","response":null,"error":null}',
    ],
)
@pytest.mark.parametrize("follows_ours", [False, True])
def test_what_the_job_did_not_write_is_left_as_it_is(content, follows_ours, source, output):
    with InputFile(source) as opened:
        finish(opened, output)
        content = output.read_bytes().splitlines(keepends=True)[0] * follows_ours + content
        output.write_bytes(content)
        with pytest.raises(SetupError, match=f"line {1 + follows_ours} was not written by this job"):
            finish(opened, output)
    assert output.read_bytes() == content


def test_the_output_may_not_lead_to_the_input_or_to_anything_but_a_file(source, tmp_path):
    before = source.read_bytes()
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    (tmp_path / "dangling").symlink_to(tmp_path / "elsewhere")
    os.mkfifo(tmp_path / "pipe")
    refusals = dict.fromkeys([source.name, "soft", "hard"], "is the input itself")
    refusals |= dict.fromkeys(["dangling", ".", "missing/out"], "Cannot write") | {"pipe": "not a plain file"}
    for name, message in refusals.items():
        with pytest.raises(SetupError, match=message):
            run_batch(source, tmp_path / name, tmp_path / "no such model")
    assert source.read_bytes() == before and not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("mode", "expected"), [(0o644, 0o644), (0o444, 0o644), (0o640, 0o640), (0o600, 0o600)]
)
def test_a_new_output_is_no_more_readable_than_its_input(mode, expected, source, output):
    source.chmod(mode)
    umask = os.umask(0o022)
    try:
        with InputFile(source) as opened:
            finish(opened, output)
    finally:
        os.umask(umask)
    assert output.stat().st_mode & 0o777 == expected


def test_the_answers_to_a_pipe_are_private_until_their_owner_opens_them(source, output):
    def mode_after_a_run():
        reading, writing = os.pipe()
        with open(writing, "wb") as pipe:
            pipe.write(source.read_bytes())
        with open(reading, "rb"), InputFile(Path(f"/dev/fd/{reading}")) as opened:
            finish(opened, output)
        return output.stat().st_mode & 0o777

    assert mode_after_a_run() == 0o600
    output.chmod(0o664)
    assert mode_after_a_run() == 0o664


def test_a_second_job_on_the_same_output_is_refused(source, output):
    with InputFile(source) as opened:
        with OutputFile(output, opened, ""), pytest.raises(SetupError, match="Another job is writing"):
            finish(opened, output)
        assert finish(opened, output) == 5


def test_a_changed_input_model_or_setting_is_refused_and_changes_nothing(source, output):
    with InputFile(source) as opened:
        finish(opened, output)
        os.truncate(output, output.stat().st_size - 9)
        before = output.read_bytes()
        with pytest.raises(SetupError, match="came from another model"):
            finish(opened, output, model="retrained")
        with pytest.raises(SetupError, match="settings that give other answers"):
            finish(opened, output, settings="int8")
    clean = source.read_bytes()
    source.write_bytes(clean.replace(b"Prompt 5", b"Prompt 6"))
    with InputFile(source) as opened, pytest.raises(SetupError, match="answers another input"):
        finish(opened, output)
    assert output.read_bytes() == before

    source.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"))
    with InputFile(source) as opened:
        assert finish(opened, output) == 1


def test_a_damaged_line_is_named_and_deleting_it_has_it_answered_again(source, output):
    with InputFile(source) as opened:
        finish(opened, output)
        first, second, *rest = output.read_bytes().splitlines(keepends=True)
        for damaged in (second[:90] + b"\n", first):
            output.write_bytes(b"".join([first, damaged, *rest]))
            with pytest.raises(SetupError, match="Line 2 of .* is damaged"):
                finish(opened, output)
        output.write_bytes(b"".join([first, *rest]))
        assert finish(opened, output) == 1
    assert json.loads(second) == records(output)[2]


def test_an_output_that_is_deleted_during_the_job_is_not_reported_as_done(service, source, output):
    service.answer = lambda _: output.unlink(missing_ok=True) or (200, {})
    with pytest.raises(SetupError, match="moved, deleted or changed"):
        run_batch(source, output, "--url", service.url)
