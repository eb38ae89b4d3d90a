"""Sound engines pass, and faults that are planted in them are found, by `verify` and at start-up alike."""

import functools
import math
from unittest import mock

import pytest

from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.shapes import OF_THE_SHORTLIST
from shard.backends.neuron.native.weights import Splitter
from shard.types import SetupError
from shard.verify.answers import find_answers
from shard.verify.comparison import verify
from shard.verify.native import NativeTour
from shard.verify.start_up import check_answers
from tests.support import native, neuron
from tests.support.adapters import write_adapter

pytestmark = pytest.mark.slow

TYPES = [{"dtype": "float32"}, {"dtype": "bfloat16", "quantize": "int8"}]
FEW = native.PLAIN_GRAPHS
each_type = pytest.mark.parametrize("types", TYPES, ids=["float32", "int8"])


def starts(config, backend):
    """Whether a shard would serve, after its check has reached every graph that it is for."""
    backend.warmup()
    try:
        judge = check_answers(config, backend, find_answers(config))
    except SetupError as error:
        assert "does not compute this model" in error.cause and "--no-check-answers" in error.fix
        return False
    if isinstance(backend, NativeBackend):
        assert set(judge.errors) == {
            s.name for s in backend.calls.device.shapes if s.kind not in OF_THE_SHORTLIST
        }
    return True


@functools.cache
def sound(folder, **fields):
    """Tests that spoil only what a graph is fed share it."""
    return native.load(folder, **fields)


def verify_native(folder, loaded_from=None, and_start=True, load=native.load, **fields):
    config = native.settings(folder, **fields)[0]
    backend = load(loaded_from or folder, **fields)
    report = verify(config, backend)
    if and_start:
        is_of_shortlist = report.verdict == "mismatch" and report.first_difference.graph.startswith(
            OF_THE_SHORTLIST
        )
        assert starts(config, backend) == (report.verdict == "match" or is_of_shortlist)
        assert not is_of_shortlist or not native.lists(backend)
    return report


def verify_library(library, folder, loaded_from=None, **fields):
    config, _ = neuron.settings(library, folder, **fields)
    backend = neuron.load(library, loaded_from or folder, **fields)
    with neuron.using(library):
        report = verify(config, backend)
        assert starts(config, backend) == (report.verdict == "match")
    return report


def with_another_rope_base(folder, target):
    def edit(fields):
        neuron.rope_written_by(4)(fields)
        fields["rope_theta"] = 10_000.0

    return neuron.edited_copy(folder, target / "model", edit)


def spoiling(name, spoil):
    """Changes what one graph is fed."""
    run = Device.run

    def spoilt(device, shape, feeds, *arguments, **options):
        return run(device, shape, spoil(feeds) if shape.name == name else feeds, *arguments, **options)

    return mock.patch.object(Device, "run", spoilt)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"num_cores": 2}),
        ("llama", {"dtype": "float16", "speculate": 0, "max_batch_size": 1}),
        ("llama", {"dtype": "bfloat16", "max_batch_size": 40, "speculate": 9, **FEW, "few_graphs": False}),
        ("llama", {"dtype": "bfloat16", "quantize": "int8", **FEW}),
        ("mixtral", {"dtype": "bfloat16", **FEW}),
        ("llama", {"max_batch_size": 9, "max_batch_total_tokens": 64, **FEW}),
        ("llama", {"max_total_tokens": 13, "max_input_tokens": 1, "decode_buckets": (12, 13)}),
        ("llama", {"max_total_tokens": 2, "max_input_tokens": 1, **native.DEFAULT_GRAPHS}),
        ("llama", {"max_total_tokens": 600, **native.DEFAULT_GRAPHS}),
        # Its window's blocks cannot hold the whole text.
        (
            "gemma2",
            {
                **native.DEFAULT_GRAPHS,
                "max_batch_size": 2,
                "max_total_tokens": 1400,
                "block_size": 4,
                "few_graphs": True,
            },
        ),
    ],
)
def test_a_sound_native_engine_matches_in_every_graph(tiny_model, family, fields):
    report = verify_native(tiny_model(family), **fields)
    assert (report.verdict, report.first_difference, report.failure) == ("match", None, None)
    assert all(graph.calls and graph.median_ms > 0 for graph in report.graphs)
    assert {"trunk", "head", "clear"} <= {g.name.split("-")[0] for g in report.graphs}


@pytest.mark.parametrize("library", neuron.LIBRARIES)
@pytest.mark.parametrize(("family", "reference"), [("llama", "streamed"), ("gpt2", "transformers")])
def test_a_sound_library_engine_matches_in_every_bucket(tiny_model, library, family, reference):
    fields = {"max_total_tokens": 160, "enable_prefill_logprobs": family == "llama"}
    report = verify_library(library, tiny_model(family), **fields)
    assert (report.verdict, report.failure, report.reference) == ("match", None, reference)
    assert [graph.name for graph in report.graphs] == ["prompt-128", "prompt-160", "decode-128", "decode-160"]


@each_type
def test_a_wrong_rope_base_is_found(tiny_model, tmp_path, types):
    report = verify_native(tiny_model(), with_another_rope_base(tiny_model(), tmp_path), **types, **FEW)
    assert report.verdict == "mismatch"


@pytest.mark.parametrize("library", neuron.LIBRARIES)
def test_a_wrong_rope_base_is_found_in_the_library_engine(tiny_model, tmp_path, library):
    report = verify_library(library, tiny_model(), with_another_rope_base(tiny_model(), tmp_path))
    assert (report.verdict, report.first_difference.graph) == ("mismatch", "prompt-64")


@each_type
def test_swapped_weight_shards_are_found(tiny_model, types):
    for_cores = Splitter.for_cores

    def swapped(weights):
        return ((name, shards[::-1] if name == "1.down" else shards) for name, shards in for_cores(weights))

    with mock.patch.object(Splitter, "for_cores", swapped):
        report = verify_native(tiny_model(), num_cores=2, **types, **FEW)
    assert report.verdict == "mismatch"
    assert report.first_difference.graph.startswith("trunk")


@each_type
def test_a_write_to_anothers_block_is_found(tiny_model, types):
    def astray(feeds):
        """The third slot's prompt goes where the second's is."""
        prompts.append(feeds["cells0"])
        return {**feeds, "cells0": prompts[1][: len(prompts[2])]} if len(prompts) == 3 else feeds

    config, backend = native.settings(tiny_model(), **types)[0], sound(tiny_model(), **types, **FEW)
    with spoiling("trunk-16x2-16", astray):
        prompts = []
        report = verify(config, backend)
        prompts = []
        assert not starts(config, backend)
    assert (report.verdict, report.first_difference.slot in (1, 2)) == ("mismatch", True)


def zeroing(name, start=0):
    """Of a feed's last axis, from `start` on."""

    def spoil(feeds):
        (spoilt := feeds[name].copy())[..., start:] = 0
        return {**feeds, name: spoilt}

    return spoil


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"shortlist": False}),
        ("gemma2", {"max_batch_size": 9, "max_batch_total_tokens": 64, **FEW}),
        ("llama", {**FEW, "max_batch_size": 40, "speculate": 0, "block_size": 32, "decode_buckets": (1280,)}),
    ],
    ids=["usual", "a window, and a pool for one", "many slots"],
)
@pytest.mark.parametrize("feed", ["flat_ends0", "shared_ends0", "cells0"])
def test_a_fault_in_one_list_of_one_trunk_is_laid_at_its_door(tiny_model, family, fields, feed):
    calls = sound(tiny_model(family), **fields).calls
    graph = calls.device.by_kind["trunk"][0 if feed == "shared_ends0" else -1].name
    # A write that is lost while the slots are first filled is laid at the door of its reader.
    with spoiling(graph, lambda feeds: zeroing(feed)(feeds) if calls.forced or feed != "cells0" else feeds):
        report = verify_native(tiny_model(family), load=sound, **fields)
    assert (report.verdict, report.first_difference.graph) == ("mismatch", graph)


@pytest.mark.parametrize(("feed", "start"), [("flat_ends0", 31), ("shared_ends0", 7)])
def test_a_short_text_finds_a_fault_in_the_last_entry_of_a_list(tiny_model, feed, start):
    folder = tiny_model(max_position_embeddings=1024)
    fields = {**native.DEFAULT_GRAPHS, "max_total_tokens": 1024, "few_graphs": True, "shortlist": False}
    with spoiling("trunk-272x8-32", zeroing(feed, start)):
        assert not starts(native.settings(folder, **fields)[0], sound(folder, **fields))


def test_a_clear_that_does_nothing_is_found(tiny_model):
    with spoiling("clear-1x256-1", zeroing("cells0")):
        report = verify_native(tiny_model(), load=sound, shortlist=False)
    assert (report.verdict, report.first_difference.graph) == ("mismatch", "clear-1x256-1")


@pytest.mark.parametrize(
    ("graph", "feed"),
    [
        ("shortlist-8x11-64", "picks"),
        ("shortlist-16x11-64", "scales"),
        ("shortlist-4x11-64", "edited_deductions"),
        ("pick-4x1-16", "picks"),
        ("edit-1x512-4", "edited_rows"),
    ],
)
def test_a_fault_around_the_shortlist_is_found(tiny_model, graph, feed):
    with spoiling(graph, lambda feeds: {**feeds, feed: feeds[feed] * 0}):
        report = verify_native(tiny_model(), load=sound, dtype="bfloat16", **FEW | {"shortlist": True})
    assert report.verdict == "mismatch"
    assert report.first_difference.graph.startswith(OF_THE_SHORTLIST)
    assert graph in (report.first_difference.graph, *report.first_difference.other_suspects)


@pytest.mark.parametrize("slots", [1, 4])
def test_adapters_match_and_one_in_anothers_place_is_found(tiny_model, tmp_path, slots):
    first, second = (str(write_adapter(tmp_path / str(r), tiny_model(), r=r)) for r in (2, 4))
    fields = {"max_input_tokens": 64, "max_batch_size": slots, "max_loras": 2, "max_lora_rank": 8, **FEW}
    backend = native.load(tiny_model(), lora_adapters=(("a", first), ("b", second)), **fields)
    for expected, verdict in ((second, "match"), (first, "mismatch")):
        config, _ = native.settings(tiny_model(), lora_adapters=(("a", first), ("b", expected)), **fields)
        report = verify(config, backend)
        assert (report.verdict, starts(config, backend)) == (verdict, verdict == "match")
    assert "under adapter 2" in report.first_difference.action


def test_logits_that_are_not_finite_differ(tiny_model):
    with spoiling("trunk-20x2-16", lambda feeds: {**feeds, "embeddings": feeds["embeddings"] * math.nan}):
        report = verify_native(tiny_model(), load=sound, shortlist=False)
    assert report.verdict == "mismatch"
    assert (report.first_difference.graph, report.first_difference.error) == ("trunk-20x2-16", None)


def test_a_graph_that_fails_is_named_and_the_earlier_ones_are_still_judged(tiny_model):
    with spoiling("trunk-20x2-16", mock.Mock(side_effect=RuntimeError("status 1006"))):
        report = verify_native(tiny_model(), and_start=False, load=sound, shortlist=False)
    statuses = {graph.name: graph.status for graph in report.graphs}
    assert (report.verdict, report.failure.graph) == ("failure", "trunk-20x2-16")
    assert "status 1006" in report.failure.message
    in_order = ("trunk-20x1-4", "trunk-20x2-16", "trunk-28x16-16")
    assert [statuses[name] for name in in_order] == ["matches", "failed", "not run"]


def test_a_fault_is_found_in_a_graph_that_no_request_can_choose(tiny_model):
    shape = {"max_total_tokens": 13, "max_input_tokens": 13, "max_batch_size": 1, "shortlist": False}
    with spoiling("trunk-17x1-3", lambda feeds: {**feeds, "embeddings": feeds["embeddings"] * 0}):
        report = verify_native(tiny_model(), **shape, prompt_buckets=(12, 13), decode_buckets=(12, 13))
    assert (report.verdict, report.first_difference.graph) == ("mismatch", "trunk-17x1-3")


def test_a_graph_that_never_ran_is_not_passed_over(tiny_model):
    with mock.patch.object(NativeTour, "_heads"):
        report = verify_native(tiny_model(), and_start=False, load=sound, dtype="bfloat16", **FEW)
    assert report.verdict == "incomplete"
    assert [graph.name for graph in report.graphs if graph.status == "not run"] == ["head-8x1-64"]
