"""The settings that only the built-in front has."""

import pytest

from launcher.http_config import HttpConfig
from launcher.settings.front import settle_front
from launcher.settings.setting import Group
from shard.types import SetupError
from tests.support.settings import settings_of

BUILT_IN_ONLY = (["--served-model-name", "x"], ["--reasoning"], ["--generation-defaults"])


def settled(*argv, **environ):
    settings = settings_of(*argv, **environ)
    settle_front(settings)
    return settings


def test_they_reach_the_front():
    names = ("--served-model-name", "a, b", "--served-model-name", "c")
    settings = settled(
        *names, "--reasoning", "--generation-defaults", OTLP_ENDPOINT="e", OTLP_SERVICE_NAME="s"
    )
    http = settings.fill(HttpConfig, socket_path="", model_id="", tokenizer_dir="")

    assert (http.served_model_name, http.reasoning, http.generation_defaults) == (("a", "b", "c"), True, True)
    assert (http.otlp_endpoint, http.otlp_service_name, settings.named_in(Group.ROUTER)) == ("e", "s", [])


@pytest.mark.parametrize("flags", BUILT_IN_ONLY)
def test_auto_takes_the_built_in_front_and_a_named_router_is_refused(flags):
    assert settled(*flags).value("router") == settled(*flags, "--router", "AUTO").value("router") == "builtin"
    assert settled(*flags, "--router", "none").serves_http is False
    with pytest.raises(SetupError, match=f"Only the built-in front honours {flags[0]}"):
        settled(*flags, "--router", "tgi")


def test_a_switch_that_is_off_asks_nothing_of_the_router():
    assert list(settled("--router", "tgi", NEURON_SHARD_REASONING="false").given) == ["router"]
