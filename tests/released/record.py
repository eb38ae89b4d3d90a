"""Lists the public names of a checkout, with their arguments.

At a release, run `python -P tests/released/record.py CHECKOUT > tests/released/COMMIT.json` with the
checkout on PYTHONPATH.
"""

import ast
import importlib
import inspect
import json
import sys
import typing
from pathlib import Path


def parameters(value):
    """Each as its name, with a leading * or ** if it gathers, a ! if keyword-only and a ? if optional."""
    if value is typing.Any:  # a class from Python 3.11 on
        return None
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return None
    if inspect.isclass(value) and (hasattr(value, "__members__") or getattr(value, "_is_protocol", False)):
        return None
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:
        return None
    prefixes = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "!"}
    return " ".join(prefixes.get(p.kind.name, "") + p.name + "?" * (p.default is not p.empty) for p in found)


def _defined(body, fields=True):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and fields:
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((each.id, node) for each in ast.walk(target) if isinstance(each, ast.Name))


def names_in(path, module):
    names = {name: parameters(getattr(module, name)) for name in vars(module).get("__all__", ())}
    for name, node in _defined(ast.parse(path.read_text()).body):
        if not name.startswith("_"):
            value = getattr(module, name)
            names[name] = parameters(value)
            for member, _ in _defined(node.body) if isinstance(node, ast.ClassDef) else ():
                if not member.startswith("_") and hasattr(value, member):
                    names[f"{name}.{member}"] = parameters(getattr(value, member))
    return names


if __name__ == "__main__":
    root, lines = Path(sys.argv[1]), []
    for path in sorted([*root.glob("shard/**/*.py"), *root.glob("launcher/**/*.py")]):
        if path.stem != "__main__":
            name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            lines.append(f"{json.dumps(name)}: {json.dumps(names_in(path, importlib.import_module(name)))}")
    print("{\n" + ",\n".join(lines) + "\n}")
