"""The one table of names that a release offered and that have moved since. They stay importable."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType

# A released module, which may still exist, and the modules that now hold the names that it has lost.
MODULES = {
    "launcher.bench.cli": "launcher.commands.bench",
    "launcher.child_main": "launcher.process.child_main",
    "launcher.children": "launcher.process.children",
    "launcher.compiling": "launcher.plan.compile_cache",
    "launcher.doctor": "launcher.commands.doctor",
    "launcher.export": "launcher.commands.export",
    "launcher.front.bodies": "launcher.front.core.bodies launcher.front.tgi.bodies",
    "launcher.front.chat": "launcher.front.openai.chat",
    "launcher.front.completions": "launcher.front.openai.completions",
    "launcher.front.errors": "launcher.front.core.errors",
    "launcher.front.exchange": "launcher.front.core.request_lifetime launcher.front.core.reply_writer",
    "launcher.front.generate": "launcher.front.tgi.generate launcher.front.core.reply_parts",
    "launcher.front.health": "launcher.front.core.health",
    "launcher.front.metrics": "launcher.front.core.metrics",
    "launcher.front.openai_bodies": "launcher.front.openai.bodies launcher.front.core.messages",
    "launcher.front.replies": (
        "launcher.front.openai.replies launcher.front.tgi.replies launcher.front.core.errors"
    ),
    "launcher.front.runs": "launcher.front.core.run",
    "launcher.front.service": "launcher.front.core.service launcher.front.core.workers",
    "launcher.front.templates": "launcher.front.core.chat_templates",
    "launcher.front.tokenizing": "launcher.front.tgi.tokenizing launcher.front.openai.chat",
    "launcher.front.tools": "launcher.front.openai.tools",
    "launcher.front.validation": "launcher.front.core.validation",
    "launcher.front.visible_text": "launcher.front.openai.visible_text",
    "launcher.generate": "launcher.commands.generate_stream",
    "launcher.generate_command": "launcher.commands.generate",
    "launcher.options": "launcher.settings.options",
    "launcher.plan": "launcher.plan.preparation",
    "launcher.preflight.backend": "launcher.plan.backend",
    "launcher.preflight.contents": "launcher.plan.model_folder",
    "launcher.preflight.graphs": "launcher.plan.graphs",
    "launcher.preflight.memory": "launcher.plan.compile_cache",
    "launcher.preflight.shape": "launcher.plan.shape",
    "launcher.preflight.survey": "launcher.plan.planner",
    "launcher.relay": "launcher.process.child_output",
    "launcher.reporting": "launcher.commands.launcher_log",
    "launcher.servable": "launcher.plan.model_folder",
    "launcher.serve": "launcher.commands.serve",
    "launcher.session": "launcher.commands.invocation",
    "launcher.signals": "launcher.process.signals",
    "launcher.supervisor": "launcher.process.supervisor",
    "shard.admission": "shard.engine.admission",
    "shard.backends.cpu": "shard.backends.cpu.loading",
    "shard.backends.cpu.rope": "shard.backends.cpu.support",
    "shard.backends.cpu.weights": "shard.backends.cpu.support",
    "shard.backends.neuron": "shard.backends.neuron.library.loading shard.backends.neuron.library.compiling",
    "shard.backends.neuron.calls": "shard.backends.neuron.library.calls",
    "shard.backends.neuron.compiling": "shard.backends.neuron.library.compiling",
    "shard.backends.neuron.continuous": "shard.backends.neuron.library.continuous",
    "shard.backends.neuron.library": "shard.backends.neuron.library.model",
    "shard.backends.neuron.loading": "shard.backends.neuron.library.loading",
    "shard.backends.neuron.static": "shard.backends.neuron.library.static",
    "shard.columns": "shard.backends.columns",
    "shard.device": "shard.engine.device",
    "shard.engine": "shard.engine.engine",
    "shard.models": "",
    "shard.models.adapter": "shard.checkpoint.adapter",
    "shard.models.architecture": "shard.checkpoint.architecture",
    "shard.models.artifact": "shard.artifact.integrity",
    "shard.models.cache": "shard.artifact.cache",
    "shard.models.checkpoint": "shard.checkpoint.opening",
    "shard.models.compile": "shard.jobs.compile",
    "shard.models.convert": "shard.jobs.convert",
    "shard.models.convert_tokenizer": "shard.jobs.convert_tokenizer",
    "shard.models.cpu_support": "shard.processor",
    "shard.models.files": "shard.files",
    "shard.models.headers": "shard.checkpoint.headers",
    "shard.models.hub": "shard.checkpoint.hub",
    "shard.models.job": "shard.jobs.frame",
    "shard.models.kinds": "shard.checkpoint.value_types",
    "shard.models.manifest": "shard.artifact.manifest",
    "shard.models.merge": "shard.jobs.merge",
    "shard.models.name_graphs": "shard.jobs.name_graphs",
    "shard.models.neuron_support": (
        "shard.backends.neuron.library.support shard.backends.neuron.library.layout shard.neuron_packages "
        "shard.backends.neuron.library.buckets shard.backends.neuron.failures shard.backends.neuron.runtime"
    ),
    "shard.models.optimum": "shard.checkpoint.optimum",
    "shard.models.source": "shard.checkpoint.source",
    "shard.models.spec": "shard.checkpoint.spec",
    "shard.models.tensors": "shard.checkpoint.tensors",
    "shard.models.tokenizer": "shard.checkpoint.tokenizer",
    "shard.models.weights": "shard.checkpoint.weights",
    "shard.sampling.dialects": "shard.grammar.dialects shard.grammar.patterns",
    "shard.sequence": "shard.engine.sequence",
}

# A released name that is now spelt differently, and where it is.
NAMES = {
    "launcher.bench.targets.Target": "launcher.bench.targets.Endpoint",
    "launcher.preflight.backend.Choice": "launcher.plan.backend.BackendChoice",
    "launcher.preflight.survey.Survey": "launcher.plan.planner.Planner",
    "launcher.session.Session": "launcher.commands.invocation.Invocation",
    "shard.backends.cpu.checkpoint.Checkpoint": "shard.backends.cpu.checkpoint.TensorReader",
}

_WITH_OLD_NAMES = {*MODULES, *(name.rpartition(".")[0] for name in NAMES)}


def _homes(module: str) -> list[str]:
    return MODULES.get(module, "").split()


def _look_up(module: str, name: str) -> object:
    if renamed := NAMES.get(f"{module}.{name}"):
        home, _, name = renamed.rpartition(".")
        return getattr(importlib.import_module(home), name)
    homes = map(importlib.import_module, _homes(module))
    if name == "__all__":  # for `from module import *`
        held = [each for home in (sys.modules[module], *homes) for each in vars(home)]
        held += [old.rpartition(".")[2] for old in NAMES if old.rpartition(".")[0] == module]
        return [each for each in held if not each.startswith("_")]
    # `from package import submodule` asks for the attribute first, and that must not import the homes.
    if not name.startswith("__") and not _is_submodule(module, name):
        for candidate in homes:
            if name in vars(candidate):
                return vars(candidate)[name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _is_submodule(package: str, name: str) -> bool:
    path = vars(sys.modules[package]).get("__path__")
    return f"{package}.{name}" in MODULES or bool(path and PathFinder.find_spec(name, path))


class _Loader(Loader):
    """Runs the module's own code, if it still has any, and lets it answer for its old names."""

    def __init__(self, own: Loader | None) -> None:
        self._own = own

    def __getattr__(self, name: str) -> object:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        if self._own:
            self._own.exec_module(module)
        vars(module)["__getattr__"] = lambda name: _look_up(module.__name__, name)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        if self._own:
            return self._own.get_code(name)  # type: ignore[attr-defined]
        source = f"import runpy; runpy.run_module({_homes(name)[0]!r}, run_name='__main__', alter_sys=True)"
        return compile(source, name, "exec")


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _WITH_OLD_NAMES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # an upgrade in place can leave an empty folder behind
            is_package = any(old.startswith(f"{name}.") for old in MODULES)
            return ModuleSpec(name, _Loader(None), is_package=is_package)
        spec.loader = _Loader(spec.loader)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
