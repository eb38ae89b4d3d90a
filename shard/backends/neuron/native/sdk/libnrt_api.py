"""The functions of the Neuron runtime's C library that we call, as `nrt/nrt.h` declares them."""

import ctypes
from collections.abc import Callable
from typing import Any

from shard.system.neuron_device import LIBNRT, LIBNRT_FOLDER
from shard.types import SetupError

# Each one's result, and then its parameters.
# fmt: off
DECLARATIONS = {
    "nrt_init": ("NRT_STATUS", "nrt_framework_type_t", "const char *", "const char *"),
    "nrt_load": ("NRT_STATUS", "const void *", "size_t", "int32_t", "int32_t", "nrt_model_t **"),
    "nrt_load_collectives": ("NRT_STATUS", "const void *", "size_t", "int32_t", "int32_t", "uint32_t",
                             "uint32_t", "nrt_model_t **"),
    "nrt_unload": ("NRT_STATUS", "nrt_model_t *"),
    "nrt_execute": ("NRT_STATUS", "nrt_model_t *", "const nrt_tensor_set_t *", "nrt_tensor_set_t *"),
    "nrt_tensor_allocate": ("NRT_STATUS", "nrt_tensor_placement_t", "int", "size_t", "const char *",
                            "nrt_tensor_t **"),
    "nrt_tensor_allocate_slice": ("NRT_STATUS", "const nrt_tensor_t *", "size_t", "size_t", "const char *",
                                  "nrt_tensor_t **"),
    "nrt_tensor_read": ("NRT_STATUS", "const nrt_tensor_t *", "void *", "size_t", "size_t"),
    "nrt_tensor_write": ("NRT_STATUS", "nrt_tensor_t *", "const void *", "size_t", "size_t"),
    "nrt_tensor_free": ("void", "nrt_tensor_t **"),
    "nrt_allocate_tensor_set": ("NRT_STATUS", "nrt_tensor_set_t **"),
    "nrt_add_tensor_to_tensor_set": ("NRT_STATUS", "nrt_tensor_set_t *", "const char *", "nrt_tensor_t *"),
    "nrt_destroy_tensor_set": ("void", "nrt_tensor_set_t **"),
}
# fmt: on
CONSTANTS = {"NRT_FRAMEWORK_TYPE_NO_FW": 1, "NRT_TENSOR_PLACEMENT_DEVICE": 0}
STATUSES = {
    1: "NRT_FAILURE",
    2: "NRT_INVALID",
    3: "NRT_INVALID_HANDLE",
    4: "NRT_RESOURCE",
    5: "NRT_TIMEOUT",
    6: "NRT_HW_ERROR",
    9: "NRT_LOAD_NOT_ENOUGH_NC",
    10: "NRT_UNSUPPORTED_NEFF_VERSION",
    13: "NRT_UNINITIALIZED",
    1002: "NRT_EXEC_BAD_INPUT",
    1003: "NRT_EXEC_COMPLETED_WITH_NUM_ERR",
    1004: "NRT_EXEC_COMPLETED_WITH_ERR",
    1005: "NRT_EXEC_NC_BUSY",
    1006: "NRT_EXEC_OOB",
    1200: "NRT_EXEC_HW_ERR_COLLECTIVES",
}
_COMPLETED = (0, 1003)  # after a NaN the outputs are there, and show which rows it has reached
_NUMBERS = {
    "void": None,
    "size_t": ctypes.c_size_t,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    **dict.fromkeys(("int", "NRT_STATUS", "nrt_framework_type_t", "nrt_tensor_placement_t"), ctypes.c_int),
}


class NrtError(RuntimeError):
    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"{function} failed with status={status} {STATUSES.get(status, '')}".rstrip())
        self.status = status


class Api:
    """Each declared function as an attribute, which raises NrtError in place of returning a bad status."""

    def __init__(self) -> None:
        library = _open_library()
        if missing := [name for name in DECLARATIONS if not hasattr(library, name)]:
            raise SetupError(
                f"{LIBNRT} lacks {', '.join(missing)}, which the native engine calls",
                "install the aws-neuronx-runtime-lib of your SDK release.",
            )
        for name, declaration in DECLARATIONS.items():
            function = library[name]
            function.restype, *function.argtypes = map(_ctype, declaration)
            function.errcheck = _check
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"{name} is not declared")


def _open_library() -> ctypes.CDLL:
    """Where the dynamic linker finds it, or else where AWS's package puts it."""
    errors = []
    for place in (LIBNRT, f"{LIBNRT_FOLDER}/{LIBNRT}"):
        try:
            return ctypes.CDLL(place, ctypes.RTLD_GLOBAL)  # the library for collectives links back to it
        except OSError as error:
            errors.append(str(error))
    raise SetupError(
        f"The Neuron runtime's library cannot be loaded [{'; '.join(errors)}]",
        "install the system packages aws-neuronx-runtime-lib and aws-neuronx-collectives, or put their "
        "folder on LD_LIBRARY_PATH. Without a device, use --emulate or --backend cpu.",
    )


def _ctype(declared: str) -> Any:
    return ctypes.c_void_p if declared.endswith("*") else _NUMBERS[declared]


def _check(status: Any, function: Any, arguments: object) -> Any:
    if status is not None and status not in _COMPLETED:
        raise NrtError(function.__name__, status)
