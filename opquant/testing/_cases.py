"""Conformance cases. Each forces one row of a target's table onto a probe, and checks it against the compiler."""

import contextlib
import copy
import enum
import hashlib
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from opquant import api
from opquant.analysis.metrics import sqnr
from opquant.core.demand import OUTPUT, Demand, Role
from opquant.core.errors import SimulatorError
from opquant.core.graph import is_float, makes_tensors
from opquant.core.schemes import Scheme
from opquant.core.torch_private import pytree
from opquant.planning.choice import choose
from opquant.rewrites.patterns import collapse
from opquant.rules import OpQuantRule
from opquant.runtimes.program import as_lowering
from opquant.targets import Target
from opquant.targets.htp.lowering import HtpLowering
from opquant.testing._probes import Probe, clamps, probes
from opquant.validators import Row, Table
from opquant.validators.plan_checks import shape_violations, version_violations

# How close the simulator must come to the converted graph, by the activations' bits.
FLOORS = {8: 25.0, 16: 40.0, None: 40.0}
_LARGE_BIAS = 1e5  # beyond int32 at the probes' scales, so the largest code is the largest that opquant writes
_FLOAT16_BIAS = 3e4  # a result in the backend's own floating point may end at 65504


class Status(enum.StrEnum):
    MATCHED = "matched"
    COMPILED = "compiled"  # it compiled, but the simulator cannot run it
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str


@dataclass(frozen=True, eq=False)
class Case:
    """One row of a target's table, and the probe to try it on.

    `refusal` is empty if the table accepts `row` for `probe`. Otherwise it says why not, and the case must fail. The
    row must also be right on the `extremes`, which are further probes, each with a description of what it tries.
    """

    target: Target
    row: Row
    probe: Probe
    refusal: str = ""
    extremes: Sequence[tuple[str, Probe]] = ()

    @property
    def bits(self) -> int | None:
        format = self.row.ports["input"].format
        return format.bits if format else None

    @property
    def name(self) -> str:
        return row_name(self.target, self.row) + (f" refused: {self.refusal}" if self.refusal else "")

    @property
    def key(self) -> str:
        """The case's key among saved results. It changes with the row, so a resumed run ignores outdated results."""
        shapes = [tuple(tensor.shape) for tensor in self.probe.inputs]
        described = repr((self.row.ports, self.row.equal, shapes, len(self.extremes)))
        return f"{self.name} #{hashlib.sha256(described.encode()).hexdigest()[:8]}"


def row_name(target: Target, row: Row) -> str:
    ports = (port.format for name, port in row.ports.items() if name not in ("output", "bias", "shift"))
    floats = "fp16" if target.float_type == torch.float16 else "fp32"
    where = f"v{target.version}" if target.version else target.name
    first, last = (row.ports[name].format if name in row.ports else None for name in ("input", "output"))
    result = f" to {last}" if first and last and first != last else ""
    return f"{where} {row.op} {', '.join(str(format or floats) for format in ports)}{result}"


@dataclass(frozen=True)
class Subject:
    """A probe with the node that a rule applies to."""

    probe: Probe
    node: Node
    demand: Demand

    @property
    def has_floats(self) -> bool:
        return any(map(is_float, (self.node, *self.node.all_input_nodes)))


def subjects(rule: OpQuantRule, examples: Mapping[Any, Sequence[Any]] | None = None) -> list[Subject]:
    """Return a subject for each of the rule's probes that exports to one of the rule's operators."""
    return _subjects(rule, probes(rule, examples or {}))


def _subjects(rule: OpQuantRule, tried: Sequence[Probe]) -> list[Subject]:
    exported = []
    for probe in tried:
        try:
            module = torch.export.export(probe.module, probe.inputs).module()
        except (RuntimeError, IndexError, ValueError):  # the generated arguments do not suit the operator
            continue
        collapse(module, rule.aten_ops)
        graph = module.graph
        nodes = [node for node in graph.nodes if makes_tensors(node) and node.target in rule.aten_ops]
        exported += [Subject(probe, node, rule.annotate_fn(node)) for node in nodes[:1]]
    return exported


def cases(target: Target, rule: OpQuantRule, candidates: Sequence[Subject]) -> Iterator[Case]:
    """Yield for each of the rule's rows a case with the first probe that it accepts, and the first that it refuses."""
    clamping = _subjects(rule, clamps(rule))
    for row in target.rows(rule.backend_op):
        too_old = next(version_violations(row, target.version), "")
        # Not `has_ports`: a row may have a weight that the demand gets only under some schemes, as a lookup does.
        fitting = [candidate for candidate in candidates if all(x.port in row.ports for x in candidate.demand.inputs)]
        verdicts = [
            (next(shape_violations(row, candidate.node, candidate.demand), ""), candidate) for candidate in fitting
        ]
        for subject in itertools.islice((candidate for why, candidate in verdicts if not why), 1):
            if subject.has_floats or not too_old:
                extremes = () if too_old else list(_extremes(row, subject, clamping))
                yield Case(target, row, subject.probe, too_old and f"before v{row.since}", extremes)
        broken = (
            candidate
            for candidate in fitting
            if not all(c.holds(candidate.node) for c in row.conditions) and not too_old
        )
        for subject in itertools.islice(broken, 1):
            if _only_conditions_fail(row, subject):
                yield Case(target, row, subject.probe, "a condition is broken")


def _extremes(row: Row, subject: Subject, clamping: Sequence[Subject]) -> Iterator[tuple[str, Probe]]:
    """Yield the probes that try a row at its limits, each with a description: clamps' bounds and a very large bias."""
    for clamp in clamping:
        if not any(shape_violations(row, clamp.node, clamp.demand)):
            yield f"at and beyond the bounds of {clamp.node.target}{list(clamp.node.args[1:])}", clamp.probe
    bias = subject.demand.with_role(Role.BIAS)
    if bias is not None and bias.node.op == "get_attr" and row.ports[bias.port].format is not None:
        module = copy.deepcopy(subject.probe.module)
        values = module.get_parameter(str(bias.node.target)).data
        size = _LARGE_BIAS if row.ports[OUTPUT].format else min(_LARGE_BIAS, _FLOAT16_BIAS)
        values.copy_(torch.linspace(-size, size, values.numel()).reshape(values.shape))
        yield "with a bias at the limit of its format", Probe(module, tuple(map(torch.clone, subject.probe.inputs)))


def _only_conditions_fail(row: Row, subject: Subject) -> bool:
    return not any(shape_violations(replace(row, conditions=()), subject.node, subject.demand))


def row_for(target: Target, rule: OpQuantRule, subject: Subject, scheme: Scheme) -> tuple[Row | None, bool]:
    """Return the row that the solver takes under `scheme`, and whether that is what the scheme asks for."""
    chosen = choose(subject.node, subject.demand, rule, scheme, target)
    return chosen.row, chosen.kind is None


class _SideBySide(nn.Module):
    def __init__(self, parts: Sequence[Probe]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(part.module for part in parts)

    def forward(self, *inputs: tuple[Tensor, ...]) -> list[Any]:
        return [part(*arguments) for part, arguments in zip(self.parts, inputs, strict=True)]


def run(batch: Sequence[Case]) -> list[Outcome]:
    """Compile and run the cases as one model, since most of a compile is fixed cost, and return their outcomes.

    The cases must have the same target and activation width, and each a different op.
    """
    target, bits, format = batch[0].target, batch[0].bits, batch[0].row.ports["input"].format
    scheme = Scheme("forced", bits, 8, dynamic=format is not None and format.dynamic)
    forced = {case.row.op: replace(case.row, since=0, conditions=()) for case in batch}
    others = {rule.backend_op for rule in target.rules.values()} - set(forced)
    table = Table([*forced.values(), *(row for op in others for row in target.rows(op))])
    forcing = replace(target, table=table, schemes=[*target.schemes, scheme])
    is_htp = isinstance(target.lowering, HtpLowering)
    tries = [(case, label, probe) for case in batch for label, probe in (("", case.probe), *case.extremes)]
    model = _SideBySide([probe for _, _, probe in tries]).eval()
    inputs = tuple(probe.inputs for _, _, probe in tries)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        prepared = api.prepare(model, inputs, target=forcing, scheme="forced")
        prepared(*inputs)
        converted = convert_pt2e(prepared)
        options: dict[str, Any] = {"use_fp16": bits is None} if is_htp else {}
        simulated = {}
        for runtime, own in as_lowering(target.lowering).runtimes.items() if target.lowering else ():
            program = api.lower(converted, inputs, target=forcing, verify=False, **options, **own)
            if program.fallbacks or (is_htp and program.delegates != 1):
                return [
                    Outcome(Status.FAILED, f"on the CPU: {sorted({fallback.op for fallback in program.fallbacks})}")
                ] * len(batch)
            with contextlib.suppress(SimulatorError):
                simulated[runtime] = program.run(*inputs)
        if not simulated:
            return [Outcome(Status.COMPILED, "")] * len(batch)
        expected = converted(*inputs)
    judged = [
        (case, min(map(sqnr, pytree.tree_leaves(wanted), pytree.tree_leaves(got))), f"{label} {runtime}".strip())
        for runtime, results in simulated.items()
        for (case, label, _), wanted, got in zip(tries, expected, results, strict=True)
    ]
    worst = (min((score, label) for tried, score, label in judged if tried is case) for case in batch)
    return [
        Outcome(Status.MATCHED if score >= FLOORS.get(bits, 25.0) else Status.FAILED, f"{score:.0f} dB {label}".strip())
        for score, label in worst
    ]
