"""The machine that a command plans for, which may not be this one, and the checks that need no model."""

from dataclasses import dataclass
from typing import Literal

from launcher.plan import hardware, sdk
from launcher.plan.engine import choose_engine
from launcher.plan.finding import Findings, skip
from launcher.plan.hardware import Target, instance_named
from launcher.plan.host import Host
from launcher.settings.options import Options
from shard.config import BackendName, NeuronEngine, NeuronRuntime, ShardConfig

Purpose = Literal["serve", "export", "doctor"]


@dataclass(frozen=True)
class Site:
    options: Options
    purpose: Purpose
    host: Host

    @property
    def is_elsewhere(self) -> bool:
        """Whether this host's devices are beside the point."""
        return self.purpose == "export" or self.is_only_asked_about

    @property
    def is_only_asked_about(self) -> bool:
        """doctor's --instance-type asks about serving there. Whoever compiles needs this host's memory."""
        return self.purpose == "doctor" and bool(self.options.instance_type)

    def target(self, backend: BackendName) -> Target:
        if self.options.instance_type and (self.is_elsewhere or self.options.emulate):
            return Target.of_instance(instance_named(self.options.instance_type))
        if backend == "cpu" or self.options.emulate or self.purpose == "export":
            return Target(memory=self.host.memory)
        return Target.of_host(self.host)

    def check(self, findings: Findings, backend: BackendName, engine: NeuronEngine) -> None:
        if backend == "cpu":
            if self.options.backend == "auto":
                findings.check("device", lambda: hardware.check_unused_device(self.host))
                if self.purpose == "doctor" and sdk.has_any_package():
                    self._check_packages(findings, choose_engine(self.options, None, Target()).engine)
            return
        if self.options.emulate:
            findings.check("packages", lambda: sdk.check_emulator(engine, self._route))
            return
        if self.is_only_asked_about and not sdk.has_any_package():
            findings["packages"] = skip("the Neuron SDK is not installed here; run doctor in your image too")
        else:
            self._check_packages(findings, engine)
        if self.is_elsewhere or "device" in findings:
            return
        findings.check("device", lambda: hardware.check_device(self.host, required=self.purpose == "serve"))
        if self.host.devices:
            findings.check("driver", lambda: hardware.check_driver(self.host))

    def _check_packages(self, findings: Findings, engine: NeuronEngine) -> None:
        installed, route = sdk.installed_packages(), self._route
        is_sound = findings.check("packages", lambda: sdk.check_packages(installed, engine, route))
        if is_sound and engine == "native" and self.purpose == "doctor":
            # Importing the SDK takes many seconds, and the shard checks the same names first.
            config = ShardConfig("", backend="neuron", neuron_engine=engine, neuron_runtime=route)
            findings.check("entry points", lambda: sdk.check_entry_points(config, bool(self.host.devices)))

    @property
    def _route(self) -> NeuronRuntime:
        return self.options.asked("neuron_runtime") or "auto"
