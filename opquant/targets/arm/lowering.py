"""Lowering through ExecuTorch's Arm backend, and Vela for an Ethos-U."""

import contextlib
import csv
import importlib.util
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opquant.backend import (
    Inputs,
    QuantizationError,
    captured_output,
    copy_of,
    edge,
    first_line,
    is_off_chip,
    specialized,
    suggest,
)
from opquant.runtimes import FORWARD, Lowering, Packaging, Program
from opquant.targets.arm.finishing import finish, is_unfinished
from opquant.targets.arm.memory import with_memory, with_smaller_cache
from opquant.targets.arm.packaging import EthosPackaging, TosaPackaging
from opquant.targets.arm.ports import Ports, make_integer
from opquant.targets.arm.program import ArmProgram, Compiled, Estimate

_PROFILE = "TOSA-1.0+INT+int16"
_TOSA_OPTIONS = ("integer_io", "profile")
_VELA_OPTIONS = ("integer_io", "system_config", "memory_mode", "extra_flags", "config_ini", "max_scratch_size")
_LOG_LINES = 3
_RETRIES = 3  # with a smaller cache; each is a whole lowering
# Where a memory mode puts the weights into SRAM, Vela logs this and then lists them as on-chip flash.
_WEIGHTS_IN_SRAM = "Changing const_mem_area from Sram"


@dataclass(frozen=True)
class ArmLowering(Lowering):
    """The lowering for TOSA or an Ethos-U.

    `npu` is Vela's name for the NPU, such as "ethos-u55-128". If it is `None`, the delegates hold TOSA.
    """

    writes_pte = True

    npu: str | None

    @property
    def command_options(self) -> tuple[str, ...]:
        return ("integer_io", "memory_mode", "system_config") if self.npu else ("integer_io",)

    def check_options(self, options: Mapping[str, Any]) -> None:
        known = _VELA_OPTIONS if self.npu else _TOSA_OPTIONS
        if "dynamic_shapes" in options:
            raise QuantizationError(
                f"A program for {self._name} has fixed sizes. Lower once for each size that you need."
            )
        for name in options.keys() - known:
            raise QuantizationError(f"Lowering for {self._name} has no option {name!r}. {suggest(name, known)}")
        if options.get("integer_io", False) not in (False, True):
            raise QuantizationError(f"For {self._name}, integer_io is True or False, not {options['integer_io']!r}.")
        self._require_toolchain()
        if self.npu:
            with_memory(self.npu, options)

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Lower `module` to a program.

        Options other than `integer_io` go to `EthosUCompileSpec`, or for TOSA, `profile` goes to `TosaCompileSpec`.
        """
        options = dict(options)
        constants = options.pop("constant_methods", None)
        self.check_options(options)
        integer_io = options.pop("integer_io", False)
        options = with_memory(self.npu, options) if self.npu else options
        for _ in range(_RETRIES):
            try:
                return self._lower(module, example, options, constants, integer_io)
            except QuantizationError as error:
                if (smaller := with_smaller_cache(options, str(error.__cause__))) is None:
                    raise
                options = smaller
        return self._lower(module, example, options, constants, integer_io)

    def _lower(
        self, module: GraphModule, example: Inputs, options: Mapping[str, Any], constants: Any, integer_io: bool
    ) -> Program:
        exported, inputs, names = _exported(module, example)
        with (
            warnings.catch_warnings(action="ignore"),
            edge.keeping_logging(),
            _without_logging(),
            captured_output(),
            contextlib.redirect_stdout(io.StringIO()) as log,
            tempfile.TemporaryDirectory(prefix="opquant-arm-") as folder,
        ):
            import executorch.kernels.quantized  # noqa: F401  (for q and dq outside the delegate)
            from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge_transform_and_lower

            try:
                partitioner, config = (
                    self._partitioner(options, _without_spaces(folder) if self.npu else Path(folder)),
                    EdgeCompileConfig(_check_ir_validity=False),
                )
                lowered = to_edge_transform_and_lower(
                    exported, partitioner=[partitioner], constant_methods=constants, compile_config=config
                )
                program, ports = lowered.exported_program(), Ports()
                in_sram = _WEIGHTS_IN_SRAM in log.getvalue()
                compiled = {name: self._compiled(delegate, in_sram) for name, delegate in _delegates(program)}
                if integer_io:
                    ports = make_integer(program)
                    lowered = EdgeProgramManager({FORWARD: program}, _with_encodings(constants or {}, ports), config)
                return ArmProgram(lowered, compiled, inputs, names, ports)
            except QuantizationError:
                raise
            except (Exception, SystemExit) as error:  # Vela answers a bad flag by exiting
                complaints = [
                    line.strip() for line in log.getvalue().splitlines() if "rror" in line or "Warning" in line
                ]
                cause = " ".join(complaints[:_LOG_LINES]).rstrip(".") or _cause(error)
                raise QuantizationError(
                    f"Lowering for {self._name} failed: {cause}. Check the options, opquant.validate and the "
                    "quantizer's diagnostics, and leave the op concerned in float."
                ) from error

    def packaging(self, options: Mapping[str, Any]) -> Packaging:
        return EthosPackaging(self.npu, options) if self.npu else TosaPackaging()

    def hand_over(self, module: GraphModule, example: Inputs) -> tuple[ExportedProgram, set[str]]:
        return _exported(module, example)[0], set()

    @property
    def _name(self) -> str:
        return self.npu or "TOSA"

    def _require_toolchain(self) -> None:
        packages = {"tosa_serializer": "tosa-tools", **({"ethosu": "ethos-u-vela"} if self.npu else {})}
        for module, package in packages.items():
            if importlib.util.find_spec(module) is None:
                raise QuantizationError(
                    f"Lowering for {self._name} needs the package {package}, which is missing. "
                    "Install the extra opquant[arm]: in a checkout, pip install '.[arm]'."
                )

    def _partitioner(self, options: Mapping[str, Any], folder: Path) -> Any:
        from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
        from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
        from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
        from executorch.exir.backend.partitioner import Partitioner

        checks = [_OnChip()]
        if self.npu is None:
            return TOSAPartitioner(TosaCompileSpec(options.get("profile", _PROFILE)), checks)

        def stock(files: Path) -> Any:
            return EthosUPartitioner(
                EthosUCompileSpec(self.npu, **options).dump_intermediate_artifacts_to(str(files)), checks
            )

        class WithFolders(Partitioner):
            """A partitioner that gives each delegate a folder of its own, since Vela's files have fixed names."""

            def __init__(self) -> None:
                super().__init__()
                self._inner = stock(folder)

            def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
                return self._inner.transform_for_pre_decomposition(program)

            def ops_to_not_decompose(self, program: ExportedProgram) -> Any:
                return self._inner.ops_to_not_decompose(program)

            def partition(self, program: ExportedProgram) -> Any:
                result = self._inner.partition(program)
                return replace(
                    result, partition_tags={tag: stock(folder / tag).delegation_spec for tag in result.partition_tags}
                )

        return WithFolders()

    def _compiled(self, delegate: Any, weights_in_sram: bool) -> Compiled:
        if self.npu is None:
            return Compiled(delegate.processed_bytes)
        (spec,) = (entry for entry in delegate.compile_specs if entry.key == "debug_artifact_path")
        delegate.compile_specs.remove(spec)  # or the file would hold the temporary folder's name
        folder = Path(spec.value.decode())
        (summary,) = folder.glob("output/*summary*.csv")
        (figures,) = csv.DictReader(summary.read_text(encoding="utf-8").splitlines())
        scratch, weights = (round(float(figures[f"{area}_memory_used"]) * 1024) for area in ("sram", "on_chip_flash"))
        estimate = Estimate(
            system_config=figures["system_config"],
            memory_mode=figures["memory_mode"],
            cycles=round(float(figures["cycles_total"])),
            scratch_bytes=scratch,
            weight_bytes=weights if weights_in_sram else 0,
        )
        return Compiled((folder / "out.tosa").read_bytes(), estimate)


class _OnChip:
    """A partitioner check that refuses the ops that must stay on the CPU.

    An integer op would otherwise be delegated, since it needs no mark.
    """

    def is_node_supported(self, submodules: Mapping[str, torch.nn.Module], node: Node) -> bool:
        return not is_off_chip(node)


@contextlib.contextmanager
def _without_logging() -> Iterator[None]:
    """Silence log messages up to warnings, since Arm's passes log their routine work as warnings."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled)


def _without_spaces(folder: str) -> Path:
    """Return a path to `folder` without spaces, since ExecuTorch splits Vela's arguments at each.

    On Windows the temporary folder lies in the user's own, whose name often has one. So does the working folder.
    """
    with contextlib.suppress(ValueError):  # for a folder on another drive
        folder = os.path.relpath(folder) if " " in folder else folder
    if " " in folder:
        raise QuantizationError(
            f"Vela cannot work in the temporary folder {tempfile.gettempdir()}. Name a folder without spaces in the "
            "environment variable TMPDIR."
        )
    return Path(folder)


def _exported(module: GraphModule, example: Inputs) -> tuple[ExportedProgram, Inputs, list[str]]:
    dense = example.map(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format))
    exported, inputs, names = specialized(module, dense, None)
    if any(map(is_unfinished, exported.graph.nodes)):
        finish(fixed := copy_of(exported.module()))
        exported = torch.export.export(fixed, inputs.args)
    return exported, inputs, names


def _with_encodings(constants: Mapping[str, Any], ports: Ports) -> dict[str, Any]:
    """Return the user's constant methods, and those that state the encodings of `ports`."""
    own = ports.constant_methods()
    for name in sorted(own.keys() & constants.keys()):
        raise QuantizationError(f"With integer_io, the constant method {name!r} states an encoding. Rename yours.")
    return {**constants, **own}


def _delegates(program: ExportedProgram) -> list[tuple[str, Any]]:
    names = [str(node.args[0].target) for node in program.graph.nodes if edge.is_delegate(node)]
    return [(name, getattr(program.graph_module, name)) for name in names]


def _cause(error: BaseException) -> str:
    """Describe the innermost cause of `error`. The pass manager wraps each error in one that only names the pass."""
    while error.__cause__ is not None:
        error = error.__cause__
    return (
        first_line(error)
        if isinstance(error, Exception)
        else "Vela refused its flags; extra_flags is a list of strings"
    )
