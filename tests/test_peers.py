import pytest

from tests.support.peers import peer


@pytest.mark.parametrize(("required", "ending"), [("", pytest.skip), ("0", pytest.skip), ("1", pytest.fail)])
def test_a_missing_peer_skips_unless_peers_are_required(monkeypatch, required, ending):
    monkeypatch.setenv("NEURON_SHARD_REQUIRE_PEERS", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no-such-peer") as ended:
        peer("no-such-peer")
    assert ended.type is ending.Exception
