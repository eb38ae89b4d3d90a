"""`python child_main.py MODULE ARGS` is `python -m MODULE ARGS` with this copy of the project importable.

Unlike `-m`, it keeps the working directory, which may hold anything, off the import path.
"""

import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    project = os.path.dirname(os.path.dirname(here))
    if project not in map(os.path.realpath, sys.path):
        sys.path.insert(0, project)

    import runpy

    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
