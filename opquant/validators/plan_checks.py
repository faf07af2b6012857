"""Checks of an operator against a row that need no scales, so they run before calibration."""

from collections.abc import Iterator

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opquant.core.demand import OUTPUT, Demand, Operand, Role
from opquant.core.formats import Granularity
from opquant.core.graph import is_tensor, results, value
from opquant.core.qdq import holds_constant
from opquant.validators.schema import Port, Row


def has_ports(row: Row, demand: Demand) -> bool:
    """Tell whether `row` has each port that `demand` uses, and a weight only if `demand` has one."""
    ports = {operand.port for operand in demand.inputs} | ({OUTPUT} if demand.outputs else set())
    return ports <= row.ports.keys() and ("weight" in ports or "weight" not in row.ports)


def shape_violations(row: Row, node: Node, demand: Demand) -> Iterator[str]:
    """Yield the reasons why `row` does not fit the shapes and arguments of `node`."""
    for condition in row.conditions:
        if not condition.holds(node):
            yield f"{row.op} needs {condition.requirement}"
    # Integer operands have no format, but the limits of the main port bind them too.
    ports = {tensor: "input" for tensor in node.all_input_nodes if is_tensor(tensor)}
    ports |= {operand.node: operand.port for operand in demand.inputs}
    ports |= dict.fromkeys(filter(is_tensor, results(node)), OUTPUT)
    for tensor, name in ports.items():
        if name in row.ports:
            yield from _limit_violations(f"{row.op}'s {name}", row.ports[name], tensor)
    for operand in demand.inputs:
        yield from _layout_violations(f"{row.op}'s {operand.port}", row.ports[operand.port], operand)


def version_violations(row: Row, version: int) -> Iterator[str]:
    if version < row.since:
        yield f"{row.op} takes these formats only from v{row.since} on, and the target is v{version}"


def _limit_violations(name: str, port: Port, tensor: Node) -> Iterator[str]:
    shape = value(tensor).shape
    if port.max_rank is not None and len(shape) > port.max_rank:
        yield f"{name} may have rank {port.max_rank} at most, and '{tensor.name}' has rank {len(shape)}"
    if port.max_size is not None and any(statically_known_true(size > port.max_size) for size in shape):
        yield f"{name} may have {port.max_size} entries per dimension at most, and '{tensor.name}' is {list(shape)}"


def _layout_violations(name: str, port: Port, operand: Operand) -> Iterator[str]:
    if (port.constant or operand.role not in (Role.ACTIVATION, Role.CACHE)) and not holds_constant(operand.node):
        yield f"{name} must be a constant, and '{operand.node.name}' depends on the model's inputs"
    format = port.format
    if format is None or format.granularity in (Granularity.TENSOR, Granularity.TOKEN):
        return
    if format.axis != operand.axis:
        yield f"{name} has its scales along axis {format.axis}, and the channels lie along axis {operand.axis}"
    if format.block_size is not None and (width := value(operand.node).shape[1]) % format.block_size:
        yield f"{name} has {width} input channels, which is no multiple of the block size {format.block_size}"
