"""A running engine's adapters change, on both back ends."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shard.engine import adapter_changes
from shard.engine.adapter_changes import AdapterChanges
from shard.types import AdapterError, AdapterFiles, CapacityError, Request, SetupError, UnknownAdapterError
from tests.backends.adapter_contract import put, rearrange, widest
from tests.support import native
from tests.support.adapters import adapter_oracle, write_adapter
from tests.support.checkpoints import edit_json
from tests.support.cpu import cpu_backend, needs_x86, stored_as
from tests.support.models import featured_model
from tests.support.shards import finish, make_engine, run_alone, token_ids

ROOM = {"max_loras": 3, "max_lora_rank": 8}
PROMPT = tuple(range(5, 25))


def test_the_cpus_places_take_other_adapters(tiny_model):
    rearrange(cpu_backend(tiny_model(), lora_adapters=widest(tiny_model()), **ROOM), tiny_model())


@needs_x86
def test_the_cpu_frees_an_adapter_whatever_was_loaded_before_and_after_it(tiny_model, root, tmp_path):
    backend = cpu_backend(stored_as(torch.bfloat16, tiny_model(), tmp_path), dtype="float32", **ROOM)
    for place in (1, 2, 3):
        put(backend, place, root / "everywhere")
    memories = [
        StorageWeakRef(next(iter(each[0].values())).down.panels._panels.untyped_storage())
        for each in backend.adapters
    ]
    for place in (1, 3):
        for write in backend.vacate(place):
            write()
    assert [each.expired() for each in memories] == [True, False, True]


def test_the_native_engines_bands_take_other_adapters(tiny_model):
    fields = {"lora_adapters": widest(tiny_model()), "num_cores": 2, **ROOM, **native.PLAIN_GRAPHS}
    rearrange(native.load(tiny_model(), **fields), tiny_model())


@pytest.mark.slow
def test_a_weight_beyond_the_dtype_is_refused_since_it_would_spoil_every_request(tiny_model, root):
    edit_json(root / "everywhere/adapter_config.json", lora_alpha=1e9)
    fields = {"dtype": "float16", **ROOM, **native.PLAIN_GRAPHS}
    with pytest.raises(SetupError, match="float16 cannot hold"):
        put(native.load(tiny_model(), **fields), 1, root / "everywhere")


def engine_with_room(model, **fields):
    engine, _ = make_engine(model, adapter_root="root", **{**ROOM, "max_loras": 1, "block_size": 4, **fields})
    return engine, AdapterChanges(engine)


def request(name, id_=1, count=4):
    return Request(id_, "", count, input_ids=PROMPT, adapter_id=name, ignore_eos_token=True)


def test_no_prefix_outlives_its_adapter_and_the_bases_stay(tiny_model, root):
    engine, changes = engine_with_room(tiny_model())
    run_alone(engine, request(None))
    kept = list(engine.cache._prefixes.root.children)
    for order, folder in enumerate([root / "everywhere", root / "uneven"]):
        changes.hold([AdapterFiles("a", str(folder))], order)
        first, second = (run_alone(engine, request("a")) for _ in range(2))
        assert (first[0].cached_tokens, second[0].cached_tokens > 0) == (0, True)
        assert token_ids(second) == adapter_oracle(tiny_model(), folder).greedy(PROMPT, 4)
        changes.hold([], order)
        assert engine.cache._prefixes.root.children == kept
    with pytest.raises(UnknownAdapterError):  # a chat's too, where any name does without a root
        run_alone(engine, Request(1, "Hi", 1, adapter_id="a", add_special_tokens=False))


def test_saved_recurrent_states_go_with_their_adapter(tmp_path):
    model = featured_model("lfm2")
    folder = write_adapter(tmp_path / "a", model, r=2, target_modules=["q_proj", "v_proj"])
    engine, changes = engine_with_room(model)
    changes.hold([AdapterFiles("a", str(folder))], 0)
    run_alone(engine, request("a"))
    assert engine.cache._prefixes._saved
    changes.hold([], 1)
    assert not engine.cache._prefixes._saved


def test_an_adapter_stays_for_its_requests_also_while_they_are_preempted(tiny_model, root, monkeypatch):
    monkeypatch.setattr(adapter_changes, "PATIENCE_SECONDS", 0)
    shape = {"max_input_tokens": 32, "max_total_tokens": 64, "max_batch_total_tokens": 64}
    engine, changes = engine_with_room(tiny_model(), prefix_caching=False, **shape)
    changes.hold([AdapterFiles("old", str(root / "everywhere"))], 0)
    step = engine.prefill(1, [request("old", id_, 24) for id_ in (1, 2)])
    with pytest.raises(CapacityError, match="in use"):
        changes.hold(new := [AdapterFiles("new", str(root / "uneven"))], 1)
    expected = adapter_oracle(tiny_model(), root / "everywhere").greedy(PROMPT, 24)
    assert list(map(token_ids, finish(engine, step).values())) == [expected] * 2 and engine.cache.preemptions

    changes.hold(new, 3)
    changes.hold([], 2)  # a call that comes late
    with pytest.raises(CapacityError):
        changes.hold([*new, AdapterFiles("more", str(root / "uneven"))], 4)
    assert engine.stats().adapters == ["new"]
    with pytest.raises(AdapterError, match=r"adapter_config\.json"):
        changes.hold([AdapterFiles("none", str(root))], 5)
    engine.device.check()
