"""An Arm program in a bundle: the firmware's settings, and the check on Arm's model of a Corstone board."""

import importlib.metadata
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opquant.runtimes import Contents, DeviceCheck, Library, PtePackaging, ReferenceCall
from opquant.targets.arm.memory import with_memory

_SCRIPTS = "$EXECUTORCH_ROOT/backends/arm/scripts"


class TosaPackaging(PtePackaging):
    """The packaging of a program whose delegates hold TOSA."""

    def commands(self, file: Path, bundled: Path | None, calls: Sequence[ReferenceCall]) -> DeviceCheck:
        return DeviceCheck(notes=["No device runs TOSA itself. For a board, quantize for an Ethos-U."])


class EthosPackaging(PtePackaging):
    """The packaging for the NPU that Vela calls `npu`, of a program that was lowered with `options`."""

    def __init__(self, npu: str, options: Mapping[str, Any]) -> None:
        super().__init__("executorch_delegate_ethos_u", "-DEXECUTORCH_BUILD_ARM_BAREMETAL=ON")
        self._npu, self._options = npu, options

    @property
    def _settings(self) -> dict[str, Any]:
        chosen = with_memory(self._npu, self._options)
        return {"target": self._npu} | {
            name: chosen[name] for name in ("system_config", "memory_mode") if name in chosen
        }

    def contents(self, file: Path) -> Contents:
        own, release = super().contents(file), importlib.metadata.version("ethos-u-vela")
        driver = Library("Ethos-U core driver", "backend", f"the one that goes with Vela {release}")
        return replace(own, libraries=[*own.libraries, driver], settings=self._settings)

    def commands(self, file: Path, bundled: Path | None, calls: Sequence[ReferenceCall]) -> DeviceCheck:
        if bundled is None:
            return DeviceCheck()
        (call,) = calls
        flags = [f"--pte={bundled.name}", "--bundleio", *(f"--{name}={own}" for name, own in self._settings.items())]
        flags += [f"--extra_build_flags=-DET_ATOL={call.atol:g} -DET_RTOL=0.0", "--output=build"]
        commands = [
            f'"{_SCRIPTS}/build_executorch.sh" --devtools',
            f'"{_SCRIPTS}/build_executor_runner.sh" {shlex.join(flags)}',
            f'"{_SCRIPTS}/run_fvp.sh" --elf=build/arm_executor_runner --target={self._npu}',
        ]
        notes = [
            "Set EXECUTORCH_ROOT to a checkout of ExecuTorch in which examples/arm/setup.sh has run. The last command "
            "runs the firmware on Arm's model of a Corstone board, which prints Test_result: PASS."
        ]
        if not call.returns_floats:
            notes.append("The runner compares integers exactly. If they differ, give the raw outputs to check.py.")
        return DeviceCheck(commands, notes)
