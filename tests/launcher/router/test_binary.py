import pytest

from launcher.router.binary import RouterBinary, find_router, router_on_path
from shard.types import SetupError
from tests.support.peers import ROUTER_V2, ROUTER_V3, peer
from tests.support.servers import clean_environment
from tests.support.stand_in_router import FLAGS, write_router


def test_on_path_the_plain_name_is_preferred(tmp_path):
    environ = {"PATH": str(tmp_path)}
    assert router_on_path(environ) is None
    v2 = write_router(tmp_path, "text-generation-router-v2")
    assert router_on_path(environ).path == str(v2)
    plain = write_router(tmp_path)
    assert router_on_path(environ).path == str(plain)


@pytest.mark.parametrize("word", ["tgi", "TGI"])
def test_tgi_means_the_router_on_path_and_never_the_built_in_front(tmp_path, word):
    with pytest.raises(SetupError, match="neither text-generation-router nor .* is on PATH"):
        find_router(word, {"PATH": str(tmp_path)})
    path = write_router(tmp_path)
    assert find_router(word, {"PATH": str(tmp_path)}).path == str(path)


def test_a_relative_path_still_holds_in_the_routers_own_directory(tmp_path, monkeypatch):
    path = write_router(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert find_router(f"./{path.name}", {"PATH": ""}).path == str(path)


def test_a_path_that_is_no_program_is_refused(tmp_path):
    with pytest.raises(SetupError, match="buildin is not an executable file.*builtin"):
        find_router("buildin", {"PATH": str(tmp_path)})


def test_a_router_without_its_python_library_is_explained(tmp_path):
    path = write_router(tmp_path)
    path.write_text(
        "#!/bin/sh\necho 'error while loading shared libraries: libpython3.11.so.1.0' >&2; exit 127"
    )
    with pytest.raises(SetupError, match=r"does not run.*put libpython3\.11 on LD_LIBRARY_PATH"):
        find_router("tgi", {"PATH": str(tmp_path)})


def test_a_router_for_another_machine_is_explained(tmp_path):
    path = write_router(tmp_path)
    path.write_bytes(b"\x7fELF for another processor")
    with pytest.raises(SetupError, match="does not run.*built for this machine"):
        find_router(str(path), {})


def test_a_router_that_cannot_keep_to_slots_is_refused(tmp_path):
    path = write_router(tmp_path, flags="--master-shard-uds-path --port")
    with pytest.raises(SetupError, match=r"1\.4\.1 or later"):
        find_router(str(path), {})


@pytest.mark.parametrize(
    ("version", "learns"),
    [
        ("-v3 2.4.0", True),
        ("-v3 3.3.6-dev0", True),
        ("-v3 2.3.1", False),
        ("-v2 3.3.7", False),
        (" 2.0.4", False),
    ],
)
def test_which_routers_count_the_shards_blocks(version, learns):
    assert (
        RouterBinary("", f"text-generation-router{version}", frozenset()).learns_blocks_from_shard is learns
    )


@pytest.mark.parametrize(
    ("version", "sends"),
    [("-v3 3.3.7", True), (" 2.1.0", True), (" 2.0.4", False), (" 1.4.5", False), ("-v2 3.3.7", False)],
)
def test_which_routers_pass_on_the_choice_of_an_adapter(version, sends):
    assert RouterBinary("", f"text-generation-router{version}", frozenset()).sends_adapter_ids is sends


@pytest.mark.parametrize("name", [ROUTER_V2, ROUTER_V3])
def test_the_real_routers_have_every_flag_of_the_stand_in(name):
    router = find_router(str(peer(name)), clean_environment())
    assert set(FLAGS.split()) <= router.flags
    assert router.learns_blocks_from_shard is router.sends_adapter_ids is (name == ROUTER_V3)
