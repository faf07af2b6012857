"""The records that a report holds."""

import enum
import math
import operator
from dataclasses import dataclass, field
from typing import Annotated, Literal

import pydantic

FEWEST_SAMPLES = 8  # needed for a confidence interval, and for any verdict but "unverified" or "poor"

_NOTABLE = 1.0  # decibels
_FAIR_BY_SQNR = 20.0  # decibels; reports of format 2 hold no other figure
_LEADING_FIGURES = 2  # a summary shows this many of an output's figures even if they are sound

# Such a field is left out of the JSON while it is empty, so an older report is written back as it was read.
UNLESS_EMPTY = pydantic.Field(exclude_if=lambda value: value is None or value is False or value in ("", ()))


class Standing(enum.StrEnum):
    """The grade of a result, from worst to best."""

    WRONG = "wrong"  # the program departs from its graph, or the backend refuses the graph
    POOR = "poor"  # an output is far from the float model's
    UNVERIFIED = "unverified"  # the samples are too few or not independent, or the program was not run
    UNMEASURED = "unmeasured"  # there was no comparison with the float model
    FAIR = "fair"  # no output is poor, but one is noisy enough to cost accuracy
    SOUND = "sound"

    @property
    def rank(self) -> int:
        """The standing's place in the order, from 0 for the worst."""
        return list(Standing).index(self)


class Source(enum.StrEnum):
    """Where the samples of a measurement come from."""

    HELD_OUT = "held-out"  # calibration samples that set no range and chose no step
    CALIBRATION = "calibration"  # there were too few to hold any out
    GIVEN = "given"  # the user's test data


@dataclass(frozen=True)
class Run:
    """What was quantized, and how. `samples` counts along the first axis of the batches. `versions` is by package."""

    model: str
    batches: int
    samples: int
    effort: str
    seed: int
    versions: dict[str, str]

    def __str__(self) -> str:
        data = f", {self.samples} samples in {self.batches} batches, effort {self.effort}, seed {self.seed}"
        return self.model + data if self.batches else self.model


@dataclass(frozen=True)
class Suggestion:
    """A setting to try, as an argument of `quantize` and as lines of a recipe. `reason` says what to expect of it."""

    reason: str
    python: str
    recipe: str


@dataclass(frozen=True)
class IntegerPort:
    """An input or output that a program holds as codes. `position` counts the flat inputs, or the flat outputs."""

    side: Literal["input", "output"]
    position: int
    dtype: str
    scale: float
    zero_point: int

    def __str__(self) -> str:
        return f"{self.side} {self.position}: {self.dtype}, scale {self.scale:.9g}, zero point {self.zero_point}"


@dataclass(frozen=True)
class TimeShare:
    """The time that all `count` ops of one name take together. `module` is where the longest of them stands."""

    name: str
    kernel: str
    count: int
    milliseconds: float
    module: str

    @property
    def family(self) -> str:
        """The name without the types, by which an integer op and its float counterpart are matched."""
        return self.name.partition(" (")[0].removeprefix("QLinear")

    def __str__(self) -> str:
        where = f" in {self.module!r}" if self.module else ""
        return f"{self.name} x {self.count}{where}, {self.milliseconds:.3g} ms"


@dataclass(frozen=True)
class Speed:
    """The median time of one call on one thread of `cpu`, for a program and perhaps for the float model's."""

    cpu: str
    milliseconds: float
    float_milliseconds: float | None
    ops: tuple[TimeShare, ...]
    float_ops: tuple[TimeShare, ...] = ()

    def __str__(self) -> str:
        text = f"{self.milliseconds:.3g} ms on one thread of {self.cpu}"
        if self.float_milliseconds is None:
            return text
        ratio = self.float_milliseconds / self.milliseconds
        return f"{text}, {ratio:.2f} times as fast as the float program's {self.float_milliseconds:.3g} ms"


@dataclass(frozen=True)
class Lowered:
    """A compiled program. It is `verified` if it was run and compared with its graph, whatever the outcome.

    `tried_on` names the input of that run. `fallbacks` counts the ops outside the backend by operator. `costs` are the
    backend's own estimates, by their unit. `integer_ports` are the tensors that `integer_io` has made integers.
    `speed` is measured on request.
    """

    delegates: int
    fallbacks: dict[str, int]
    verified: bool
    costs: dict[str, int] = field(default_factory=dict)
    tried_on: Annotated[str, UNLESS_EMPTY] = ""
    speed: Annotated[Speed | None, UNLESS_EMPTY] = None
    integer_ports: Annotated[tuple[IntegerPort, ...], UNLESS_EMPTY] = ()


@dataclass(frozen=True)
class Figure:
    """One measure of an output against the float model's, with its 95% confidence interval from `low` to `high`.

    A share, whose `unit` is "%", is stored between 0 and 1. `part` names the column or class that it is of.
    """

    name: str
    value: float
    low: float
    high: float
    unit: str
    standing: Standing
    part: Annotated[str, UNLESS_EMPTY] = ""

    @property
    def sqnr(self) -> float | None:
        """The figure in decibels, if it is an SQNR or an explained variance."""
        if self.name == "explained variance":
            return -10 * math.log10(1 - self.value) if self.value < 1 else math.inf
        return self.value if self.unit == "dB" else None

    def __str__(self) -> str:
        if self.unit == "dB" and self.value == math.inf:
            return "exact"
        value, low, high = map(self._formatted, (self.value, self.low, self.high))
        unit = {"%": "%", "dB": " dB"}.get(self.unit, "")
        interval = f" ({low} to {high})" if math.isfinite(self.high - self.low) and low != high else ""
        return f"{self.name} {value}{unit}{interval} {self.part}".rstrip()

    def _formatted(self, number: float) -> str:
        if self.unit == "%":
            return f"{100 * number:.2f}" if 0.99 < number < 1 else f"{100 * number:.1f}".removesuffix(".0")
        if self.unit == "dB":
            return f"{number:.1f}"
        return f"{number:.2g}" if abs(number) < 0.1 else f"{number:.4g}"


@dataclass(frozen=True)
class Output:
    """One of the model's outputs against the float model's.

    `task` says what the output was taken for, and `figures` are the measures of that task. The worst of them gives
    the output's `standing`. `sqnr` is in decibels; for integers it is the ratio of all values to those that differ.
    `part` describes the column or part that has a lower SQNR than the whole, and `part_sqnr` is that SQNR.
    """

    name: str
    sqnr: float
    poor: bool
    part: str
    part_sqnr: float
    task: Annotated[str, UNLESS_EMPTY] = ""
    figures: Annotated[tuple[Figure, ...], UNLESS_EMPTY] = ()

    @property
    def standing(self) -> Standing:
        """The worst standing among its figures. An output that held nothing to compare is unverified."""
        if self.task:
            return min(
                (figure.standing for figure in self.figures),
                key=lambda standing: standing.rank,
                default=Standing.UNVERIFIED,
            )
        return Standing.POOR if self.poor else Standing.FAIR if self.sqnr < _FAIR_BY_SQNR else Standing.SOUND

    @property
    def is_state(self) -> bool:
        """Whether it only carries state to the next call, as a KV cache does."""
        return self.task == "state"

    @property
    def level(self) -> str:
        """The output's leading figures and any others that are not sound, as text."""
        if self.task:
            others = [figure for figure in self.figures[_LEADING_FIGURES:] if figure.standing is not Standing.SOUND]
            if self.sqnr == math.inf and self.standing is Standing.SOUND and self.task != "selection":
                return "exact"
            return ", ".join(map(str, (*self.figures[:_LEADING_FIGURES], *others))) or "nothing to compare"
        whole = "exact" if self.sqnr == math.inf else f"{self.sqnr:.1f} dB"
        is_notable = self.part and self.sqnr - self.part_sqnr > _NOTABLE
        return f"{whole}, but {self.part_sqnr:.1f} dB {self.part}" if is_notable else whole

    @property
    def deciding_figure(self) -> str:
        """The first figure that has the output's own standing, as text."""
        return next((str(figure) for figure in self.figures if figure.standing is self.standing), self.level)

    def urgency(self) -> tuple[int, bool, float]:
        """Return a key that sorts the worst output first, and a cache after its equals."""
        return self.standing.rank, self.is_state, self.part_sqnr

    def __str__(self) -> str:
        return f"{self.name} {self.level}" + (" (poor)" if self.poor else "")


@dataclass(frozen=True)
class Evidence:
    """The basis of a report's figures: the number of distinct `samples`, and their `source`.

    They are `of_program` if a compiled program gave them, and otherwise of the converted graph. If the result was
    `recalibrated`, its ranges were set again on all samples after it was judged. A run that `was_cut_short` reached its
    time limit.
    """

    samples: int
    source: Source
    of_program: bool = False
    recalibrated: bool = False
    was_cut_short: bool = False

    def __str__(self) -> str:
        subject = "The program" if self.of_program else "The graph"
        kind = {Source.HELD_OUT: "held-out", Source.CALIBRATION: "calibration", Source.GIVEN: "of your"}[self.source]
        text = f"{subject} was judged on {self.samples} {kind} sample"
        if self.samples != 1 or self.source is Source.GIVEN:
            text += "s"
        if self.was_cut_short:
            text += ", as many as the time limit allowed"
        text += ". Brackets hold 95% confidence intervals."
        if self.recalibrated:
            text += " The shipped ranges use all samples; the graph was judged before the held-out ones were added."
        return text


@dataclass(frozen=True)
class Measurement:
    """The outputs of a graph or a program against the float model's."""

    outputs: tuple[Output, ...]
    evidence: Evidence | None


@dataclass(frozen=True)
class Score:
    """What the user's own `metric` gives for the float model and for the quantized one."""

    float_model: float
    quantized: float

    def __str__(self) -> str:
        return f"{self.quantized:.6g}, and {self.float_model:.6g} for the float model"


@dataclass(frozen=True)
class StepResult:
    """The outcome of one step. `before` and `after` are the outputs' SQNR in decibels, on validation batches.

    Where those outputs hold few values, the figures also cover the inputs of the last two layers.
    A step that was not `kept` has left no trace. `detail` says what it changed, or why it had nothing to do.
    """

    name: str
    kept: bool
    before: float
    after: float
    seconds: float
    detail: str

    @property
    def gain(self) -> float:
        """The change of the SQNR, in decibels."""
        return 0.0 if self.after == self.before else self.after - self.before

    def __str__(self) -> str:
        verdict = "kept" if self.kept else "dropped" if self.gain else "idle"
        return f"{self.name:<16} {verdict:<8}{self.gain:+6.2f} dB {self.seconds:6.1f} s  {self.detail}"


@dataclass(frozen=True)
class Spread:
    """The distribution of a tensor's values, and the `range` that was chosen for it.

    `counts` is a histogram with equal bins from `low` to `high`, or empty if none is known.
    """

    low: float
    high: float
    range: tuple[float, float]
    counts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Op:
    """One operator. `formats` is by port, and empty for a float op. `reason` explains float or unrequested formats.

    `rule` is the backend op, and `setting` what chose the scheme. `decibels` is the SQNR of its result in the quantized
    model, which includes the errors of all ops before it. `share` estimates the part of the outputs' error that its own
    rounding causes. `portable` counts the ops that it will leave outside XNNPACK, on ExecuTorch's own kernels.
    """

    node: str
    module: str
    op: str
    rule: str
    setting: str
    formats: dict[str, str]
    reason: str
    on_cpu: bool
    spread: Spread | None = None
    decibels: float | None = None
    share: Annotated[float | None, UNLESS_EMPTY] = None
    portable: Annotated[int | bool, pydantic.Field(exclude_if=operator.not_)] = 0  # format 2 has a flag


@dataclass(frozen=True)
class Constant:
    """A stored tensor. `bytes` include its scales. One that is stored in several formats has an entry for each."""

    name: str
    shape: tuple[int, ...]
    format: str
    bytes: int


@dataclass(frozen=True)
class Requantization:
    """A tensor that one reader gets in another encoding than it was made in."""

    tensor: str
    reader: str
    made: str
    read: str
