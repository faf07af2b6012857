"""Keeping the codes of weights that are quantized already, by giving each a format that holds its grid."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from opquant.analysis.metrics import powers, to_decibels
from opquant.core import diagnostics
from opquant.core.formats import Format
from opquant.core.grids import Grid
from opquant.core.scales import weight_encoding
from opquant.engine import held
from opquant.engine.offers import Offer, offers
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Edge


@register
@dataclass(frozen=True)
class KeepCodes(Step):
    """Give each weight that lies on a grid the smallest format that holds it, or else the nearest, and say which.

    No weight gets more bits than the scheme gives it. The other steps leave a weight alone once its format holds it.
    """

    name, invalidates, learns, judged, rough = "keep_codes", Invalidates.PLAN, False, False, True

    @property
    def note(self) -> tuple[str, str]:
        return "its weight lies on a grid already, which {} fits best", "To round it anew, name it in overrides="

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        grids = held.on_grids(sim.plan, sim.floats)
        for stored, (present, *others) in offers(sim).items() if grids else ():
            if grid := grids.get((stored.tensor, stored.readers[0])):
                fitting = [
                    present,
                    *(offer for offer in others if grid.bits <= offer.format.bits <= present.format.bits),
                ]
                if (best := _best(fitting, grid, held.sampled_rows(stored.tensor))) is not present:
                    bench.widen(best.schemes)
        after = bench.preview()
        lost = {edge: grid for edge, grid in grids.items() if edge not in held.held(after.plan, after.floats)}
        if lost:
            bench.report(_cost(after, lost))
        weights, rounded = ({weight for weight, _ in edges} for edges in (grids, lost))
        return f"{len(weights - rounded)} of {len(weights)} weights keep their codes" if grids else None


def _best(fitting: list[Offer], grid: Grid, rows: Tensor) -> Offer:
    """Return the smallest offer that holds the rows, or whose groups lie within the grid's, or the first."""
    present = fitting[0]
    aligned = [
        offer
        for offer in fitting
        if offer.format.bits == present.format.bits and not grid.size % (offer.format.block_size or rows[0].numel())
    ]
    exact = [offer for offer in fitting if held.holds(offer.format, rows)]
    return min(exact or aligned or [present], key=lambda offer: offer.bytes)


def _cost(sim: Simulation, lost: dict[Edge, Grid]) -> diagnostics.Diagnostic:
    """Return a finding on the weights that must be rounded anew, with how far that moves them."""

    def error(weight: Node, format: Format) -> Tensor:
        encoding = weight_encoding(format, rows := held.sampled_rows(weight))
        return powers(rows, encoding.dequantize(encoding.quantize(rows)))

    formats = {edge: format for edge in lost if isinstance(format := sim.plan.points[edge].format, Format)}
    (grid, format), _ = Counter((grid, formats[edge]) for edge, grid in lost.items()).most_common(1)[0]
    level = to_decibels(sum(error(weight, own) for (weight, _), own in formats.items()))  # type: ignore[arg-type]
    reason = (
        f"{len({weight for weight, _ in lost})} weight(s) lie on a grid, such as {grid}, which {format} "
        f"cannot hold on {sim.state.target.name}. The nearest codes are {level:.0f} dB from their values"
    )
    remedy = "The verdict includes that. To round only once, quantize the float model"
    kind = (
        diagnostics.Kind.CHANGED if grid.bits <= format.bits else diagnostics.Kind.NOTE
    )  # else the scheme asks for it
    return diagnostics.at(next(iter(lost))[1], kind, reason, remedy)
