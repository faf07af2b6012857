"""A report in a few lines of text, and the same words for its page."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from opquant.core.diagnostics import NOTHING_TO_DO, Diagnostic, departures
from opquant.core.schemes import AUTO
from opquant.report.data import Output, Standing

if TYPE_CHECKING:
    from opquant.report.report import Report

_FINDINGS_SHOWN = 8
_LAYERS_NAMED = 3
_NOTES_SHOWN = 3
_OPS_SHOWN = 5
_OUTPUTS_SHOWN = 3
_OPENINGS = {Standing.WRONG: "WRONG on the backend", Standing.POOR: "POOR"}


def summary(report: "Report") -> Iterator[str]:
    """Yield the lines of the summary: the verdict first, then what was done, and then the findings."""
    if report.outputs:
        yield _opening(report)
    if report.verdict.standing is not Standing.UNMEASURED or report.program:
        yield from _advice(report)
    yield from _basis(report)
    if report.run:
        yield f"Model: {report.run}"
    if report.ops:
        yield from _sizes(report)
    if (program := report.program) is not None:
        outside = ", ".join(f"{op} x {count}" for op, count in program.fallbacks.items()) or "none"
        costs = "".join(f"; {count:,} {unit}" for unit, count in program.costs.items())
        yield f"Program: {program.delegates} delegate(s); ops outside them: {outside}{costs}"
        yield from _integer_ports(report)
        if program.speed:
            yield f"Time: {program.speed}"
            yield from (f"  {share}" for share in program.speed.ops[:_OPS_SHOWN])
    yield from _findings(report)
    if report.objective:
        yield f"Objective: {report.objective}"
    yield from (str(step) for step in report.steps if step.kept or step.gain)


def shown_on_page(report: "Report") -> dict[str, Any]:
    """Return the outputs as the page shows them, so that it has the summary's order and words."""
    of_graph = {output.name: output.level for output in report.graph.outputs} if report.graph else {}

    def row(output: Output) -> dict[str, Any]:
        figures = [(str(figure), figure.standing) for figure in output.figures] or [(output.level, output.standing)]
        return {
            "name": output.name,
            "task": output.task,
            "standing": output.standing,
            "figures": figures,
            "graph": of_graph.get(output.name, ""),
            "sqnr": min(max(output.sqnr, -1e9), 1e9),
            "decibels": "exact" if output.sqnr == math.inf else f"{output.sqnr:.1f}\u00a0dB",
        }

    leading, caches = _by_interest(report)
    return {
        "idle_remedy": NOTHING_TO_DO,
        "evidence": " ".join([*_basis(report), *(f"{line}." for line in _integer_ports(report))]),
        "choices": _choices(report),
        "speed": str(report.program.speed) if report.program and report.program.speed else "",
        "outputs": list(map(row, leading)),
        "caches": list(map(row, caches)),
    }


def _integer_ports(report: "Report") -> Iterator[str]:
    return (f"Integer {port}" for port in (report.program.integer_ports if report.program else ()))


def _by_interest(report: "Report") -> tuple[list[Output], list[Output]]:
    """Return the outputs that matter, worst first, and the caches with which nothing is wrong."""
    ordered = sorted(report.outputs, key=lambda output: (output.is_state, output.urgency()))
    leading = [output for output in ordered if not output.is_state or output.poor]
    return leading, [output for output in ordered if output not in leading]


def _opening(report: "Report") -> str:
    leading, caches = _by_interest(report)
    shown = [output for output in report.outputs if output in leading[:_OUTPUTS_SHOWN]]
    parts = [str(output) for output in sorted(shown, key=lambda output: output.is_state)]
    if len(leading) > len(shown):
        parts.append(f"{len(leading) - len(shown)} more")
    if caches:
        parts.append(f"{len(caches)} that only carry state")
    standing = report.verdict.standing
    word = _OPENINGS.get(standing, standing.capitalize())
    if standing in (Standing.WRONG, Standing.UNVERIFIED):
        word += ". The program" if report.evidence and report.evidence.of_program else ". The graph"
    return f"{word} against float: {'; '.join(parts)}"


def _advice(report: "Report") -> Iterator[str]:
    verdict = report.verdict
    yield verdict.headline
    yield from (f"  - {step}" for step in verdict.next_steps)
    if verdict.standing in (Standing.POOR, Standing.FAIR):
        untried = (
            suggestion for suggestion in report.suggestions if suggestion.python not in " ".join(verdict.next_steps)
        )
        yield from (f"  - Try {suggestion.python}: {suggestion.reason}" for suggestion in untried)


def _basis(report: "Report") -> Iterator[str]:
    if report.evidence:
        yield str(report.evidence)
    if report.program and report.program.tried_on and not (report.evidence and report.evidence.of_program):
        yield f"The program was only compared with its graph, on {report.program.tried_on}."
    if report.score:
        yield f"Your metric gives {report.score}."


def _sizes(report: "Report") -> Iterator[str]:
    quantized, portable = sum(bool(op.formats) for op in report.ops), sum(op.portable for op in report.ops)
    outside = (
        f"{portable} on portable kernels"
        if portable or report.target == "xnnpack"
        else f"{len(report.fallbacks)} on the CPU"
    )
    yield (
        f"{report.target} at {report.scheme}: {quantized} of {len(report.ops)} ops quantized, {outside}, "
        f"{len(report.requantizations)} requantizations"
    )
    if choices := _choices(report):
        yield choices
    largest = "".join(f"; the largest is {constant.name}, {_size(constant.bytes)}" for constant in report.constants[:1])
    yield f"Constants: {_size(report.float_bytes)} in float, {_size(report.quantized_bytes)} now{largest}"


def _choices(report: "Report") -> str:
    """Say which activations the layers got, if that was left to opquant."""
    layers: dict[str, list[str]] = {"static": [], "dynamic": [], "float": []}
    for op in report.ops if report.scheme == AUTO.name else ():
        if op.op.startswith(("linear", "conv")):
            given = op.formats.get("input")
            layers["float" if not given else "dynamic" if "dynamic" in given else "static"].append(op.module or op.node)
    parts = (
        f"{kind} in {', '.join(names) if len(names) <= _LAYERS_NAMED else f'{len(names)} layers'}"
        for kind, names in layers.items()
        if names
    )
    return f"Activations: {chosen}" if (chosen := "; ".join(parts)) else ""


def _findings(report: "Report") -> Iterator[str]:
    """Yield the worst findings. Notes with one remedy share a line, and those with none are only counted."""
    serious, by_remedy = departures(report.diagnostics), dict[str, list[Diagnostic]]()
    yield from (f"{finding.kind:<9}{finding}" for finding in serious[:_FINDINGS_SHOWN])
    if len(serious) > _FINDINGS_SHOWN:
        yield f"... and {len(serious) - _FINDINGS_SHOWN} more, none worse than these"
    for note in report.diagnostics[len(serious) :]:
        by_remedy.setdefault(note.remedy, []).append(note)
    folded = len(by_remedy.pop(NOTHING_TO_DO, []))
    groups = list(by_remedy.values())
    for first, *others in groups[:_NOTES_SHOWN]:
        yield f"{first.kind:<9}{first}" + (f" There are {len(others)} more like it." if others else "")
    if folded := folded + sum(map(len, groups[_NOTES_SHOWN:])):
        yield f"{folded} other note(s) are in the report's diagnostics and on its page"


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
