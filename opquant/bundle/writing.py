"""Writing a bundle for any program whose lowering has a `Packaging`."""

import importlib.metadata
import importlib.resources
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opquant.bundle import folder as folders
from opquant.bundle import manifest, ports, readme
from opquant.core.errors import QuantizationError
from opquant.core.files import checksum, without_paths
from opquant.core.turns import taking_turns
from opquant.report import Report
from opquant.runtimes import Method, Packaging, ReferenceText
from opquant.runtimes.lowered import checks_of
from opquant.runtimes.packaging import CHECKER
from opquant.runtimes.pte_packaging import packaging_of
from opquant.targets import Target


@dataclass(frozen=True)
class Context:
    """What a bundle says of a model beyond its program.

    Attributes:
        files: the further files of the bundle, by their paths in it.
        axes: the names of the axes of inputs and outputs, by the ports' names.
        renamed: names the results of a method whose graph only numbers them.
    """

    preprocessing: manifest.Preprocessing | None = None
    tokenizer: manifest.Tokenizer | None = None
    labels: list[str] | None = None
    similarity: dict[str, float] | None = None
    language: manifest.Language | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    renamed: ports.Renaming | None = None


def program_name(target: Target) -> str:
    """Return the name of the program's file in a bundle for `target`, or raise if it can have no bundle."""
    return f"model{_packaging(target, {}).suffix}"


def companion_names(target: Target) -> list[str]:
    """Return the names of the files and folders that a bundle for `target` may hold for its check on a device."""
    return [path.as_posix() for path in _packaging(target, {}).companions(Path(program_name(target)))]


@taking_turns()
def write(
    folder: Path,
    program: Any,
    methods: Mapping[str, Method],
    target: Target,
    context: Context,
    replaceable: Collection[Path] = (),
) -> None:
    """Write the bundle of a lowered `program`, in the place of an earlier one. Other files in `folder` stay.

    `methods` are the graphs that the program was compiled from. Their examples become the reference inputs, so they
    must hold none of the user's data. The files in `replaceable` may be overwritten.
    """
    packaging, report = _packaging(target, checks_of(program).options), program.report
    with folders.writing(folder, replaceable) as draft:
        program.save(file := draft / program_name(target))
        contents = packaging.contents(file)
        declared = dict.fromkeys(methods) if contents.methods is None else contents.methods
        described = [
            ports.described(
                draft,
                name,
                methods[name],
                getattr(program, "methods", {}).get(name, program),
                slots,
                target.tolerance,
                context.axes,
                context.renamed,
            )
            for name, slots in declared.items()
        ]
        check = packaging.device_check(file, [own.call for own in described], _text(context.language))
        checker = {CHECKER: importlib.resources.files(__package__).joinpath(CHECKER).read_bytes()} if described else {}
        for name, data in {**context.files, **checker}.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        blind = [
            f"The check of {own.method.name} would not notice {' or '.join(own.unnoticed)}."
            for own in described
            if own.unnoticed
        ]
        whole = manifest.Manifest(
            format_version=1,
            opquant=next((own.version for own in importlib.metadata.distributions(name="opquant")), "unknown"),
            model=report.run.model if report.run else "model",
            target=report.target,
            scheme=report.scheme,
            verdict=_verdict(report),
            program=manifest.Program(
                file=file.name,
                format=packaging.format,
                settings=dict(contents.settings or {}),
                constants=dict(contents.constants or {}),
            ),
            libraries=list(contents.libraries),
            methods=[own.method for own in described],
            preprocessing=context.preprocessing,
            tokenizer=context.tokenizer,
            labels=context.labels,
            similarity=context.similarity,
            language=context.language,
            check=manifest.Check(commands=list(check.commands), notes=[*check.notes, *blind]),
            files={},
        )
        (draft / folders.README).write_bytes(readme.text_of(whole).encode())
        files = {name: checksum(draft / name) for name in folders.files_in(draft)}
        (draft / manifest.NAME).write_bytes(whole.model_copy(update={"files": files}).to_json().encode())


def _packaging(target: Target, options: Mapping[str, Any]) -> Packaging:
    if (packaging := packaging_of(target.lowering, options)) is None:
        raise QuantizationError(
            f"{target.name} has no file of its own for a bundle. Add a .onnx output, or leave --bundle out."
        )
    return packaging


def _verdict(report: Report) -> manifest.Verdict:
    return manifest.Verdict(
        standing=report.verdict.standing.value,
        headline=without_paths(report.verdict.headline),
        next_steps=list(map(without_paths, report.verdict.next_steps)),
        outputs={output.name: output.level for output in report.outputs},
        evidence=str(report.evidence) if report.evidence else None,
    )


def _text(language: manifest.Language | None) -> ReferenceText | None:
    own = language and language.reference
    return ReferenceText(own.prompt, own.answer or "", len(own.ids)) if own and own.prompt else None
