"""How prefix reuse, chunked prefill and speculation reach the shard."""

import pytest

from launcher import cli
from launcher.plan.planner import Planner
from launcher.settings.options import CPU_CHUNK_TOKENS, NEURON_CHUNK_TOKENS
from launcher.settings.resolve import resolve
from launcher.settings.setting import Group
from tests.support.checkpoints import LLAMA_2_7B, assert_says, config_only, planner
from tests.support.settings import refusal_of, settings_of


@pytest.fixture
def model(machine, tmp_path):
    return config_only(tmp_path / "model", LLAMA_2_7B)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (True, CPU_CHUNK_TOKENS, 0)),
        (["--emulate"], (True, NEURON_CHUNK_TOKENS, 0)),
        (["--router", "none"], (True, 0, 0)),
        (["--router", "none", "--prefill-chunk-tokens", "64"], (True, 64, 0)),
        (["--no-prefix-caching", "--prefill-chunk-tokens", "0", "--speculate", "3"], (False, 0, 3)),
    ],
    ids=str,
)
def test_what_serve_plans(flags, expected, model, monkeypatch):
    class Invocation:
        signals = None

        def read_settings(self, typed, groups):
            return resolve(typed, {}, groups)

    planned = []
    monkeypatch.setattr(
        "launcher.commands.serve.serve",
        lambda settings, _: planned.append(Planner(settings.options(), "doctor").config),
    )
    cli._serve(["--model-id", str(model), *flags], Invocation())

    assert [(c.prefix_caching, c.prefill_chunk_tokens, c.speculate) for c in planned] == [expected]


def test_a_shard_for_another_client_answers_prefill_with_a_token(model):
    assert planner(model).config.prefill_chunk_tokens == 0


@pytest.mark.parametrize("name", ["PREFIX_CACHING", "USE_PREFIX_CACHING"])
def test_the_variable_is_obeyed_unless_tgis_launcher_has_set_it(name):
    under_tgi = {name: "0", "WORLD_SIZE": "1"}
    assert settings_of(**under_tgi).options().prefix_caching is False

    settings = resolve([], under_tgi, [Group.SHARD])
    assert settings.options().prefix_caching is True
    assert_says(settings.notes[0], f"Ignoring {name}=0", "NEURON_SHARD_PREFIX_CACHING=false")
    ours = under_tgi | {"NEURON_SHARD_PREFIX_CACHING": "false"}
    assert resolve([], ours, [Group.SHARD]).options().prefix_caching is False


def test_speculation_has_a_stated_limit():
    assert "from 0 to 16" in refusal_of(SPECULATE="17")
