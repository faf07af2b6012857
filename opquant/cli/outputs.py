"""The files that a command writes."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opquant.api import Result
from opquant.api.onnx import export_onnx
from opquant.api.result import state_of
from opquant.api.timing import require_native
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.export import pt2
from opquant.export.folder import MANIFEST
from opquant.quantizer import capture
from opquant.report import Report
from opquant.runtimes.program import as_lowering
from opquant.targets import Target
from opquant.targets.onnx import as_file
from opquant.targets.onnx.lowering import require_extra as require_onnx

FOLDER = ""  # the suffix of a saved result
PROGRAMS = (".pte", ".onnx")
REPORTS = (".html", ".htm", ".json")
_LOWERING_OPTIONS = {"integer_io": "HTP and Arm", "memory_mode": "an Ethos-U", "system_config": "an Ethos-U"}


def require_writable(outputs: Mapping[Path, tuple[str, ...]], inputs: Iterable[Path | None]) -> None:
    """Refuse an output that has a wrong suffix, would overwrite an input, or cannot be written.

    `outputs` maps each path to its allowed suffixes. Call this before the work, so that none is lost to a typo.
    """
    taken = [source.resolve() for source in inputs if source]
    for path, suffixes in outputs.items():
        whole = path.resolve()
        if (suffix := _suffix(path)) not in suffixes:
            folder = ", or be a folder with no dot in its name" if FOLDER in suffixes else ""
            raise QuantizationError(f"{path} must end in {' or '.join(filter(None, suffixes))}{folder}.")
        if whole in taken:
            raise QuantizationError(f"{path} is an input, and would be lost. Name another output.")
        ancestors = (whole, *whole.parents) if suffix == FOLDER else whole.parents
        holder = next(ancestor for ancestor in ancestors if ancestor.exists())
        if (suffix != FOLDER and whole.is_dir()) or not holder.is_dir() or not os.access(holder, os.W_OK):
            raise QuantizationError(f"{path} cannot be written. Name a place in a folder that you may write to.")


def require_forms(paths: Sequence[Path], target: Target) -> None:
    """Raise if `paths` name several programs, or a file type that cannot be written for `target`."""
    programs = [suffix for suffix in map(_suffix, paths) if suffix in PROGRAMS]
    if len(programs) > 1:
        raise QuantizationError("A report is about one program. Save the result, and run opquant lower for the others.")
    if ".onnx" in programs:
        require_onnx()
    if ".pte" in programs and not (target.lowering and as_lowering(target.lowering).writes_pte):
        raise QuantizationError(f"{target.name} has no .pte form. Write a .onnx, or a .pt2 for its own tools.")


def lowering_options(args: Namespace, paths: Sequence[Path], target: Target) -> dict[str, Any]:
    """Return the options of `lower` that the command line sets, or raise if `paths` and `target` do not take them."""
    options = {name: getattr(args, name) for name in _LOWERING_OPTIONS if getattr(args, name) is not None}
    lowering = as_lowering(target.lowering) if target.lowering else None
    for name in options:
        flag = f"--{name.replace('_', '-')}"
        if lowering is None or name not in lowering.command_options:
            raise QuantizationError(f"{flag} is for {_LOWERING_OPTIONS[name]}, not for {target.name}. Leave it out.")
        if ".pte" not in map(_suffix, paths):
            raise QuantizationError(f"{flag} only shapes a .pte file. Write one, or leave it out.")
    if lowering and options:
        lowering.check_options(options)
    return options


def require_timed(paths: Sequence[Path], target: Target) -> None:
    """Raise unless `paths` name a program that can be timed on this machine."""
    if not any(_suffix(path) in PROGRAMS for path in paths):
        raise QuantizationError(f"--profile times a program. Add an output that ends in {' or '.join(PROGRAMS)}.")
    require_native(as_file(target) if ".onnx" in map(_suffix, paths) else target)


def write(result: Result, paths: Sequence[Path], calibration: Sequence[Inputs] = (), **judging: Any) -> Report:
    """Write each file, and return the report with what lowering found. `judging` goes to `Result.lower`.

    The program comes last, so that its failure loses nothing else.
    """
    report, target, strict = result.report, state_of(result).target, result.recipe.strict
    for path in sorted(paths, key=lambda output: _suffix(output) in PROGRAMS):
        if _suffix(path) == ".onnx":
            report = export_onnx(result, None, path, target=target, strict=strict, **judging).report
        elif _suffix(path) == ".pte":
            program = result.lower(**judging)
            program.save(path)
            report = program.report
        elif _suffix(path) == ".pt2":
            pt2.save(capture.exported(result.module, *capture.varying_shapes(result.module, calibration)), path)
        else:
            result.save(path)
    return report


def _suffix(path: Path) -> str:
    return FOLDER if (path / MANIFEST).is_file() else path.suffix.lower()
