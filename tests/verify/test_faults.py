"""Sound engines pass, and faults that are planted in them are found, by `verify` and at start-up alike."""

import math
from unittest import mock

import numpy as np
import pytest

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.shapes import OF_THE_SHORTLIST
from shard.backends.neuron.native.weights import Splitter
from shard.backends.shortlists import Ask
from shard.types import SetupError
from shard.verify.answers import find_answers
from shard.verify.comparison import verify
from shard.verify.native import NativeTour
from shard.verify.start_up import check_answers
from tests.support import native, neuron
from tests.support.adapters import write_adapter

pytestmark = pytest.mark.slow

TYPES = [{"dtype": "float32"}, {"dtype": "bfloat16", "quantize": "int8"}]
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


def verify_native(folder, loaded_from=None, and_start=True, **fields):
    fields = {"max_input_tokens": fields.get("max_total_tokens", 64), **fields}
    config, backend = native.settings(folder, **fields)[0], native.load(loaded_from or folder, **fields)
    report = verify(config, backend)
    if and_start:
        is_of_shortlist = report.verdict == "mismatch" and report.first_difference.graph.startswith(
            OF_THE_SHORTLIST
        )
        assert starts(config, backend) == (report.verdict == "match" or is_of_shortlist)
        assert not is_of_shortlist or isinstance(
            backend.step([ForwardSpan(0, 0, [1], 1, True)], [Ask(1)]), np.ndarray
        )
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
        ("llama", {"dtype": "bfloat16", "max_batch_size": 9}),
        ("llama", {"dtype": "bfloat16", "quantize": "int8"}),
        ("mixtral", {"dtype": "bfloat16"}),
        ("llama", {"max_total_tokens": 13, "prompt_buckets": (12, 13), "decode_buckets": (12, 13)}),
        ("llama", {"max_total_tokens": 2, "prompt_buckets": None, "decode_buckets": None}),
        (
            "llama",
            {
                "max_input_tokens": 600,
                "max_total_tokens": 600,
                "prompt_buckets": None,
                "decode_buckets": None,
            },
        ),
    ],
)
def test_a_sound_native_engine_matches_in_every_graph(tiny_model, family, fields):
    report = verify_native(tiny_model(family), **fields)
    assert (report.verdict, report.first_difference, report.failure) == ("match", None, None)
    assert all(graph.calls and graph.median_ms > 0 for graph in report.graphs)
    assert {"prompt", "append", "decode", "copy", "clear"} < {g.name.split("-")[0] for g in report.graphs}


@pytest.mark.parametrize("library", neuron.LIBRARIES)
@pytest.mark.parametrize(("family", "reference"), [("llama", "streamed"), ("gpt2", "transformers")])
def test_a_sound_library_engine_matches_in_every_bucket(tiny_model, library, family, reference):
    fields = {"max_total_tokens": 160, "enable_prefill_logprobs": family == "llama"}
    report = verify_library(library, tiny_model(family), **fields)
    assert (report.verdict, report.failure, report.reference) == ("match", None, reference)
    assert [graph.name for graph in report.graphs] == ["prompt-128", "prompt-160", "decode-128", "decode-160"]


@each_type
def test_a_wrong_rope_base_is_found(tiny_model, tmp_path, types):
    report = verify_native(tiny_model(), with_another_rope_base(tiny_model(), tmp_path), **types)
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
        report = verify_native(tiny_model(), num_cores=2, **types)
    assert report.verdict == "mismatch"
    assert report.first_difference.graph.startswith("prompt")


@each_type
def test_a_write_to_the_wrong_slot_is_found(tiny_model, types):
    cells = Calls._cells

    def astray(calls, slots, *arguments):
        return cells(calls, np.where(np.asarray(slots) == 2, 1, slots), *arguments)

    with mock.patch.object(Calls, "_cells", astray):
        report = verify_native(tiny_model(), **types)
    assert report.verdict == "mismatch"
    assert report.first_difference.slot in (1, 2)
    assert report.first_difference.graph == "decode-4x1-16"  # the first to read the cache


@pytest.mark.parametrize("graph", ["append-1x4-64", "append-1x12-16", "decode-4x1-64", "verify-4x4-64"])
def test_a_fault_in_one_trunk_is_laid_at_its_door(tiny_model, graph):
    with spoiling(graph, lambda feeds: {**feeds, "held": feeds["held"] // 2}):
        report = verify_native(tiny_model())
    assert (report.verdict, report.first_difference.graph) == ("mismatch", graph)


@pytest.mark.parametrize("graph", ["copy-1x12-64", "clear-1x12-64"])
def test_a_copy_or_clear_that_does_nothing_is_found(tiny_model, graph):
    with spoiling(graph, lambda feeds: {**feeds, "cells": feeds["cells"] * 0}):
        report = verify_native(tiny_model())
    assert (report.verdict, report.first_difference.graph) == ("mismatch", graph)


@pytest.mark.parametrize(
    ("graph", "feed"),
    [
        ("shortlist-8x11-16", "picks"),
        ("shortlist-16x11-16", "scales"),
        ("shortlist-4x11-16", "edited_deductions"),
        ("pick-4x1-16", "picks"),
        ("edit-1x512-4", "edited_rows"),
    ],
)
def test_a_fault_around_the_shortlist_is_found(tiny_model, graph, feed):
    with spoiling(graph, lambda feeds: {**feeds, feed: feeds[feed] * 0}):
        report = verify_native(tiny_model(), dtype="bfloat16")
    assert report.verdict == "mismatch"
    assert report.first_difference.graph.startswith(OF_THE_SHORTLIST)
    assert graph in (report.first_difference.graph, *report.first_difference.other_suspects)


@pytest.mark.parametrize("slots", [1, 4])
def test_adapters_match_and_one_in_anothers_place_is_found(tiny_model, tmp_path, slots):
    first, second = (str(write_adapter(tmp_path / str(r), tiny_model(), r=r)) for r in (2, 4))
    fields = {"max_input_tokens": 64, "max_batch_size": slots, "max_loras": 2, "max_lora_rank": 8}
    backend = native.load(tiny_model(), lora_adapters=(("a", first), ("b", second)), **fields)
    for expected, verdict in ((second, "match"), (first, "mismatch")):
        config, _ = native.settings(tiny_model(), lora_adapters=(("a", first), ("b", expected)), **fields)
        report = verify(config, backend)
        assert (report.verdict, starts(config, backend)) == (verdict, verdict == "match")
    assert "choosing adapter 2" in report.first_difference.action


def test_logits_that_are_not_finite_differ(tiny_model):
    with spoiling("decode-4x1-64", lambda feeds: {**feeds, "embeddings": feeds["embeddings"] * math.nan}):
        report = verify_native(tiny_model())
    assert report.verdict == "mismatch"
    assert (report.first_difference.graph, report.first_difference.error) == ("decode-4x1-64", None)


def test_a_graph_that_fails_is_named_and_the_earlier_ones_are_still_judged(tiny_model):
    with spoiling("verify-4x4-64", mock.Mock(side_effect=RuntimeError("status 1006"))):
        report = verify_native(tiny_model(), and_start=False, max_batch_size=4, decode_buckets=(32, 64))
    statuses = {graph.name: graph.status for graph in report.graphs}
    assert (report.verdict, report.failure.graph) == ("failure", "verify-4x4-64")
    assert "status 1006" in report.failure.message
    assert [statuses[name] for name in ("verify-4x4-32", "verify-4x4-64", "copy-1x12-64")] == [
        "matches",
        "failed",
        "not run",
    ]


def test_a_fault_is_found_in_a_graph_that_no_request_can_choose(tiny_model):
    shape = {"max_total_tokens": 13, "prompt_buckets": (12, 13), "decode_buckets": (12, 13)}
    with spoiling("append-1x13-13", lambda feeds: {**feeds, "embeddings": feeds["embeddings"] * 0}):
        report = verify_native(tiny_model(), **shape)
    assert (report.verdict, report.first_difference.graph) == ("mismatch", "append-1x13-13")


def test_a_graph_that_never_ran_is_not_passed_over(tiny_model):
    with mock.patch.object(NativeTour, "_copy"):
        report = verify_native(tiny_model(), and_start=False)
    assert report.verdict == "incomplete"
    assert [graph.name for graph in report.graphs if graph.status == "not run"] == ["copy-1x12-64"]
