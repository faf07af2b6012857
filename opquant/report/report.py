"""The report, and its files."""

import collections
import html
import importlib.resources
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import pydantic

from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.documents import validated
from opquant.core.errors import QuantizationError
from opquant.core.files import read_bytes, write_atomically
from opquant.report.data import (
    UNLESS_EMPTY,
    Constant,
    Evidence,
    IntegerPort,
    Lowered,
    Measurement,
    Op,
    Output,
    Requantization,
    Run,
    Score,
    Source,
    Standing,
    StepResult,
    Suggestion,
)
from opquant.report.summary import shown_on_page, summary
from opquant.report.verdict import Verdict, verdict_on
from opquant.runtimes.lowered import checks_of
from opquant.runtimes.program import costs_of

FORMAT_VERSION = 3
_MOST_BYTES = 2**30
_WORST_FIRST = (
    Kind.DEPARTURE,
    Kind.ACCURACY,
    Kind.INVALID,
    Kind.SLOW,
    Kind.FALLBACK,
    Kind.CHANGED,
    Kind.RANGE,
    Kind.NOTE,
)
_NONE_YET = Verdict(Standing.UNMEASURED, "", (), ())


@pydantic.with_config(ser_json_inf_nan="strings", extra="forbid")
@dataclass(frozen=True)
class Report:
    """The report of a quantized model. It prints as a summary, and shows as a page in a notebook.

    `float_bytes` and `quantized_bytes` are the sizes of the constants.

    `outputs` holds each output against the float model's, and `evidence` says on which samples. They are the
    program's if it was measured, and `graph` then holds the converted graph's. `held_out` is false if the samples had
    also served to calibrate. `score` is what the `metric` of `evaluate` gave. `objective` says by which loss the steps
    were judged, and why. `constants` has the largest first, and `suggestions` are settings for a more accurate result.
    The `verdict` follows from the other fields: it says whether the result can be shipped, and what to do next.
    """

    target: str
    scheme: str
    float_bytes: int
    quantized_bytes: int
    diagnostics: tuple[Diagnostic, ...]
    ops: tuple[Op, ...]
    requantizations: tuple[Requantization, ...]
    steps: tuple[StepResult, ...] = ()
    format_version: int = FORMAT_VERSION
    outputs: tuple[Output, ...] = ()
    held_out: bool = True
    objective: Annotated[str, UNLESS_EMPTY] = ""
    constants: Annotated[tuple[Constant, ...], UNLESS_EMPTY] = ()
    run: Annotated[Run | None, UNLESS_EMPTY] = None
    suggestions: Annotated[tuple[Suggestion, ...], UNLESS_EMPTY] = ()
    program: Annotated[Lowered | None, UNLESS_EMPTY] = None
    evidence: Annotated[Evidence | None, UNLESS_EMPTY] = None
    graph: Annotated[Measurement | None, UNLESS_EMPTY] = None
    score: Annotated[Score | None, UNLESS_EMPTY] = None
    verdict: Verdict = _NONE_YET

    def __post_init__(self) -> None:
        ordered = sorted(dict.fromkeys(self.diagnostics), key=lambda finding: _WORST_FIRST.index(finding.kind))
        object.__setattr__(self, "diagnostics", tuple(ordered))
        if self.format_version == FORMAT_VERSION or self.verdict == _NONE_YET:  # an older one keeps what it recorded
            verdict = verdict_on(self._measurement, self.graph, ordered, len(self.fallbacks), self.program)
            object.__setattr__(self, "verdict", verdict)

    @classmethod
    def blank(cls, target: str) -> "Report":
        """Return a report that knows nothing of how its model was quantized."""
        return cls(target, "", 0, 0, (), (), ())

    @property
    def _measurement(self) -> Measurement:
        is_unsaid = self.evidence is None and not self.held_out  # in a report of format 2
        return Measurement(self.outputs, Evidence(0, Source.CALIBRATION) if is_unsaid else self.evidence)

    @property
    def fallbacks(self) -> list[Op]:
        """The ops that are expected on the CPU, outside the backend."""
        return [op for op in self.ops if op.on_cpu]

    def with_program(self, program: Any) -> "Report":
        """Return this report with what lowering found: the program's diagnostics, figures, CPU ops and costs."""
        fallbacks = collections.Counter(fallback.op for fallback in program.fallbacks)
        checks, costs = checks_of(program), dict(costs_of(program))
        tried_on = checks.tried_on if checks.verified else ""
        counts, ports = dict(fallbacks.most_common()), _integer_ports(program)
        lowered = Lowered(program.delegates, counts, checks.verified, costs, tried_on, checks.speed, ports)
        own = (finding for finding in getattr(program, "diagnostics", ()) if isinstance(finding, Diagnostic))
        findings = (*own, *self.diagnostics)
        report = replace(self, diagnostics=findings, program=lowered, format_version=FORMAT_VERSION)
        return report if checks.measurement is None else report.with_measurement(checks.measurement)

    def with_measurement(self, measurement: Measurement) -> "Report":
        """Return this report with other figures. A program's are put before the graph's, which stay in `graph`."""
        evidence, graph = measurement.evidence, self.graph
        if evidence is not None and evidence.of_program and graph is None and self.outputs:
            graph = self._measurement
        held_out = evidence is None or evidence.source is not Source.CALIBRATION
        return replace(self, outputs=measurement.outputs, evidence=evidence, graph=graph, held_out=held_out)

    def to_json(self) -> str:
        absent = {"outputs", "held_out"} if self.format_version == 1 else set()
        absent |= set() if self.run else {"verdict"}
        return _ADAPTER.dump_json(self, indent=1, exclude=absent).decode()

    def to_html(self) -> str:
        """Return the report as one HTML page that needs no other file."""
        page = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        data = json.dumps(json.loads(_ADAPTER.dump_json(self)) | {"shown": shown_on_page(self)})
        return page.replace("REPORT_JSON", data.replace("<", "\\u003c"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report atomically, as JSON or HTML according to the suffix of `path`."""
        views = {".json": self.to_json, ".html": self.to_html, ".htm": self.to_html}
        if (view := views.get(Path(path).suffix.lower())) is None:
            raise QuantizationError(f"A report is saved as .json or .html, and {str(path)!r} is neither.")
        write_atomically(path, view().encode())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Report":
        """Read what `save` wrote as JSON."""
        return validated(_ADAPTER, read_bytes(path, _MOST_BYTES), "json", FORMAT_VERSION, f"The report {str(path)!r}")

    def __str__(self) -> str:
        return "\n".join(summary(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width:100%;height:720px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'


_ADAPTER = pydantic.TypeAdapter(Report)


def _integer_ports(program: Any) -> tuple[IntegerPort, ...]:
    return tuple(
        IntegerPort(side, position, str(encoding.format), float(encoding.scale), int(encoding.zero_point))
        for side in ("input", "output")
        for position, encoding in enumerate(getattr(program, f"{side}_encodings", ()))
        if encoding is not None
    )
