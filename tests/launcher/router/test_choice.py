import pytest

from launcher.commands.serve import Serving
from launcher.router.command import choose_router
from tests.support.settings import settings_of
from tests.support.stand_in_router import write_router


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """The router that some flags lead to, with one of TGI's on PATH."""
    write_router(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def choose(*flags):
        settings = settings_of(*flags)
        return choose_router(settings.fill(Serving).router, settings)

    return choose


def test_tgis_router_serves_only_when_it_is_asked_for(chosen, tmp_path):
    assert chosen() is chosen("--router", "auto") is chosen("--router", "builtin") is None
    assert chosen("--router", "tgi").path == str(tmp_path / "text-generation-router")


@pytest.mark.parametrize(
    ("flag", "said"),
    [("--api-key", "/chat_tokenize"), ("--otlp-endpoint", "its traces"), ("--lora-adapters", "empty 200")],
)
def test_the_log_says_what_tgis_router_makes_of_a_setting(chosen, logs, flag, said):
    chosen("--router", "tgi")
    chosen(flag, "x")
    assert said not in "".join(logs)
    chosen("--router", "tgi", flag, "x")
    assert said in logs[-1]
