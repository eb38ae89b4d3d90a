"""Runs a module on real XLA. Call it in a process of its own: JAX's threads do not survive a fork."""

import re

import numpy as np


def run(serialized, plain_calls, cores, parameters):
    """From each parameter's (dtype, array on each core) to each output's array on each core, as float64."""
    import jax
    from jaxlib import _hlo, _jax, xla_client

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # XLA reads our very bytes, and only its own print of them is edited.
    text = _hlo.HloModule.from_serialized_hlo_module_proto(serialized).to_string()
    for name, (computation, definition) in plain_calls.items():
        call = rf"(%{re.escape(name)} = .*) custom-call(\(.*?\)), custom_call_target=.*"
        text, count = re.subn(call, rf"\1 call\2, to_apply={computation}", text)
        text = text.replace("\nENTRY ", f"\n{definition}\nENTRY ")
        assert count == 1, name
    module = _hlo.hlo_module_from_text(text)
    program = _jax.mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto())
    devices = jax.devices()[:cores]
    options = xla_client.CompileOptions()
    options.num_replicas = cores
    debug = options.executable_build_options.debug_options
    debug.xla_backend_optimization_level = 0
    executable = devices[0].client.compile_and_load(program, xla_client.DeviceList(tuple(devices)), options)
    each_its_own = jax.sharding.NamedSharding(
        jax.sharding.Mesh(devices, "core"), jax.sharding.PartitionSpec()
    )

    def on_cores(dtype, arrays):
        placed = [jax.device_put(a.astype(dtype), device) for a, device in zip(arrays, devices, strict=True)]
        return jax.make_array_from_single_device_arrays(arrays[0].shape, each_its_own, placed)

    results = executable.execute_sharded([on_cores(*parameter) for parameter in parameters])
    return [np.array(output, np.float64) for output in results.disassemble_into_single_device_arrays()]
