"""Tools that people point at a model server, run unmodified from their own environment among the peers."""

import os
import subprocess

import pytest

from tests.support.peers import peer

_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it looks for keys in a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="session")
def run_tool(tmp_path_factory):
    """Runs a program of that environment, with no key, proxy or telemetry, and returns what it prints."""
    programs, home = peer("tools/bin"), tmp_path_factory.mktemp("tools")

    def run(program, *arguments):
        env = {"PATH": os.environ["PATH"], "HOME": str(home), **_QUIET}
        command = [programs / program, *map(str, arguments)]
        ended = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True, timeout=900)
        assert ended.returncode == 0, ended.stdout[-2000:] + ended.stderr[-4000:]
        return ended.stdout

    return run
