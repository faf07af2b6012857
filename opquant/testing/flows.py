"""Flows for ExecuTorch's backend test suite, on opquant and the HTP simulator.

`pytest -p opquant.testing.flows --pyargs executorch.backends.test.suite.operators` runs the suite with them.
"""

import functools
from typing import Any

import pytest
import torch
from torch.fx import GraphModule

from opquant import api
from opquant.targets.htp import toolchain

with toolchain.activated():
    from executorch.backends.test.harness import Tester
    from executorch.backends.test.harness.stages import Export, Stage, StageType
    from executorch.backends.test.suite.flow import TestFlow

    from opquant.targets.htp.program import HtpProgram

TARGET = "htp:SM8650"
SCHEMES = ("fp16", "16a16w", "16a8w", "16a4w", "16a4w_block", "8a8w")


class _Step(Stage):
    """A stage whose work is one function of the artifact before it."""

    def __init__(self, kind: Any, work: Any) -> None:
        self._kind, self._work = kind, work
        self._artifact: Any = None

    def stage_type(self) -> Any:
        return self._kind

    def run(self, artifact: Any, inputs: Any = None, **settings: Any) -> None:
        self._artifact = self._work(artifact, inputs, **settings)

    @property
    def artifact(self) -> Any:
        return self._artifact

    @property
    def graph_module(self) -> GraphModule:
        made = self._artifact
        return made if isinstance(made, GraphModule) else made.exported_program().graph_module

    def run_artifact(self, inputs: Any) -> Any:
        return self._artifact(*inputs)


class _Tester(Tester):
    """A tester that passes ExecuTorch's own artifacts between stages, as the suite expects, and runs the simulator."""

    def __init__(self, module: torch.nn.Module, example_inputs: Any, **settings: Any) -> None:
        self._program: HtpProgram | None = None
        stages = {
            StageType.EXPORT: Export,
            StageType.TO_EDGE_TRANSFORM_AND_LOWER: lambda: _Step(StageType.TO_EDGE_TRANSFORM_AND_LOWER, self._lower),
            StageType.TO_EXECUTORCH: lambda: _Step(StageType.TO_EXECUTORCH, lambda edge, _: self._program),
            StageType.SERIALIZE: _Simulated,
        }
        super().__init__(module, example_inputs, stage_classes=stages, **settings)

    def _lower(self, exported: Any, _: Any, **settings: Any) -> Any:
        quantized = self.stages[StageType.QUANTIZE]
        module = quantized.artifact if quantized else self.original_module
        program = api.lower(module, self.example_inputs, target=TARGET, **settings)
        assert isinstance(program, HtpProgram)
        self._program = program
        return program.edge


class _Simulated(_Step):
    def __init__(self) -> None:
        super().__init__(StageType.SERIALIZE, lambda program, _: program)

    @property
    def artifact(self) -> bytes:
        return self._artifact.buffer

    def run_artifact(self, inputs: Any) -> Any:
        return self._artifact.run(*inputs)

    def dump_artifact(self, path: str) -> None:
        self._artifact.save(path)


def _quantize(scheme: str, model: torch.nn.Module, inputs: Any) -> GraphModule:
    return api.quantize(model, [inputs], target=TARGET, scheme=scheme, progress=False).module


def _flow(scheme: str) -> Any:
    stage = functools.partial(_Step, StageType.QUANTIZE, functools.partial(_quantize, scheme))
    return TestFlow(f"opquant_{scheme}", "opquant", _Tester, quantize=scheme != "fp16", quantize_stage_factory=stage)


FLOWS = {scheme: _flow(scheme) for scheme in SCHEMES}


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """As a pytest plug-in, give the suite's tests these flows in place of its own."""
    if "test_runner" in metafunc.fixturenames:
        metafunc.definition.add_marker(pytest.mark.parametrize("test_runner", FLOWS.values(), indirect=True, ids=str))
