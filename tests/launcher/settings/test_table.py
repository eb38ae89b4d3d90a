import dataclasses
import re
import subprocess

import pytest

from launcher.commands.serve import Serving
from launcher.http_config import HttpConfig
from launcher.router.command import RouterTuning
from launcher.settings.options import Options
from launcher.settings.reference import reference
from launcher.settings.setting import Group
from launcher.settings.table import BY_NAME, TABLE
from shard.config import GRAPH_SETTINGS, ShardConfig
from tests.support.peers import TGI_LAUNCHER, peer
from tests.support.servers import ROOT, clean_environment

FLAGS = [flag for row in TABLE for flag in row.flags + row.negations]
VARIABLES = [name for row in TABLE for name in row.variables + row.fallbacks]
FIELDS = {
    field.name: field.default
    for record in (ShardConfig, Options, HttpConfig, RouterTuning, Serving)
    for field in dataclasses.fields(record)
}


def test_no_name_has_two_meanings():
    assert len(set(FLAGS + VARIABLES)) == len(FLAGS + VARIABLES)
    assert len(BY_NAME) == len(TABLE)


def test_every_flag_and_variable_of_tgis_launcher_is_in_the_table():
    text = subprocess.check_output([peer(TGI_LAUNCHER), "--help"], env=clean_environment(), text=True)
    declared = re.findall(r"^ +(?:(-\w), )?(--[a-z-]+)(?: <\w+>)?$", text, re.MULTILINE)
    flags = {flag for pair in declared for flag in pair} - {"", "-h", "--help", "-V", "--version"}
    variables = set(re.findall(r"\[env: (\w+)=", text))
    assert min(len(flags), len(variables)) > 50
    assert flags - set(FLAGS) == set()
    assert variables - set(VARIABLES) == set()


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("sagemaker-entrypoint.sh", r"[{ ]([A-Z][A-Z_]+)[}=]"),
        ("backends/neuron/server/text_generation_server/tgi_env.py", r'"((?:HF|MAX|MODEL|REVISION)[A-Z_]*)"'),
        ("launcher/src/main.rs", r'env::var\("(\w+)"\)'),
    ],
)
def test_every_variable_that_tgis_entrypoints_read_is_in_the_table(source, pattern):
    variables = set(re.findall(pattern, peer(f"src/tgi/{source}").read_text()))
    for_the_hub_library = {"HF_HUB_ENABLE_HF_TRANSFER", "HF_HUB_USER_AGENT_ORIGIN"}
    assert len(variables) > 5
    assert variables - set(VARIABLES) - for_the_hub_library == set()


def test_every_honoured_setting_fills_a_record():
    read_by_name = {
        "json_output",
        "log_level",
        "env",
        "container",
        "neuron_shard_failure_file",
        "sm_model_dir",
    }
    honoured = {row.name for row in TABLE if row.group not in (Group.NOTED, Group.REFUSED)}
    assert honoured - set(FIELDS) - set(GRAPH_SETTINGS) == read_by_name


def test_the_defaults_that_are_shown_are_the_real_ones():
    fixed = {
        name: value
        for name, value in FIELDS.items()
        if value not in (None, (), dataclasses.MISSING) and name not in ("task", *GRAPH_SETTINGS)
    }
    shown = {name: BY_NAME[name].parse(BY_NAME[name].default) for name in fixed if name in BY_NAME}
    assert len(shown) > 20
    assert shown == {name: fixed[name] for name in shown}


def test_the_docs_end_with_the_table():
    page = (ROOT / "docs/settings.md").read_text()
    assert page.endswith(reference()), "paste in the output of `python -m launcher.settings.reference`"


def test_every_variable_of_ours_that_the_source_reads_is_in_the_docs():
    sources = [path for package in ("launcher", "shard") for path in (ROOT / package).rglob("*.py")]
    read = {name for path in sources for name in re.findall(r"NEURON_SHARD_[A-Z][A-Z_]+", path.read_text())}
    assert "NEURON_SHARD_CACHE" in read
    assert read - set(re.findall(r"`(\w+)`", (ROOT / "docs/settings.md").read_text())) == set()
