"""What transformers-neuronx does, which has run on devices for years. It is kept as recorded facts.

`python -m tests.audit.stock` records them again. It needs the library among the peers.
"""

import json
import tempfile
import warnings
from pathlib import Path

from shard import emulator
from shard.backends.neuron.library.compiling import _build_graphs
from shard.backends.neuron.library.layout import FAMILIES
from shard.backends.neuron.library.model import library_module
from tests.audit.sdk_calls import compiler_calls, watching_the_runtime
from tests.audit.vocabulary import vocabulary
from tests.support import neuron
from tests.support.models import write_tiny_model

RECORD = Path(__file__).with_name("stock.json")

_AMP = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def recorded(topic):
    return json.loads(RECORD.read_text())[topic]


def graph_facts(tiny_model):
    """The vocabulary of the graphs that the library engine serves, and of the library's options for Llama."""
    modules = []
    with neuron.using("emulated"):
        for dtype, amp in _AMP.items():
            for family in FAMILIES:
                modules += _served(tiny_model(family), dtype=dtype)
            modules += _served(tiny_model("llama"), dtype=dtype, quantize="int8")
            modules += _served(tiny_model("llama"), dtype=dtype, optimum_graphs=True)
            modules += _with_options(tiny_model("llama"), amp)
    return sorted(vocabulary(modules))


def runtime_facts(tiny_model):
    with watching_the_runtime() as facts:
        neuron.worst_error(neuron.load("emulated", tiny_model("llama"), num_cores=2), tiny_model("llama"))
    return sorted(facts)


def compiler_facts(tiny_model):
    with neuron.using("emulated"):
        kernel, *_ = _build_graphs(*neuron.settings("emulated", tiny_model("llama"), num_cores=2)).values()

        def compile_anew():
            kernel.neff_bytes = None
            kernel.compile(kernel.num_exec_repetition)

        return compiler_calls(library_module("compiler"), kernel.hlo_module, compile_anew)


TOPICS = {"graphs": graph_facts, "runtime": runtime_facts, "compiler": compiler_facts}


def _served(folder, **settings):
    graphs = _build_graphs(*neuron.settings("emulated", folder, num_cores=2, **settings))
    return [kernel.hlo_module for kernel in graphs.values()]


def _with_options(folder, amp):
    """Sampling on the device, embedding on the device, and verifying drafts, each in the BSH layout."""
    emulator.activate()
    library, rows = library_module("config"), 3
    sampling = library.GenerationConfig(
        do_sample=True, per_batch_line=True, dynamic=True, global_top_k=8,
        top_k=[8] * rows, top_p=[1.0] * rows, temperature=[1.0] * rows,
    )  # fmt: skip
    for options in ({"on_device_generation": sampling}, {"on_device_embedding": True}, {}):
        config = library.NeuronConfig(
            attention_layout="BSH", collectives_layout="BSH", fuse_qkv=True, **options,
            continuous_batching=library.ContinuousBatchingConfig(batch_size_for_shared_caches=rows),
        )  # fmt: skip
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = library_module("llama.model").LlamaForSampling.from_pretrained(
                folder, batch_size=rows, tp_degree=2, amp=amp, neuron_config=config,
                n_positions=[32], context_length_estimate=[32],
            )  # fmt: skip
            if not options:
                model.enable_speculative_decoder(4, [1, rows])
            model.compile = lambda parallel_degree=None: None
            model.cpu_compile()
        yield from (kernel.hlo_module for kernel in model._get_all_kernels())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        models = {family: write_tiny_model(Path(scratch, family), family) for family in FAMILIES}
        facts = {topic: find(models.__getitem__) for topic, find in TOPICS.items()}
    RECORD.write_text(json.dumps(facts, indent=1) + "\n")
