"""The files that a command writes."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opquant.api import Result
from opquant.api.result import state_of
from opquant.api.timing import require_native
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.export import pt2
from opquant.export.folder import MANIFEST
from opquant.quantizer import capture
from opquant.runtimes.lowered import LoweredProgram
from opquant.runtimes.program import as_lowering
from opquant.runtimes.pte_packaging import packaging_of
from opquant.targets import Target
from opquant.targets.onnx import as_file
from opquant.targets.onnx.lowering import require_extra as require_onnx

FOLDER = ""  # the suffix of a saved result
PROGRAMS = (".pte", ".tflite", ".onnx")
REPORTS = (".html", ".htm", ".json")
_LOWERING_OPTIONS = {
    "integer_io": "HTP, Arm and LiteRT",
    "channels_last": "LiteRT",
    "memory_mode": "an Ethos-U",
    "system_config": "an Ethos-U",
}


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
        if (suffix != FOLDER and whole.is_dir()) or not can_write_in(whole if suffix == FOLDER else whole.parent):
            raise QuantizationError(f"{path} cannot be written. Name a place in a folder that you may write to.")


def can_write_in(folder: Path) -> bool:
    """Tell whether files can be written in the absolute `folder`, which is made first if it is missing."""
    holder = next(ancestor for ancestor in (folder, *folder.parents) if ancestor.exists())
    return holder.is_dir() and os.access(holder, os.W_OK)


def require_forms(paths: Sequence[Path], target: Target) -> None:
    """Raise if `paths` name several programs, or a file type that cannot be written for `target`."""
    programs = [suffix for suffix in map(_suffix, paths) if suffix in PROGRAMS]
    if len(programs) > 1:
        raise QuantizationError("A report is about one program. Save the result, and run opquant lower for the others.")
    if ".onnx" in programs:
        require_onnx()
    elif programs and programs[0] != (own := _own_suffix(target)):
        forms = f"a {own}, a .onnx" if own else "a .onnx"
        raise QuantizationError(f"{target.name} has no {programs[0]} form. Write {forms}, or a .pt2 for its own tools.")


def _own_suffix(target: Target) -> str | None:
    """Return the suffix of the target's own program, if the command line can write that."""
    packaging = packaging_of(target.lowering, {})
    return packaging.suffix if packaging and packaging.suffix in PROGRAMS and packaging.suffix != ".onnx" else None


def lowered_for(paths: Sequence[Path], target: Target) -> Target:
    """Return the target whose lowering makes the program among `paths`, or else the target's own program."""
    return as_file(target) if ".onnx" in map(_suffix, paths) else target


def has_program(args: Namespace, paths: Sequence[Path]) -> bool:
    """Tell whether the command compiles a program, for one of `paths` or for a bundle."""
    return args.bundle is not None or any(_suffix(path) in PROGRAMS for path in paths)


def lowering_options(args: Namespace, paths: Sequence[Path], target: Target) -> dict[str, Any]:
    """Return the options of `lower` that the command line sets, or raise if `paths` and `target` do not take them."""
    options = {name: getattr(args, name) for name in _LOWERING_OPTIONS if getattr(args, name) is not None}
    lowering = as_lowering(target.lowering) if target.lowering else None
    for name in options:
        flag = f"--{name.replace('_', '-')}"
        if lowering is None or name not in lowering.command_options:
            raise QuantizationError(f"{flag} is for {_LOWERING_OPTIONS[name]}, not for {target.name}. Leave it out.")
        if ".onnx" in map(_suffix, paths) or not has_program(args, paths):
            raise QuantizationError(f"{flag} only shapes a {_own_suffix(target)} file. Write one, or leave it out.")
    if lowering and has_program(args, paths) and ".onnx" not in map(_suffix, paths):
        lowering.check_options(options)
    return options


def require_timed(args: Namespace, paths: Sequence[Path], target: Target) -> None:
    """Raise unless `paths` name a program that can be timed on this machine."""
    if not has_program(args, paths):
        raise QuantizationError(f"--profile times a program. Add an output that ends in {' or '.join(PROGRAMS)}.")
    require_native(lowered_for(paths, target))


def write(
    result: Result,
    paths: Sequence[Path],
    lowers: bool,
    calibration: Sequence[Inputs] = (),
    bundled: Path | None = None,
    **judging: Any,
) -> LoweredProgram | None:
    """Write each file, and return the program if the command `lowers`. `judging` goes to `Result.lower`.

    The program comes last, so that its failure loses nothing else. The file `bundled` is left to the bundle.
    """
    for path in paths:
        if _suffix(path) == ".pt2":
            pt2.save(capture.exported(result.module, *capture.varying_shapes(result.module, calibration)), path)
        elif _suffix(path) not in PROGRAMS:
            result.save(path)
    if not lowers:
        return None
    if ".onnx" in map(_suffix, paths):
        judging["target"] = lowered_for(paths, state_of(result).target)
    program = result.lower(**judging)
    for path in paths:
        if _suffix(path) in PROGRAMS and path.resolve() != bundled:
            program.save(path)
    return program


def _suffix(path: Path) -> str:
    return FOLDER if (path / MANIFEST).is_file() else path.suffix.lower()
