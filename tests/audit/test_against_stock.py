"""Whatever we ask of the compiler and the runtime, the library asks too, or a list here gives the reason."""

import re

import pytest

from shard.backends.neuron.native.sdk.neuronx_cc import _flags
from shard.emulator.scribe import HloScribe
from tests.audit import stock
from tests.audit.ours import SUBJECTS
from tests.audit.sdk_calls import watching_the_runtime
from tests.audit.vocabulary import vocabulary

pytestmark = pytest.mark.slow

# Facts of our graphs that no stock graph has, each with the reason why it is worth the risk.
NEW_IN_GRAPHS = {
    "form root tuple of one": "a head has one output, and the library binds a tuple of any length alike",
    **dict.fromkeys(
        ("opcode Log", "types Log f32 -> f32"),
        "softplus has no other form, and torch-neuronx compiles it for every log_softmax that it traces",
    ),
    **dict.fromkeys(
        ("opcode Rsqrt", "types Rsqrt f32 -> f32"),
        "a norm that reaches over cores cannot be the custom call, and a traced RMS norm has this opcode",
    ),
    "types Gather s8 s32 -> s8": "casting the experts before choosing among them would read them all",
}

_LAYER_BY_LAYER = "the library does so when it runs a model layer by layer (DecoderProgramMultiLayer)"
_OWN_WARM_UP = "the library also warms up with _parallel_run_neuron; we warm up through the executor"
# The same for calls into the runtime, against those that the library makes to serve a Llama on two cores.
NEW_IN_CALLS = {
    "call ParallelExecutor.__init__(ParallelExecutor, ParallelModel, ParallelTensorSet, ParallelTensorSet, "
    "list[DeviceTensor], list[])": f"clear and edit return nothing; {_LAYER_BY_LAYER}",
    "call _parallel_executor_run(ParallelExecutor, list[Tensor], 0)": f"no core is read; {_LAYER_BY_LAYER}",
    "call _parallel_executor_run(ParallelExecutor, list[Tensor], 1)": (
        "all cores have the same probe, so one is read; the library does so when it samples on the device"
    ),
    "life of a ParallelModel: ParallelModel.__init__ > ParallelModel.load > ParallelExecutor.__init__": (
        _OWN_WARM_UP
    ),
    "life of a ParallelTensorSet: ParallelTensorSet.__init__ > ParallelTensorSet.init > "
    "ParallelTensorSet.add > ParallelExecutor.__init__": _OWN_WARM_UP,
}

# A graph with int8 weights has all that the plain one has, and casts.
PRECISIONS = [{"dtype": dtype, "quantize": "int8"} for dtype in ("float32", "bfloat16", "float16")]


def new_facts(modules):
    return vocabulary(modules) - set(stock.recorded("graphs"))


@pytest.mark.parametrize("name", SUBJECTS)
def test_every_opcode_type_and_form_is_in_a_stock_graph_or_has_a_reason(name):
    subject = SUBJECTS[name]
    for precision in ({}, *PRECISIONS):
        modules = subject.trace(subject.model(), **{**subject.settings, **precision})
        unexplained = new_facts(modules) - set(NEW_IN_GRAPHS)
        assert modules
        assert not unexplained


def test_the_audit_sees_a_new_opcode_a_new_type_and_a_new_form():
    def write(s):
        x = s.f32[2, 2].Tanh(s.f32[2, 2].Parameter(parameter_number=0))
        axes = {"lhs_contracting_dimensions": [0], "rhs_contracting_dimensions": [1]}
        return s.bf16[2, 2].Dot(x, x, dot_dimension_numbers=axes)

    assert new_facts([HloScribe()(write).module_proto]) == {
        "opcode Tanh",
        "types Tanh f32 -> f32",
        "types Dot f32 -> bf16",
        "form Dot ranks 2 2 lhs_contracting=[0] rhs_contracting=[1]",
    }


def test_we_call_the_runtime_as_the_library_does():
    subject = SUBJECTS["llama"]
    with watching_the_runtime() as facts:
        subject.run(subject.model(), **subject.settings)
    assert facts - set(stock.recorded("runtime")) == set(NEW_IN_CALLS)
    unused = {fact for fact in stock.recorded("runtime") if "_parallel_run_neuron" not in fact} - facts
    assert not unused


def test_we_give_the_compiler_the_librarys_flags_but_for_two(monkeypatch):
    """We drop a repetition of 1, which is not documented, and add what SDK 2.27 made the default."""
    for own, call in stock.recorded("compiler").items():
        monkeypatch.setenv("NEURON_CC_FLAGS", own)
        theirs, target = re.search(r"1='(.*?)'.*platform_target='(\w+)'", call).groups()
        ours = {*_flags(), "--execute-repetition=1"} - {"--enable-mixed-precision-accumulation"}
        assert ours == {*theirs.split(), f"--target={target}"}


@pytest.mark.parametrize("topic", stock.TOPICS)
def test_the_record_is_what_the_library_does(tiny_model, topic):
    assert stock.TOPICS[topic](tiny_model) == stock.recorded(topic)
