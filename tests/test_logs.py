import json
import sys

import pytest
from loguru import logger

from shard.logs import configure_logging, level_name, parse_level, parse_line


@pytest.fixture(autouse=True)
def restore_logging():
    yield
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
