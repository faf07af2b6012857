"""The presets: which steps `quantize` tries at each effort, and in what order.

A preset is a plain list. Each step's own `why_not` says when it applies, and `benchmarks/ablation.py` measures what it
gains. Steps that change the graph come first, since they undo all ranges and codes. Formats come next, and codes last.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

from opquant.algorithms.absorption import Absorb
from opquant.algorithms.bit_allocation import AllocateBits, Promote
from opquant.algorithms.brecq import MANY_UPDATES, Brecq
from opquant.algorithms.clipping import FisherClipping, Lapq
from opquant.algorithms.dominant import WidenDominant
from opquant.algorithms.dynamic_activations import DynamicActivations
from opquant.algorithms.equalization import Equalize
from opquant.algorithms.gptq import Gptq
from opquant.algorithms.heads import RotateHead
from opquant.algorithms.joins import JoinInFloat
from opquant.algorithms.reparameterization import Reparameterize
from opquant.algorithms.rotation import QuaRot
from opquant.algorithms.scale_distillation import DistillScales
from opquant.algorithms.shortcuts import RotateShortcuts
from opquant.engine.steps import Step, kind_of
from opquant.planning.target import Target


@dataclass(frozen=True)
class Allowance:
    """What the user allows the steps to spend, by the names of `quantize`'s arguments.

    `spare_bits` has its default filled in, and `stated_bits` is `None` unless the user has set it.
    """

    promote: float
    spare_bits: float
    stated_bits: float | None
    max_bytes: int | None


class Entry(NamedTuple):
    """A step of a preset. One that is `always` tried is not asked `why_not`.

    One that is `outdone` is left out where `DistillScales` runs, which trains the whole model instead.
    """

    step: Step
    always: bool = False
    outdone: bool = False


def low(target: Target, allowed: Allowance) -> Iterator[Entry]:
    """Yield only the steps that the user's limits call for."""
    if allowed.max_bytes:
        yield Entry(AllocateBits(allowed.stated_bits, allowed.max_bytes))
    if allowed.promote:
        yield Entry(Promote(allowed.promote))


def default(target: Target, allowed: Allowance) -> Iterator[Entry]:
    """Yield the steps that are worth their time on most models."""
    yield from _before_rounding(target, allowed)
    yield Entry(Gptq(asymmetric=True))
    yield Entry(Gptq())
    yield Entry(Brecq())


def high(target: Target, allowed: Allowance) -> Iterator[Entry]:
    """Yield the default's steps with both kinds of GPTQ, and then train the weights' codes or only their scales."""
    yield from _before_rounding(target, allowed)
    yield Entry(Gptq(), always=True, outdone=True)
    yield Entry(Gptq(asymmetric=True), always=True)
    yield Entry(Brecq())
    yield Entry(Brecq(MANY_UPDATES, whole_updates=0, weights=True), always=True, outdone=True)
    yield Entry(DistillScales())


PRESETS = {"low": low, "default": default, "high": high}


def _before_rounding(target: Target, allowed: Allowance) -> Iterator[Entry]:
    steps = [JoinInFloat(), Absorb(), Reparameterize(), Reparameterize(branches=True)]
    steps += [QuaRot(), RotateShortcuts(allowed.spare_bits), RotateHead(allowed.spare_bits)]
    # A few bad ranges would hide what equalizing gains, and equalizing mends most others more cheaply.
    dynamic = [DynamicActivations()] if target.choose_schemes else []
    steps += dynamic
    if allowed.spare_bits and target.spare_activations:
        steps.append(Equalize(target.spare_activations))
    steps += [Equalize(), *dynamic]
    steps += [_of_target(name, allowed) for name in target.steps]
    steps.append(WidenDominant(allowed.spare_bits))
    steps.append(AllocateBits(allowed.stated_bits if allowed.max_bytes else allowed.spare_bits, allowed.max_bytes))
    steps += [FisherClipping(), Lapq()]
    if allowed.promote:  # after the clipping, so that the wide formats go where no range helps
        steps.append(Promote(allowed.promote))
    return map(Entry, steps)


def _of_target(name: str, allowed: Allowance) -> Step:
    """Build one of the target's own steps. It may spend the spare bits, unless `max_bytes` decides the formats."""
    kind = kind_of(name)
    limits = {"spare_bits": 0.0 if allowed.max_bytes else allowed.spare_bits}
    return kind(**{field.name: limits[field.name] for field in fields(kind) if field.name in limits})
