"""The graphs of ours that are audited. To audit another, add a line to SUBJECTS."""

from collections.abc import Callable
from typing import NamedTuple

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.neuron.native.compiling import trace_graphs
from shard.backends.neuron.native.profile import checked_layout
from shard.backends.shortlists import Ask
from shard.emulator.hlo import read_hlo
from shard.sampling.penalties import Penalties
from shard.verify.native import NativeTour
from shard.verify.probe import Probe
from tests.backends.adapter_contract import AdapterDriver, run_mixed_batch
from tests.backends.contract import Driver
from tests.support import native
from tests.support.adapters import three_adapters
from tests.support.models import FEATURED, featured_model
from tests.support.recent_models import RECENT, WITH_NEW_BLOCKS

FEW = {**native.FEWEST_GRAPHS, "few_graphs": True}


def trace_decoder(folder, **settings):
    """Every graph that these settings give."""
    config, spec = native.settings(folder, **{**FEW, **settings})
    return [read_hlo(traced.module) for traced in trace_graphs(checked_layout(spec, config)).values()]


def run_decoder(folder, **settings):
    """Load the model on the emulator, and run each of its graphs on real tokens."""
    backend = native.load(folder, **{**FEW, **settings})
    texts = [tuple(range(5 + slot, 45 + slot)) for slot in range(backend.capabilities.slots)]
    NativeTour(Probe(backend, texts), backend, with_shortlist=True).run()
    native.exercise(Driver(backend, folder, tolerance=1e9))  # parity is tested elsewhere
    penalties = Penalties(1.3, 0.2, range(0, 331, 3), 2, bias=[(5, 1.0), (300, -2.0)])
    (step,) = BySlot(backend).placed([ForwardSpan(2, 0, [4, 300, 9], 3, True)])
    backend.step([step], [Ask(1.4, penalties)]).fetch([2, 0])
    backend.calls.clear(step)
    return backend


def run_adapted(folder, **settings):
    """The trunks run last with adapters, so those are the calls that XLA repeats."""
    backend = run_decoder(folder, **settings, lora_adapters=three_adapters(folder))
    run_mixed_batch(AdapterDriver(backend, folder))


class Subject(NamedTuple):
    model: Callable  # gives the folder of a tiny model
    settings: dict  # fields of ShardConfig
    trace: Callable = trace_decoder
    run: Callable = run_decoder


def family(name, **settings):
    return Subject(lambda: featured_model(name), {"num_cores": 2, **settings})


SUBJECTS = {
    **{name: family(name) for name in FEATURED if name not in RECENT or name in WITH_NEW_BLOCKS},
    "one core": family("llama", num_cores=1),
    "every size": family(
        "llama", few_graphs=False, **{name: native.SHAPE[name] for name in native.FEWEST_GRAPHS}
    ),
    "bfloat16": family("gemma2", dtype="bfloat16"),
    "adapters": Subject(
        lambda: featured_model("llama"), {"num_cores": 2, "max_loras": 3, "max_lora_rank": 8}, run=run_adapted
    ),
    "int8": family("llama", dtype="float16", quantize="int8"),
}
