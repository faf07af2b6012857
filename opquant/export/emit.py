"""Writing the converted graph from a float graph, its plan and the encodings."""

import torch
from torch.fx import GraphModule, Node

from opquant.calibration.blueprint import Activation, Dynamic, Floating, Point
from opquant.calibration.encodings import Encodings
from opquant.core import constants, dynamic, qdq
from opquant.core import graph as fx
from opquant.core.demand import Role
from opquant.core.devices import follow_inputs
from opquant.core.provenance import keep_off_chip
from opquant.planning.plan import Plan, node_of
from opquant.rewrites.patterns import spell_out

_POINT = "opquant_point"


def emit(module: GraphModule, plan: Plan, encodings: Encodings) -> GraphModule:
    """Return the converted graph, with tensors of its own. `OpQuantizer` gives the same graph through torchao."""
    converted = constants.copy_of(module)
    constants.borrow(converted, halves=False)  # scales must keep all their bits
    twins = dict(zip(module.graph.nodes, converted.graph.nodes, strict=True))
    floats = {id(fx.held(node)) for node in converted.graph.find_nodes(op="get_attr")}
    mark_off_chip([twins[node] for node in plan.off_chip])
    _mark_points(plan, twins)
    for node in [node for node in converted.graph.nodes if _POINT in node.meta]:
        apply(converted, node, node.meta[_POINT], encodings)
    _remove_idle_dropouts(converted)
    _give_each_reader_a_dequantize(converted, {twins[node_of(slot)] for slot in _annotated(plan)})
    spell_out(converted)
    if plan.finish is not None:
        plan.finish(converted)
    follow_inputs(converted)
    fx.tidy(converted)
    converted = constants.copy_of(converted)
    constants.own_in_float32(converted, lambda tensor: id(tensor) not in floats)
    return converted


def mark_off_chip(nodes: list[Node]) -> None:
    """Mark `nodes`, and the nodes that pick their results, as left in float on purpose."""
    for node in nodes:
        for part in (node, *fx.results(node)):
            keep_off_chip(part)


def apply(module: GraphModule, marker: Node, point: Point, encodings: Encodings) -> None:
    """Replace a node that stands at `point` by those that quantize and dequantize its operand."""
    source = marker.all_input_nodes[0]
    for write in list(marker.users):
        if write.target is torch.ops.aten.copy_.default and write.args[0] is marker:
            write.update_arg(0, source)
    # A constant is dequantized as late as can be, so that running the graph holds few in float at a time.
    with module.graph.inserting_before(min(marker.users, default=marker) if fx.is_constant(source) else marker):
        marker.replace_all_uses_with(_applied(module, source, point, encodings))
    module.graph.erase_node(marker)


def _applied(module: GraphModule, source: Node, point: Point, encodings: Encodings) -> Node:
    if isinstance(point, Floating):
        return source
    if isinstance(point, Dynamic):
        return dynamic.round_trip(module, source, point.format, encodings.clip(point.name))
    encoding = encodings[point.name]
    if isinstance(point, Activation) and not point.is_constant:
        if len(source.users) == 1:
            _saturate_padding(source, *encoding.bounds)
        needs_cast = point.needs_cast and qdq.is_dequantize(source)
        return qdq.round_trip(module, qdq.through_cast(module, source) if needs_cast else source, encoding)
    codes = encodings.codes(point.name).to(fx.held(source).device)
    if encoding.format.stays_float:
        return fx.add_constant(module, f"{source.name}_rounded", encoding.dequantize(codes))
    if not (isinstance(point, Activation) and point.role is Role.TABLE):
        return qdq.quantized_constant(module, source, codes, encoding)
    rows = torch.cat([codes, codes[:1]]) if point.needs_spare_row else codes
    table = qdq.quantized_constant(module, source, rows, encoding)
    if point.needs_spare_row:
        with fx.faking(module):
            table.meta["val"] = fx.value(table.args[0]).float()
    _share_codes(table)
    return table


def _share_codes(table: Node) -> None:
    """Store a table's codes once if another lookup has the same. Each lookup has a point, and so made a copy."""
    new_codes, *encoding = table.args
    assert isinstance(new_codes, Node)
    for other in table.graph.find_nodes(op="call_function", target=table.target):
        codes = other.args[0]
        is_alike = codes is not new_codes and list(other.args[1:]) == encoding
        if is_alike and fx.is_constant(codes) and torch.equal(fx.held(codes), fx.held(new_codes)):
            if codes > table:
                table.prepend(codes)
            table.replace_input_with(new_codes, codes)
            delattr(fx.owner(new_codes), str(new_codes.target))
            table.graph.erase_node(new_codes)
            return


def _saturate_padding(node: Node, low: float, high: float) -> None:
    """Clamp the padding value of `node` to [low, high], if `node` is a constant pad.

    A backend quantizes the padding value by itself, and may not saturate a huge one.
    """
    if (
        node.target is torch.ops.aten.constant_pad_nd.default
        and not low <= (fill := fx.arguments(node)["value"]) <= high
    ):
        fx.set_argument(node, "value", min(max(fill, low), high))


def _remove_idle_dropouts(module: GraphModule) -> None:
    """Remove each dropout that is turned off, and the rounding after it if that repeats the one before."""
    for node in list(filter(fx.is_idle_dropout, module.graph.nodes)):
        source = node.all_input_nodes[0]
        for quantize in list(filter(qdq.is_quantize, node.users)):
            if qdq.is_dequantize(source) and qdq.read_encoding(source).matches(qdq.read_encoding(quantize)):
                for dequantize in list(quantize.users):
                    dequantize.replace_all_uses_with(source)
                    module.graph.erase_node(dequantize)
                module.graph.erase_node(quantize)
        node.replace_all_uses_with(source)
        module.graph.erase_node(node)


def _annotated(plan: Plan) -> list[Node | tuple[Node, Node]]:
    """Return the slots that would have an annotation in torchao: all edges, and the results that are applied."""
    return [slot for slot in plan.points if slot in plan.applied or not isinstance(slot, Node)]


def _mark_points(plan: Plan, twins: dict[Node, Node]) -> None:
    """Put a marker on each applied slot, where torchao would put an observer."""
    results: dict[Node, Node] = {}
    on_edges: dict[tuple[Node, str], Node] = {}

    def marked(source: Node, point: Point) -> Node:
        with source.graph.inserting_after(source):
            marker = source.graph.call_function(torch.ops.aten.alias.default, (source,))
        marker.meta |= {_POINT: point, "val": fx.value(source)}
        return marker

    for node, twin in twins.items():
        for tensor in node.all_input_nodes:
            if (point := plan.applied.get((tensor, node))) is not None:
                source = results.get(tensor, twins[tensor])
                if (tensor, point.name) not in on_edges:
                    on_edges[tensor, point.name] = marked(source, point)
                twin.replace_input_with(source, on_edges[tensor, point.name])
        if node in plan.applied:
            users, results[node] = list(twin.users), marked(twin, plan.applied[node])
            for user in users:
                user.replace_input_with(twin, results[node])


def _give_each_reader_a_dequantize(module: GraphModule, quantized: set[Node]) -> None:
    """Copy each shared dequantize node for each of its readers that is in `quantized`.

    A partitioner takes an op together with the dequantize nodes before it.
    """
    for node in [node for node in module.graph.nodes if qdq.is_private_to_each_reader(node)]:
        users = [user for user in node.users if user.target is not torch.ops.aten.sym_size.int]
        for user in (user for user in users if len(users) > 1 and user in quantized):
            with module.graph.inserting_after(node):
                user.replace_input_with(node, module.graph.node_copy(node))
