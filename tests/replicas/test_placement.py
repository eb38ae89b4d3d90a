import pickle
from dataclasses import replace

import pytest

from shard.replicas.identity import socket_paths
from shard.replicas.placement import Placement
from shard.types import Request

IDLE = {0: 0, 1: 0, 2: 0}


def text(topic, turns=1):
    return Request(0, "The same system prompt. " * 10 + f"Tell me more about {topic}. " * 10 * turns, 1)


def ids(topic, turns=1):
    return Request(0, "", 1, input_ids=(5,) * 40 + (len(topic),) * 40 * turns)


def test_a_prompt_of_another_scope_draws_nobody_to_its_replica():
    placement = Placement(2, slots=8, pool_tokens=4096)
    assert placement.place(replace(text("cats"), scope="a"), {1: 0}) == 1
    assert placement.place(replace(text("cats"), scope="b"), {0: 0, 1: 1}) == 0
    assert placement.place(replace(text("cats"), scope="a"), {0: 0, 1: 1}) == 1


@pytest.mark.parametrize("prompt", [text, ids])
def test_a_conversation_returns_to_its_replica_until_that_is_much_busier(prompt):
    placement = Placement(3, slots=8, pool_tokens=4096)
    assert placement.place(prompt("cats"), {0: 0}) == 0
    assert placement.place(prompt("horses"), {1: 0}) == 1
    assert placement.place(prompt("horses", 2), {0: 0, 1: 4, 2: 0}) == 1
    assert placement.place(prompt("horses", 3), {0: 8, 1: 9, 2: 8}) == 1
    assert placement.place(prompt("horses", 4), {0: 1, 1: 5, 2: 0}) == 0  # which has the system prompt
    assert placement.place(prompt("cats", 2), {0: 8, 1: 6, 2: 6}) == 1  # rather than wait for a slot


def test_prompts_that_share_nothing_go_to_the_least_busy_and_then_take_turns():
    placement = Placement(3, slots=8, pool_tokens=4096)
    prompts = [Request(0, f"{number} " * 100, 1) for number in range(5)]
    assert placement.place(prompts[0], {0: 1, 1: 1, 2: 0}) == 2
    assert [placement.place(prompt, IDLE) for prompt in prompts[1:]] == [0, 1, 2, 0]


def test_a_prefix_counts_only_under_its_own_adapter():
    placement = Placement(3, slots=8, pool_tokens=4096)
    requests = [replace(text("cats"), adapter_id=name) for name in (None, "a", "b")]
    assert [placement.place(request, IDLE) for request in requests] == [0, 1, 2]
    assert [placement.place(request, IDLE) for request in reversed(requests)] == [2, 1, 0]


def test_a_replica_holds_the_prompts_that_fit_its_pool_and_nothing_after_a_restart():
    def home_of_cats(later, pool_tokens=6 * 16, forget=False):
        placement = Placement(2, 2, pool_tokens)
        for prompt in ["cats ", *later]:
            placement.place(Request(0, prompt * 40, 1), {1: 0})  # three blocks
        if forget:
            placement.forget(1)
        return placement.place(Request(0, "cats " * 80, 1), {0: 0, 1: 1})

    assert home_of_cats(["dogs "] * 3) == home_of_cats(["dogs ", "cats ", "owls "]) == 1
    assert home_of_cats(["dogs ", "owls "]) == home_of_cats([], forget=True) == 0
    assert home_of_cats(["dogs ", "owls ", "bats "], pool_tokens=10 * 16) == 1  # their start is left


@pytest.mark.parametrize("shared", [0, 60], ids=["distinct", "a common start"])
def test_its_own_memory_is_bounded_whatever_the_pool(shared, monkeypatch):
    monkeypatch.setattr("shard.replicas.placement._MOST_REMEMBERED", 1000)
    placement = Placement(2, 8, 1 << 24)
    for number in range(500):
        placement.place(Request(0, " " * 64 * shared + f"{number:64}" * (61 - shared), 1), {0: 0})

    assert len(pickle.dumps(placement)) < 10_000


def test_sockets_are_numbered_as_tgis_are():
    assert socket_paths("/tmp/a-0-0", 3) == ("/tmp/a-0-0", "/tmp/a-0-1", "/tmp/a-0-2")
