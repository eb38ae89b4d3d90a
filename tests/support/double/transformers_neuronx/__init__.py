"""A strict double of transformers-neuronx: its calls and its traps, with transformers doing the sums.

Put the folder above this one on PYTHONPATH. These variables inject faults:
  NEURON_DOUBLE_COMPILE      a compile worker gets SIGKILL ("kill"), never ends ("hang") or raises this text
  NEURON_DOUBLE_LOAD_ERROR   the text of a RuntimeError from `to_neuron`
  NEURON_DOUBLE_CALL_ERROR   the text of a RuntimeError from every forward call
  NEURON_DOUBLE_WORK_DIR     stands for the folder under /tmp/$USER in which libneuronxla works by default
"""

import sys
from types import ModuleType

from transformers_neuronx import models

__version__ = "0.13.double"

for _family, _classes in models.FAMILIES.items():
    _package, _module = ModuleType(f"{__name__}.{_family}"), ModuleType(f"{__name__}.{_family}.model")
    vars(_module).update({cls.__name__: cls for cls in _classes})
    sys.modules.update({_package.__name__: _package, _module.__name__: _module})
