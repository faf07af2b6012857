"""The torchao quantizer."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opquant.core import diagnostics
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.graph import is_float, other_float_type, own_parameters, stored, value
from opquant.core.qdq import is_dequantize
from opquant.core.schemes import Scheme
from opquant.core.torch_private import OpOverload, OpOverloadPacket
from opquant.observers import dropout, methods
from opquant.observers.base import is_prepared
from opquant.quantizer import annotate, selectors, solver
from opquant.quantizer.plan import Plan
from opquant.rewrites.norms import freeze_norms
from opquant.rewrites.pipeline import rewrite
from opquant.rules import OpQuantRule, Registry, shared
from opquant.targets import Target, get_target

_IS_BODY = "opquant_is_body"
_SELECTORS_CHECKED = "opquant_selectors_checked"
_DROPOUT = OpQuantRule(dropout.OPS, "Dropout", shared)  # in training only; converting removes it


class OpQuantizer(Quantizer):
    """Quantizes an exported graph for `target` under `scheme`, through stock `prepare_pt2e` and `convert_pt2e`.

    Args:
        target: "htp:<SoC>", or a `Target`.
        scheme: activation bits, then weight bits, as in "16a8w". `None` leaves unselected nodes in float.
        qat: round in the forward pass, for `prepare_qat_pt2e`. Batch norms are folded with their running statistics.
        rules: rules that take precedence over the target's, for this quantizer alone.
        strict: raise where an op would otherwise get another format or stay in float unasked.
        observer: how activation ranges are chosen: "mse", "minmax", "percentile", a `Percentile`, or a torchao
            observer class.

    Selectors take precedence in this order: node, module name, module type, op, the default scheme. Of two module
    types the inner wins; otherwise the later call does. The scheme `None` means float.
    """

    def __init__(
        self,
        target: str | Target,
        scheme: str | None = "8a8w",
        *,
        qat: bool = False,
        rules: Registry | Iterable[OpQuantRule] = (),
        strict: bool = False,
        observer: methods.Method = methods.LEAST_ERROR,
    ) -> None:
        super().__init__()
        self.target = get_target(target)
        self.qat = qat
        self.rules = self.target.rules.extended([_DROPOUT] if qat else []).extended(rules)
        self.strict = strict
        self.diagnostics: list[Diagnostic] = []
        self._notes: list[Diagnostic] = []  # from the rewrites, until the plan's join them
        self._method = methods.resolve(observer)
        self._selection = selectors.Selection(self._scheme(scheme))

    def set_global(self, scheme: str | None) -> Self:
        """Replace the default scheme."""
        self._selection.default = self._scheme(scheme)
        return self

    def set_module_name(self, pattern: str, scheme: str | None) -> Self:
        """Select everything inside the modules whose path matches the glob `pattern`."""
        return self._select(selectors.by_module_name(pattern, self._scheme(scheme)))

    def set_module_type(self, kind: type[nn.Module], scheme: str | None) -> Self:
        """Select everything inside the modules of a class or its subclasses."""
        return self._select(selectors.by_module_type(kind, self._scheme(scheme)))

    def set_op(self, op: OpOverload | OpOverloadPacket, scheme: str | None) -> Self:
        """Select an operator as it stands in the exported graph, with its in-place form."""
        return self._select(selectors.by_op(op, self._scheme(scheme)))

    def set_node(self, pattern: str, scheme: str | None) -> Self:
        """Select the nodes of the exported graph whose name matches the glob `pattern`."""
        return self._select(selectors.by_node(pattern, self._scheme(scheme)))

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        if not is_body(model):
            self._check(model)
            if self.qat:
                own_parameters(model)
                reason, remedy = (
                    "it is folded with its running statistics, which stay frozen",
                    "Start from a trained model",
                )
                self._notes = [diagnostics.at(norm, Kind.NOTE, reason, remedy) for norm in freeze_norms(model)]
            rewrite(model, self.target.rewrites, self.rules, self._rewrite_scheme)
            model.meta[_SELECTORS_CHECKED] = True
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        if is_body(model):
            return model
        if not model.meta.pop(_SELECTORS_CHECKED, False):
            self._check(model)
        plan = self._solve(model)
        self.diagnostics, self._notes = self._notes + plan.diagnostics, []
        self._enforce()
        self._write(model, plan)
        for body in model.children():
            if isinstance(body, GraphModule):
                body.meta[_IS_BODY] = True
        diagnostics.warn(self.diagnostics, "quantizer.diagnostics")
        return model

    def validate(self, model: GraphModule) -> None:
        """`annotate` has checked the plan already, because `ComposableQuantizer` does not forward this call."""

    def _solve(self, model: GraphModule) -> Plan:
        return solver.solve(model.graph, self.target, self.rules, self._selection)

    def _enforce(self) -> None:
        if self.strict and (departures := diagnostics.departures(self.diagnostics)):
            raise QuantizationError(f"With strict=True, {diagnostics.summary(departures, 'quantizer.diagnostics')}")

    def _write(self, model: GraphModule, plan: Plan) -> None:
        annotate.write(model, plan, self.target, self._method_of, self.qat)

    def _rewrite_scheme(self, node: Node) -> Scheme | None:
        """A node is not rewritten if it stays in float, or if only the user has a rule for it."""
        if other_float_type(node) or (node.target in self.rules and node.target not in self.target.rules):
            return None
        return self._selection.request(node).scheme

    def _method_of(self, node: Node) -> methods.Method:
        return self._method

    def _scheme(self, name: str | None) -> Scheme | None:
        return None if name is None else self.target.scheme(name)

    def _select(self, selector: selectors.Selector) -> Self:
        self._selection.selectors.append(selector)
        return self

    def _check(self, model: GraphModule) -> None:
        require_float32_graph(model)
        self._selection.require_matches(model.graph)


def is_body(model: GraphModule) -> bool:
    """Whether this is the body of a loop, which torchao hands to the quantizer after the graph around it."""
    return _IS_BODY in model.meta


def require_float32_graph(model: GraphModule) -> None:
    """Refuse a graph that is prepared or converted already, or whose parameters have another float type."""
    observed = is_prepared(model)
    if observed or any(map(is_dequantize, model.graph.nodes)):
        raise QuantizationError(
            f"The graph is already {'prepared for quantization' if observed else 'quantized'}. "
            "Export the float model again and start from that."
        )
    for node in filter(is_float, model.graph.find_nodes(op="get_attr")):
        if isinstance(stored(node), nn.Parameter) and value(node).dtype != torch.float32:
            raise QuantizationError(
                f"The parameter '{node.target}' is {value(node).dtype}, and only float32 models are quantized. "
                "Call model.float() before exporting."
            )
