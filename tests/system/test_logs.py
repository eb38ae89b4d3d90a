import json
import sys

import pytest
from loguru import logger

from launcher.commands.launcher_log import start_logging
from launcher.process.child_output import LONGEST_LINE
from shard.system import log_text
from shard.system.logs import before_last_line, configure_logging, level_name, parse_level, parse_line
from tests.support.servers import wait_for


@pytest.fixture(autouse=True)
def restore_logging():
    yield
    logger.configure(patcher=lambda _: None)
    logger.remove()
    logger.add(sys.__stderr__)


@pytest.mark.parametrize(
    ("given", "level"),
    [("WARN", "WARNING"), ("warning", "WARNING"), ("h2=off, debug", "DEBUG"), ("", "INFO")],
)
def test_levels_are_read_as_tgi_writes_them(given, level):
    assert level_name(given) == level


@pytest.mark.parametrize("given", ["info,text_generation_router=debug", "h2=off, Debug", "off", "Warn"])
def test_the_launcher_and_its_children_read_a_level_alike(given):
    assert parse_level(given) == level_name(given) != "INFO"


@pytest.mark.parametrize("given", ["", "verbose", "h2="])
def test_an_unknown_level_is_refused(given):
    with pytest.raises(ValueError, match="one of trace"):
        parse_level(given)


@pytest.mark.parametrize("style", ["tgi", "json"])
def test_a_traceback_stays_on_one_line_and_shows_no_variables(capsys, style):
    configure_logging("warn", style)
    logger.info("hidden")
    prompt = "".join(["sec", "ret"])
    with logger.catch(message="Failed"):
        int(len(prompt) / 0)
    (line,) = capsys.readouterr().out.splitlines()
    level, text = parse_line(line) or (json.loads(line)["level"], json.loads(line)["message"])
    assert level == "ERROR" and text.startswith("Failed\nTraceback") and "secret" not in text


@pytest.mark.parametrize(
    "line", ["plain", "7", "{}", '{"text": 1, "record": {"level": {"name": "INFO"}}}', b"\xff"]
)
def test_other_lines_are_not_taken_for_records(line):
    assert parse_line(line) is None


FORGERY = "a\n2026-01-01 00:00:00.000 ERROR   b\r\x1b[2J\x9b1m\x07\x00\x85\u2028\u202e\ud800 é語"


def entries(capsys):
    """What a reader sees of each line, in any style."""
    out, err = capsys.readouterr()
    objects = [json.loads(line) for line in out.splitlines()]
    return [each.get("message") or each["text"] for each in objects] + [
        line[32:] for line in err.splitlines()
    ]


@pytest.mark.parametrize("style", ["text", "json", "tgi"])
def test_a_clients_text_stays_text(capsys, monkeypatch, style):
    monkeypatch.setattr(sys, "__stderr__", sys.stderr)
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    start_logging("info", style)
    logger.warning("Refused: {}", FORGERY)
    assert entries(capsys) == [
        r"Refused: a\n2026-01-01 00:00:00.000 ERROR   b\r\x1b[2J\x9b1m\x07\x00\x85\u2028\u202e\ud800 é語"
    ]


def test_no_line_of_a_traceback_can_pass_for_an_entry(capsys):
    configure_logging()
    with logger.catch(message="Failed"):
        raise ValueError(FORGERY)
    first, *rest = capsys.readouterr().err.splitlines()
    assert first.endswith("Failed") and len(rest) > 3
    assert all(line.startswith("    | ") and line.isprintable() for line in rest)


@pytest.mark.parametrize("style", ["text", "json", "tgi"])
@pytest.mark.parametrize("filler", ["x", "\x1b", "\n", "😀"])
def test_a_long_message_keeps_its_ends_and_fits_the_relay(capsys, style, filler):
    configure_logging("info", style)
    logger.warning("Cause " + filler * 2_000_000 + " fix")
    [entry] = entries(capsys)
    assert entry.startswith("Cause ") and entry.endswith(" fix") and "[...]" in entry
    assert len(entry) <= log_text.LONGEST_MESSAGE and len(json.dumps(entry)) < LONGEST_LINE - 100


def test_repeated_lines_are_counted_and_others_still_pass(capsys, monkeypatch):
    monkeypatch.setattr(log_text, "WINDOW_SECONDS", 3600)
    configure_logging()
    for number in range(500):
        logger.warning("Request {} was refused", number)
    logger.warning("Something else")
    before_last_line()
    logger.warning("Request 500 was refused")
    assert entries(capsys)[log_text.MOST_ALIKE - 1 :] == [
        "Request 49 was refused",
        "Something else",
        "450 repeated lines were left out, such as: Request 499 was refused",
        "Request 500 was refused",
    ]


@pytest.mark.parametrize("child", ["", "front: ", "shard: ", "replica 11: "])
@pytest.mark.parametrize("outcome", [" ran in slot 0", ": Read 1 text(s)", ": Answered 1 question(s)"])
def test_lines_about_requests_have_a_limit_of_their_own(capsys, monkeypatch, child, outcome):
    monkeypatch.setattr(log_text, "WINDOW_SECONDS", 3600)
    monkeypatch.setattr(log_text, "MOST_OF_A_LEVEL", 60)
    monkeypatch.setattr(log_text, "MOST_OF_REQUESTS", 100)
    configure_logging()
    lines = [f"{child}Request job-{number}{outcome}" for number in range(120)]
    for line in [*lines, "Something else"]:
        logger.info(line)
    assert entries(capsys) == [*lines[:100], "Something else"]
    for number in range(55):
        logger.warning(f"{child}Request {chr(65 + number)}: POST / failed")
    assert len(entries(capsys)) == log_text.MOST_ALIKE


def test_hiding_requests_also_hides_a_childs_count_of_them(capsys, monkeypatch):
    configure_logging()
    monkeypatch.setattr("shard.system.logs._repeats.hides_requests", True)
    for line in ("Request a: POST / failed", "9 repeated lines were left out, such as: Request b: POST /"):
        logger.warning(f"front: {line}")
    logger.error("front: Request c: POST / failed")
    assert entries(capsys) == ["front: Request c: POST / failed"]


def test_varying_the_text_does_not_lift_the_limit_or_hide_an_error(capsys, monkeypatch):
    monkeypatch.setattr(log_text, "WINDOW_SECONDS", 3600)
    configure_logging()
    for number in range(1500):
        logger.warning(chr(0x4E00 + number))
    logger.error("The cause")
    assert entries(capsys)[log_text.MOST_OF_A_LEVEL :] == ["The cause"]


def test_the_count_appears_without_a_later_line(monkeypatch):
    monkeypatch.setattr(log_text, "WINDOW_SECONDS", 0.2)
    configure_logging()
    seen = []
    logger.add(seen.append, format="{message}")
    for _ in range(400):
        logger.info("Again")
    wait_for(lambda: any("left out, such as: Again" in line for line in seen), "the count")
