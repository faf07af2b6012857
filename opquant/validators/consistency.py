"""Checks of a table against itself."""

import itertools
from collections.abc import Iterator

from opquant.core.formats import Granularity
from opquant.validators.schema import Port, Row, Table


def contradictions(table: Table) -> Iterator[str]:
    """Yield a message for each way in which a row contradicts itself or another row."""
    for op, rows in itertools.groupby(table, lambda row: row.op):
        op_rows = list(rows)
        for row in op_rows:
            yield from (f"{op}'s {name} {why}" for name, port in row.ports.items() for why in _of_port(port))
            yield from (f"a row of {op} {why}" for why in _of_row(row))
        for first, second in itertools.combinations(op_rows, 2):
            if _reach(first) == _reach(second) and _demands(first) != _demands(second):
                yield f"two rows of {op} have the same formats and limits, but ask for different encodings; keep one"


def _of_port(port: Port) -> Iterator[str]:
    format = port.format
    if port.fixed is None:
        return
    scale, zero_point = port.fixed
    if format is None or format.dynamic or format.granularity is not Granularity.TENSOR:
        yield f"has a fixed encoding, which {format or 'float'} cannot have; use a static format per tensor"
    elif not format.qmin <= zero_point <= format.qmax or (format.symmetric and zero_point):
        yield f"has the fixed zero point {zero_point}, which {format} cannot have; change one of them"
    elif not scale > 0 or scale < port.min_scale:
        yield f"has the fixed scale {scale:g}, which is not above zero and its min_scale; change one of them"
    elif not format.holds_scale(scale):
        yield f"has the fixed scale {scale:g}, which takes more than its format's {format.scale_bits} scale_bits"


def _of_row(row: Row) -> Iterator[str]:
    if row.equal and len({port.fixed for port in row.ports.values() if port.fixed}) > 1:
        yield "asks for equal encodings and fixes different ones; drop one of the two"
    data, weight, bias = (row.ports[name].format if name in row.ports else None for name in ("input", "weight", "bias"))
    for name, port in row.ports.items():
        if port.format is not None and port.format.own_scale and name != "bias":
            yield f"gives its {name} own_scale, which only a bias needs; leave it out"
    if bias is not None and bias.own_scale:
        if not bias.symmetric or bias.granularity not in (Granularity.TENSOR, Granularity.CHANNEL):
            yield f"has a bias of {bias} with its own scale; make it symmetric, per tensor or per channel"
    elif bias is not None and (data is None or data.dynamic or weight is None):
        yield (
            "has an integer bias, whose scale needs a static input and a weight; "
            "give the bias Port(None), or a format with own_scale=True"
        )
    elif bias and weight and (bias.granularity is Granularity.TENSOR) != (weight.granularity is Granularity.TENSOR):
        yield (
            f"has a weight {weight.granularity} and a bias {bias.granularity}; a bias has the weight's scales, "
            "unless its format has own_scale=True"
        )
    for name in ("input", "output"):
        format = row.ports[name].format if name in row.ports else None
        if format is not None and format.granularity in (Granularity.CHANNEL, Granularity.BLOCK):
            yield f"has an {name} {format.granularity}; activations are per tensor, or per token if dynamic"
        elif format is not None and format.dynamic and name == "output":
            yield "has a dynamic output; only operands are quantized at run time, so give it Port(None)"


def _reach(row: Row) -> object:
    """Return the parts of `row` that decide which ops it accepts."""
    ports = {name: (port.format, port.max_rank, port.max_size, port.constant) for name, port in row.ports.items()}
    return ports, row.since, row.conditions


def _demands(row: Row) -> object:
    """Return the parts of `row` that constrain the encodings."""
    return row.equal, {name: (port.fixed, port.min_scale) for name, port in row.ports.items()}
