"""Codex CLI itself works against a scripted model, where it can reach nothing but our front."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.peers import CODEX, missing_peer, peer
from tests.support.responses import THOUGHTFUL, tagged

pytestmark = pytest.mark.slow

ISOLATED = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def codex(tiny_model, tmp_path):
    """`codex(runs, replies)` gives each run's events, and the model's prompts."""
    program = peer(CODEX)
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        missing_peer("Codex runs only in a network namespace, and `unshare` cannot make one here")
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    settings = model / "tokenizer_config.json"
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "chat_template": THOUGHTFUL}))

    def run(runs, replies):
        ended = subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.tools.codex_runs", program, model, tmp_path],
            cwd=Path(__file__).parents[2],
            input=json.dumps({"runs": runs, "replies": replies}),
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert ended.returncode == 0, ended.stderr[-4000:]
        return json.loads(ended.stdout)

    return run


def last_words(events):
    assert events[-1]["type"] == "turn.completed", events[-1]
    return events[-2]["item"]["text"]


def test_it_runs_commands_and_patches_and_finds_more_tools(codex, tmp_path):
    patch = "*** Begin Patch\n*** Add File: tide.txt\n+Tromsø\n*** End Patch"
    # The name of one of its maker's models makes it offer more kinds of tool.
    runs, prompts = codex(
        [["--model", "tgi", "Count"], ["--model", "gpt-5.5", "Write"]],
        [
            "<think>Hm</think>Wait" + tagged("exec_command", cmd="expr 6 '*' 7"),
            "Counted",
            tagged("apply_patch", input=patch) + tagged("tool_search", query="close agent"),
            tagged("multi_agent_v1__close_agent", target="nobody"),
            "Written",
        ],
    )
    assert [*map(last_words, runs)] == ["Counted", "Written"]
    assert "<think>Hm</think>Wait<tool_call>" in prompts[1] and "\n42\n" in prompts[1]
    assert (tmp_path / "work/tide.txt").read_text() == "Tromsø\n"
    assert "multi_agent_v1__close_agent" not in prompts[2] and "invalid agent id nobody" in prompts[4]


def test_it_shortens_a_history_that_is_too_long_even_to_be_summarised(codex):
    [events], prompts = codex(
        [["--model", "tgi", "--config", "model_context_window=40000", "Count"]],
        [tagged("exec_command", cmd="seq 9000") * 6, "I counted far", "Done"],
    )
    assert last_words(events) == "Done"
    assert 0 < prompts[1].count("8999") < 6
    assert "I counted far" in prompts[2] and "8999" not in prompts[2]
