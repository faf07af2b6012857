"""Running a converted graph, whichever quantizer made it, with any part of its rounding left out."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.analysis.metrics import sqnr
from opquant.core import graph as fx
from opquant.core.inputs import Inputs
from opquant.core.provenance import module_path
from opquant.core.qdq import is_dequantize, is_quantize, is_requantizing_cast
from opquant.engine.executor import Executor, Hook, Values, evaluate
from opquant.engine.samples import Sample, arguments, state
from opquant.export.lineage import lineage_of
from opquant.planning.plan import Edge, Slot
from opquant.quantizer import capture
from opquant.rewrites.norms import fold_norms

_RECOGNISABLE = 10.0  # decibels of SQNR above which a rounded constant is taken to match a float one


class Twin:
    """A converted graph that can run with any part of its rounding left out.

    `points` are its dequantize nodes. `constants` holds the rounded values of those that read constants, and `floats`
    their values before rounding, where those are known.
    """

    def __init__(self, converted: GraphModule) -> None:
        self.module, self.executor = converted, Executor(converted)
        self.points = dict.fromkeys(filter(is_dequantize, converted.graph.nodes))
        self.constants: dict[Node, Tensor] = {}
        self.floats: Mapping[Node, Tensor] = {}
        for point in self.points:
            if fx.is_constant(source_of(point)):
                self.constants[point] = _value_of(point)

    def sample(self, batch: Inputs) -> Sample:
        sample = Sample(arguments(self.module, batch) | state(self.module))
        sample.key = batch.digest()
        return sample

    def run(self, sample: Sample, exact: Container[Node] = ()) -> Values:
        """Return every node's value, with no rounding at the `exact` points."""
        self.executor.run(sample, hook := Unrounded(self, exact))
        return hook.values

    def outputs(self, values: Values) -> list[Tensor]:
        return self.executor.outputs(values)

    def candidates(self, model: nn.Module, example: Inputs) -> Iterator[tuple[dict[Node, Tensor], bool]]:
        """Yield guesses at `floats`, each with whether it is certain.

        `quantize` may rescale the model's weights, so the float graph that it leaves in the metadata comes first.
        """
        if (known := lineage_of(self.module).state) is not None:
            yield self._matched(known.graph), True
        yield self._matched(fold_norms(capture.export(model, example, None))), False

    def least_alike(self) -> list[Node]:
        """Return a list of the one weight that is furthest from its float values, or an empty list if there is none."""
        weights = [point for point, values in self.floats.items() if values.dim() > 1]
        return sorted(weights, key=lambda point: sqnr(self.floats[point], self.constants[point]))[:1]

    def _matched(self, graph: GraphModule) -> dict[Node, Tensor]:
        """Match each rounded constant with the most similar float constant of the same module in `graph`."""
        pool: dict[tuple[str, int], dict[Tensor, Node]] = defaultdict(dict)
        for node in graph.graph.find_nodes(op="get_attr"):
            for reader in node.users if fx.is_constant(node) and fx.is_float(node) else ():
                pool[module_path(reader), fx.held(node).numel()][fx.held(node)] = node
        matched = {}
        for point, rounded in self.constants.items():
            nodes = {
                held: node
                for reader in point.users
                for held, node in pool[module_path(reader), rounded.numel()].items()
            }
            floats = [fx.stored(node, device=rounded.device).detach() for node in nodes.values()]
            forms = [
                tensor.reshape(rounded.shape)
                for tensor in (*floats, *(tensor.T for tensor in floats if tensor.dim() == 2))
            ]
            best = max(forms, key=lambda form: sqnr(form, rounded), default=None)
            is_only_weight = len(set(map(Tensor.data_ptr, nodes))) == 1 and rounded.numel() > 1
            if best is not None and (is_only_weight or sqnr(best, rounded) > _RECOGNISABLE):
                matched[point] = best if best.isfinite().all() else rounded
        return matched


class Unrounded(Hook):
    """A hook that skips the rounding at the `exact` points, and records every node's value."""

    def __init__(self, twin: Twin, exact: Container[Node]) -> None:
        self._twin, self._exact = twin, exact
        plain = (node for node in twin.executor.constants if node not in twin.constants)
        self.values = Values({node: twin.executor.weights.load(node) for node in plain})
        self.values |= {
            node: twin.floats.get(node, rounded) if node in exact else rounded
            for node, rounded in twin.constants.items()
        }

    def __call__(self, slot: Slot, value: Any) -> Any:
        if not isinstance(slot, Node):
            operand, reader = slot
            if is_quantize(reader):  # a hook that is chained to this one may have replaced the recorded value
                self.values[operand] = self._kept(value)
            chooses_scale = reader.op == "call_function" and "val" not in reader.meta
            rounds = chooses_scale or is_quantize(reader) or is_dequantize(reader)
            return value.detach() if rounds and is_float(value) else value
        if slot in self._twin.constants:
            return self.values[slot]
        if slot in self._twin.points:
            value = self._kept(self.values[source_of(slot)]) if slot in self._exact else value
        self.values[slot] = self._kept(value)
        return value

    def constant(self, edge: Edge) -> Tensor | None:
        return self.values[edge[0]]

    def _kept(self, value: Any) -> Any:
        """Return `value`, or a copy if an in-place op could overwrite it."""
        return value.clone() if self._twin.executor.writes_in_place and is_float(value) else value


def source_of(point: Node) -> Node:
    """Return the node that a dequantize node rounds: the operand of its quantize node, or else the stored codes."""
    codes = point.all_input_nodes[0]
    return codes.all_input_nodes[0] if is_quantize(codes) else codes


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def is_op(node: Node) -> bool:
    """Tell whether the node is one of the model's own ops with a float result, and not part of the quantization.

    The nodes that choose a dynamic scale have no recorded value, so they do not count.
    """
    plumbing = is_quantize(node) or is_dequantize(node) or is_requantizing_cast(node)
    return node.op == "call_function" and fx.is_float(node) and not plumbing and not fx.is_state_write(node)


def _value_of(node: Node) -> Any:
    return evaluate(node, {operand: _value_of(operand) for operand in node.all_input_nodes})
