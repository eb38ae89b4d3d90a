"""The settings that only the built-in front has."""

import pytest

from launcher.http_config import HttpConfig
from launcher.settings.front import settle_front
from launcher.settings.setting import Group
from shard.types import SetupError
from tests.support.settings import settings_of

BUILT_IN_ONLY = (
    ["--served-model-name", "x"],
    ["--reasoning"],
    ["--tool-call-format", "glm"],
    ["--generation-defaults"],
)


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
def test_tgis_router_is_refused_with_them(flags):
    assert settled(*flags, "--router", "AUTO").value("router") == "builtin"
    assert settled(*flags, "--router", "none").serves_http is False
    with pytest.raises(SetupError, match=f"Only the built-in front honours {flags[0]}"):
        settled(*flags, "--router", "tgi")


@pytest.mark.parametrize(("flags", "reasoning"), [([], None), (["--no-reasoning"], False)])
def test_reasoning_is_left_to_the_model_unless_it_is_turned_off(flags, reasoning):
    settings = settled(*flags, "--tool-call-format", "GLM")
    http = settings.fill(HttpConfig, socket_path="", model_id="", tokenizer_dir="")
    assert (http.reasoning, http.tool_call_format) == (reasoning, "glm")


def test_a_switch_that_is_off_asks_nothing_of_the_router():
    assert list(settled("--router", "tgi", NEURON_SHARD_REASONING="false").given) == ["router"]


@pytest.mark.parametrize("router", ["tgi", "/opt/router", "none"])
def test_tgis_router_has_one_scope_of_prefix_reuse(router, logs):
    settled("--router", router, "--prefix-scope", "shared")
    settled("--router", router, "--no-prefix-caching")
    assert logs == []
    assert settled("--router", router).options().tgi_router
    [said] = logs
    assert "one scope for all" in said and "--no-prefix-caching" in said
    with pytest.raises(SetupError, match="NEURON_SHARD_PREFIX_SCOPE=caller needs the built-in front"):
        settled("--router", router, NEURON_SHARD_PREFIX_SCOPE="caller")


@pytest.mark.parametrize(("flags", "scope"), [([], "caller"), (["--prefix-scope", "Shared"], "shared")])
def test_the_built_in_front_is_told_the_scope(flags, scope, logs):
    settings = settled(*flags)
    assert settings.fill(HttpConfig, socket_path="", model_id="", tokenizer_dir="").prefix_scope == scope
    assert (settings.options().tgi_router, logs) == (False, [])
