"""From a report's findings to one verdict, and to what the user should do next."""

from collections.abc import Sequence
from dataclasses import dataclass

from opquant.core.diagnostics import Diagnostic, Kind
from opquant.report.data import FEWEST_SAMPLES, Evidence, Lowered, Measurement, Output, Source, Standing

_SCORE = "Score the model on your own test data before you ship it; opquant.evaluate does that."
_MORE_DATA = "Calibrate on at least 32 distinct samples in several batches, or run opquant.evaluate on test data."


@dataclass(frozen=True)
class Verdict:
    """The worst that is known of a result, as a word and as a sentence, and what to do about it.

    `outputs` holds the standing of each of the report's outputs by itself.
    """

    standing: Standing
    headline: str
    next_steps: tuple[str, ...]
    outputs: tuple[Standing, ...]


def verdict_on(
    measured: Measurement,
    graph: Measurement | None,
    findings: Sequence[Diagnostic],
    on_cpu: int,
    program: Lowered | None,
) -> Verdict:
    """Return the verdict on a report's measurements and findings. `on_cpu` counts its fallbacks.

    `measured` holds the program's figures if `graph` is given, and otherwise the graph's.
    """
    standing, headline, steps = _worst(measured, graph, findings, program)
    if on_cpu:
        steps.append(f"{on_cpu} op(s) will run on the CPU, which is slow. Each has a finding with its cause.")
    if any(finding.kind is Kind.SLOW for finding in findings):
        steps.append("It is no faster than the float program here. A finding names the ops at fault.")
    is_of_result = measured.evidence is None or measured.evidence.source is not Source.GIVEN
    if program is None and is_of_result and standing in (Standing.FAIR, Standing.SOUND):
        steps.append("Lower it with result.lower(), which judges the program on the same samples.")
    return Verdict(standing, headline, tuple(steps), tuple(output.standing for output in measured.outputs))


def _worst(
    measured: Measurement, graph: Measurement | None, findings: Sequence[Diagnostic], program: Lowered | None
) -> tuple[Standing, str, list[str]]:
    def advice(kind: Kind) -> list[str]:
        return [f"{finding.remedy}." for finding in findings if finding.kind is kind][:1]

    if steps := advice(Kind.DEPARTURE):
        return Standing.WRONG, "Do not ship it: the program does not compute what its graph does.", steps
    if steps := advice(Kind.INVALID):
        return Standing.WRONG, "Do not ship it: the backend does not accept all of it.", steps
    if not measured.outputs:
        return _unmeasured(program)

    evidence, outputs = measured.evidence, list(measured.outputs)
    if graph is not None:
        # The program may have run on fewer samples, or on some that helped to set its ranges. Only the user's own test
        # data can settle what the graph's samples left open.
        is_settled = evidence is not None and evidence.source is Source.GIVEN
        outputs += [output for output in graph.outputs if not (is_settled and output.standing is Standing.UNVERIFIED)]
    worst = min(outputs, key=Output.urgency)
    whose = "the" if worst in measured.outputs else "the graph's"
    named = f"{whose} output {worst.name!r}, with {worst.deciding_figure},"
    if worst.standing is Standing.POOR:
        steps = [*advice(Kind.ACCURACY), "Run diagnose, which ranks the layers by the error that they cause."]
        return Standing.POOR, f"Do not ship it: {named} is far from the float model's.", steps
    if reasons := [finding.reason for finding in findings if finding.kind is Kind.ACCURACY]:
        return Standing.POOR, f"Do not ship it: {reasons[0]}.", advice(Kind.ACCURACY)
    if doubt := _doubt(evidence, worst):
        return Standing.UNVERIFIED, doubt[0], [doubt[1]]
    if program and not program.verified and not (evidence and evidence.of_program):
        steps = ["Compare the program's outputs on a device with those of the converted graph."]
        return Standing.UNVERIFIED, "The graph is close to the float model, but the program was not run.", steps

    steps = [] if evidence is not None and evidence.source is Source.GIVEN else [_SCORE]
    checked = ""
    if program and program.tried_on and not (evidence and evidence.of_program):
        checked = f", and the program agrees with its graph on {program.tried_on}"
    if worst.standing is Standing.FAIR:
        return Standing.FAIR, f"Check it before you ship it: {named} may cost some accuracy{checked}.", steps
    subject = " of the program" if evidence and evidence.of_program else ""
    return Standing.SOUND, f"Every output{subject} is close to the float model's{checked}.", steps


def _unmeasured(program: Lowered | None) -> tuple[Standing, str, list[str]]:
    if program is None:
        return Standing.UNMEASURED, "Its accuracy was not measured.", ["Run quantize, which measures it on your data."]
    known = f"agrees with its graph on {program.tried_on}, but was" if program.verified else "was not run, and so was"
    steps = ["Lower it with result.lower(), or run opquant.evaluate with the float model and test data."]
    return Standing.UNMEASURED, f"The program {known} not compared with the float model.", steps


def _doubt(evidence: Evidence | None, worst: Output) -> tuple[str, str] | None:
    """Return why the figures prove too little, and what to do about that."""
    if evidence is not None and evidence.source is Source.CALIBRATION:
        return "Its accuracy was measured on the calibration data alone.", _MORE_DATA
    is_given = evidence is not None and evidence.source is Source.GIVEN
    more = "Pass more test data." if is_given else "Calibrate on more samples, or run opquant.evaluate on test data."
    if evidence is not None and evidence.was_cut_short:
        more = "Allow more time with time_limit=, or on the command line with --time-limit."
    if evidence is not None and evidence.samples < FEWEST_SAMPLES:
        return f"It was judged on {evidence.samples} distinct sample(s), and a verdict takes {FEWEST_SAMPLES}.", more
    if worst.standing is not Standing.UNVERIFIED:
        return None
    if not worst.figures:
        return (
            f"The float model's output {worst.name!r} holds nothing to compare: it is empty or not finite.",
            "Check the model and its data.",
        )
    return f"The samples leave open whether the output {worst.name!r}, with {worst.deciding_figure}, is poor.", more
