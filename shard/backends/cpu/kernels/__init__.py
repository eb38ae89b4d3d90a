"""Kernels that LLVM compiles for this processor at start-up, through llvmlite.

Each is a Python function that writes a kernel's instructions as it runs, in the terms of `language`.
`runtime` compiles them, and runs a list of calls on torch's threads without returning to Python.
"""
