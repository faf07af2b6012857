"""Weights that lie on a grid which their format *holds*, so that rounding loses nothing. No step may change them."""

from collections.abc import Hashable

from torch import Tensor
from torch.fx import Node

from opquant.calibration.blueprint import Weight
from opquant.core import graph as fx
from opquant.core.formats import Format
from opquant.core.grids import SLACK, Grid, grid_of
from opquant.core.scales import weight_encoding
from opquant.engine.float_model import FloatModel
from opquant.engine.thresholds import SAMPLED_ROWS
from opquant.planning.plan import Edge, Plan


def sampled_rows(weight: Node) -> Tensor:
    """Return some evenly spread rows of a weight, on the CPU."""
    return fx.stored(weight, slice(None, None, len(fx.value(weight)) // SAMPLED_ROWS or 1)).detach().cpu()


def holds(format: Format, rows: Tensor) -> bool:
    """Tell whether `format` has a code for each value of `rows`, which lie on some grid."""
    encoding = weight_encoding(format, rows)
    return bool((encoding.exact_codes(rows) - encoding.quantize(rows)).abs().max() <= SLACK)


def on_grids(plan: Plan, floats: FloatModel) -> dict[Edge, Grid]:
    """Return the grid of each quantized weight and table that lies on one, by its reads."""

    def grid(weight: Node) -> Grid | None:
        return floats.cached((Grid, weight), lambda: grid_of(sampled_rows(weight)))

    weights = ((slot, point) for slot, point in plan.points.items() if isinstance(point, Weight))
    edges = (edge for edge, point in weights if not isinstance(edge, Node) and _has_rows(edge[0], point.format))
    return {edge: found for edge in edges if (found := grid(edge[0]))}


def held(plan: Plan, floats: FloatModel) -> set[Edge]:
    """Return the reads of the weights and tables whose grids their formats hold."""

    def is_held(edge: Edge) -> bool:
        format = plan.points[edge].format
        assert isinstance(format, Format)
        key: Hashable = (holds, edge[0], format)
        return floats.cached(key, lambda: holds(format, sampled_rows(edge[0])))

    return set(filter(is_held, on_grids(plan, floats)))


def _has_rows(weight: Node, format: Format) -> bool:
    return fx.is_constant(weight) and fx.value(weight).dim() > 1 and fx.value(weight).numel() > 0 and not format.axis
