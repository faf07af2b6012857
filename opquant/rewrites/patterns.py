"""Collapsing each match of a rule's pattern into one node for the solver, and spelling it out again afterwards."""

from collections.abc import Iterable
from dataclasses import replace

from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec

from opquant.core import graph as fx
from opquant.core.errors import QuantizationError, first_line
from opquant.core.provenance import inherit, is_off_chip, keep_off_chip
from opquant.rewrites.splice import Call, emit
from opquant.rules import Pattern


def collapse(module: GraphModule, ops: Iterable[object]) -> None:
    for pattern in (op for op in ops if isinstance(op, Pattern)):
        try:
            traced = make_fx(lambda *operands, run=pattern: run(*operands), pre_dispatch=True)(*pattern.example).graph
            matcher = SubgraphMatcher(traced)
        except Exception as error:
            raise QuantizationError(
                f"{pattern} cannot be traced: {first_line(error)}. Give it one example tensor per argument, "
                "and return one tensor."
            ) from error
        replaced: dict[Node, Node] = {}
        for match in matcher.match(module.graph):
            last = match.returning_nodes[0]
            operands = tuple(replaced.get(operand, operand) for operand in match.placeholder_nodes)
            with module.graph.inserting_before(last):
                replaced[last] = whole = module.graph.create_node("call_function", pattern, operands, name=last.name)
            whole.meta["val"] = fx.value(last)
            inherit(whole, last)
            fx.replace(last, whole)
        module.graph.eliminate_dead_code()


def spell_out(module: GraphModule) -> None:
    """The operands' annotations go to the operators that read them, and the result's to the last one."""
    for whole in [node for node in module.graph.nodes if isinstance(node.target, Pattern)]:
        before, annotation = whole.prev, whole.meta.get(fx.ANNOTATION)
        with module.graph.inserting_before(whole):
            last = (emit(module, Call(whole.target, *whole.args), whole) or [])[0]
        while (before := before.next) is not whole:
            if is_off_chip(whole):
                keep_off_chip(before)
            elif annotation is not None:
                specs = {tensor: spec for tensor, spec in annotation.input_qspec_map.items() if before in tensor.users}
                result = annotation.output_qspec if before is last else None
                before.meta[fx.ANNOTATION] = replace(annotation, input_qspec_map=specs, output_qspec=result)
        hand_over(whole, last)
        module.graph.erase_node(whole)


def hand_over(old: Node, new: Node) -> None:
    """As `replace`, in an annotated graph: readers that shared `old`'s encoding share `new`'s."""
    fx.replace(old, new)
    for user in new.users:
        specs = getattr(user.meta.get(fx.ANNOTATION), "input_qspec_map", {})
        if isinstance(specs.get(new), SharedQuantizationSpec):
            specs[new] = SharedQuantizationSpec(new)
