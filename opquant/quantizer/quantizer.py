"""The torchao quantizer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Self

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opquant.core import diagnostics
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.graph import DROPOUTS, arguments, is_float, other_float_type, own_tensors, stored, value
from opquant.core.qdq import is_dequantize
from opquant.core.schemes import Scheme
from opquant.core.torch_private import OpOverload, OpOverloadPacket
from opquant.observers import methods
from opquant.observers.base import is_prepared
from opquant.quantizer import annotate, reporting, selectors, solver
from opquant.quantizer.draft import Draft
from opquant.quantizer.plan import Plan
from opquant.report import Report
from opquant.rewrites.norms import freeze_norms
from opquant.rewrites.patterns import spell_out
from opquant.rewrites.pipeline import rewrite
from opquant.rules import OpQuantRule, Registry, shared
from opquant.targets import Target, get_target
from opquant.training import losses
from opquant.training.norms import Lifted, lift
from opquant.training.scaffold import Scaffold

_IS_BODY = "opquant_is_body"
_PROGRESS = "opquant_progress"
_DROPOUT = OpQuantRule(DROPOUTS, "Dropout", shared)  # in training only; converting removes it


@dataclass
class Progress:
    """What a graph carries from its rewrites to its annotation. A `Tuner` leaves its calibrated draft here."""

    notes: list[Diagnostic]
    draft: Draft | None = None
    norms: Mapping[str, Lifted] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, object]) -> "Progress":
        return Progress(list(self.notes))  # a draft speaks of the original's nodes


class OpQuantizer(Quantizer):
    """Quantizes an exported graph for `target` under `scheme`, through stock `prepare_pt2e` and `convert_pt2e`.

    Args:
        target: "htp:<SoC>", "lpai:<SoC>", "xnnpack", "ascend:<chip>", an installed backend's name, or a `Target`.
        scheme: activation bits, then weight bits, as in "16a8w". `None` leaves unselected nodes in float.
        qat: round in the forward pass, for `prepare_qat_pt2e`.
        rules: rules that take precedence over the target's, for this quantizer alone.
        strict: raise where an op would otherwise get another format or stay in float unasked.
        observer: how activation ranges are chosen: "mse", "minmax", "percentile", a `Percentile`, or a torchao
            observer class.
        learn_scales: in training, learn the scales of up to 8 bits (LSQ). By default they track the values.
        distributed: in training, keep ranges and norm statistics equal in all processes of `torch.distributed`.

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
        learn_scales: bool = False,
        distributed: bool = True,
    ) -> None:
        super().__init__()
        if learn_scales and not qat:
            raise QuantizationError("Scales are learned in training. Pass qat=True with learn_scales=True.")
        self.learn_scales = learn_scales
        self.distributed = distributed
        self._norms_learn = True
        self.target = get_target(target)
        self.qat = qat
        self.rules = self.target.rules.extended([_DROPOUT] if qat else []).extended(rules)
        self.strict = strict
        self.diagnostics: list[Diagnostic] = []
        self._annotated: Draft | None = None
        self._method = methods.resolve(observer)
        self._selection = selectors.Selection(self._scheme(scheme))

    @property
    def report(self) -> Report:
        """Of the graph that was prepared last. Ranges show once it is calibrated, and their findings once converted."""
        return self._report([], {})

    def set_global(self, scheme: str | None) -> Self:
        """Replace the default scheme."""
        self._selection.default = self._scheme(scheme)
        return self

    def set_module_name(self, pattern: str, scheme: str | None) -> Self:
        """Select everything inside the modules whose path matches the glob `pattern`."""
        return self._select(selectors.by_module_name(pattern, self._scheme(scheme)))

    def set_module_type(self, kind: type[nn.Module] | str, scheme: str | None) -> Self:
        """Select everything inside the modules of a class or its subclasses, or of the class with this name."""
        return self._select(selectors.by_module_type(kind, self._scheme(scheme)))

    def set_op(self, op: OpOverload | OpOverloadPacket, scheme: str | None) -> Self:
        """Select an operator as it stands in the exported graph, with its in-place form."""
        return self._select(selectors.by_op(op, self._scheme(scheme)))

    def set_node(self, pattern: str, scheme: str | None) -> Self:
        """Select the nodes of the exported graph whose name matches the glob `pattern`."""
        return self._select(selectors.by_node(pattern, self._scheme(scheme)))

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        is_tuned = _PROGRESS in model.meta and model.meta[_PROGRESS].draft is not None
        if not is_body(model) and not is_tuned:
            self._check(model)
            progress = self._for_training(model) if self.qat else Progress([])
            rewrite(model, self.target.rewrites, self.rules, self._rewrite_scheme, not self.target.runs_float)
            model.meta[_PROGRESS] = progress
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        if is_body(model):
            return model
        progress = self._progress(model)
        del model.meta[_PROGRESS]
        draft = progress.draft or self._draft(model)
        self.diagnostics = progress.notes + draft.plan.diagnostics
        self._enforce(self.diagnostics)
        self._annotated = draft
        if self.qat:
            scaffold = Scaffold(model, draft.observers, progress.norms, self.learn_scales, self.distributed)
            annotate.write(draft, scaffold.standins)
            scaffold.erect(calibrated=progress.draft is not None)
        else:
            annotate.write(draft, {})
        spell_out(model)
        for body in model.children():
            if isinstance(body, GraphModule):
                body.meta[_IS_BODY] = True
        diagnostics.warn(self.diagnostics, "quantizer.diagnostics")
        return model

    def validate(self, model: GraphModule) -> None:
        """`annotate` has checked the plan already, because `ComposableQuantizer` does not forward this call."""

    def _report(self, more: list[Diagnostic], measured: Mapping[str, reporting.Measured]) -> Report:
        if self._annotated is None:
            raise QuantizationError("There is no report before prepare_pt2e. For one without it, call opquant.check.")
        observers = dict.fromkeys(self._annotated.observers.values())
        late = [found for observer in observers if observer._settled for found in observer.findings()]
        scheme = str(self._selection.default or "float")
        return reporting.report(self._annotated, self.target, scheme, self.diagnostics + late + more, measured)

    def _for_training(self, model: GraphModule) -> Progress:
        own_tensors(model)
        reason, remedy = "it is a loss, which trains in float and is gone once converted", "Nothing needs doing"
        notes = [diagnostics.at(loss, Kind.NOTE, reason, remedy) for loss in losses.mark(model)]
        reason = "it draws random numbers, and will go on doing so in eval mode and once converted"
        remedy = "If it is meant for training only, such as stochastic depth, put its module in eval mode first"
        notes += [diagnostics.at(node, Kind.CHANGED, reason, remedy) for node in model.graph.nodes if _is_random(node)]
        lifted = lift(model) if self._norms_learn else {}
        reason, remedy = "it is folded with its running statistics, which stay frozen", "Start from a trained model"
        notes += [diagnostics.at(norm, Kind.NOTE, reason, remedy) for norm in freeze_norms(model)]
        return Progress(notes, norms=lifted)

    def _progress(self, model: GraphModule) -> Progress:
        if _PROGRESS not in model.meta:
            self._check(model)
        return model.meta.setdefault(_PROGRESS, Progress([]))

    def _has_annotated(self, model: GraphModule) -> bool:
        """For a graph that this quantizer has transformed."""
        return _PROGRESS not in model.meta

    def _solve(self, model: GraphModule, widened: Mapping[Node, Scheme] = MappingProxyType({})) -> Plan:
        """`widened` gives some nodes another scheme than the selectors do."""

        def request(node: Node) -> selectors.Request:
            return selectors.Request(widened[node], "tuning") if node in widened else self._selection.request(node)

        return solver.solve(model.graph, self.target, self.rules, request, skip=losses.is_part)

    def _draft(self, model: GraphModule, plan: Plan | None = None) -> Draft:
        return Draft.of(model, plan or self._solve(model), self.target, self._method_of)

    def _enforce(self, found: list[Diagnostic]) -> None:
        if self.strict and (departures := diagnostics.departures(found)):
            raise QuantizationError(f"With strict=True, {diagnostics.summary(departures, 'quantizer.diagnostics')}")

    def _rewrite_scheme(self, node: Node) -> Scheme | None:
        """A node is not rewritten if it stays in float, or if only the user has a rule for it."""
        if losses.is_part(node) or other_float_type(node):
            return None
        if node.target in self.rules and node.target not in self.target.rules:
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


def _is_random(node: Node) -> bool:
    """Dropout aside, which is switched with the mode."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    named = arguments(node)
    return not {"train", "dropout_p"} & named.keys() and named.get("training", True)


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
