"""Every name in the Neuron SDK that `sdk.py` uses. Listed without torch, so that doctor can read them."""

# name -> the module that has it. Importing torch_neuronx also registers the operators and classes.
FUNCTIONS = {
    "HloScribe": "torch_neuronx.pyhlo.scribe",
    "serialize_torch": "torch_neuronx.pyhlo.constant.serialize_torch",
    "neuron_xla_compile": "libneuronxla",
}

# In torch.ops.neuron.
OPERATORS = ("_init_neuron", "_parallel_to_neuron", "_parallel_slice_neuron", "_parallel_executor_run")

# In torch.classes.neuron.
CLASSES = ("ParallelModel", "ParallelTensorSet", "ParallelExecutor")
