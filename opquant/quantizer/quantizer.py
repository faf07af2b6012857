"""The torchao quantizer."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from torch import nn
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantizer import Quantizer

from opquant.calibration import methods
from opquant.core import constants, diagnostics
from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding
from opquant.core.graph import DROPOUTS
from opquant.core.schemes import AUTO, Scheme
from opquant.core.torch_private import OpOverload, OpOverloadPacket
from opquant.observers.observer import PLANNED
from opquant.planning import selectors
from opquant.planning.planner import Planner
from opquant.quantizer import adapter
from opquant.quantizer.handover import HANDOVER, Handover
from opquant.report import Report
from opquant.rules import OpQuantRule, Registry, shared
from opquant.targets import Target, get_target
from opquant.training import losses

DROPOUT = OpQuantRule(DROPOUTS, "Dropout", shared)  # in training only; converting removes it


class OpQuantizer(Quantizer):
    """Quantizes an exported graph for `target` under `scheme`, through stock `prepare_pt2e` and `convert_pt2e`.

    Args:
        target: "htp:<SoC>", "lpai:<SoC>", "xnnpack", "ascend:<chip>", an installed backend's name, or a `Target`.
        scheme: activation bits, then weight bits, as in "16a8w". `None` leaves unselected nodes in float. "auto"
            is "8a8w", except that without `qat`, XNNPACK gets static or dynamic activations layer by layer.
        qat: round in the forward pass, for `prepare_qat_pt2e`.
        rules: rules that take precedence over the target's, for this quantizer alone.
        strict: raise where an op would otherwise get another format or stay in float unasked.
        observer: how activation ranges are chosen: "mse", "minmax", "percentile", a `Percentile`, or a torchao
            observer class.
        learn_scales: in training, learn the scales of up to 8 bits (LSQ). By default they track the values.
        distributed: in training, keep ranges and norm statistics equal in all processes of `torch.distributed`.
        encodings: fixed encodings for some activations, by their names in `Result.encodings`. With them, two graphs
            give a cache or another shared tensor one encoding.

    Selectors take precedence in this order: node, module name, module type, op, the default scheme. Of two module
    types the inner wins; otherwise the later call does. The scheme `None` means float.
    """

    def __init__(
        self,
        target: str | Target,
        scheme: str | None = AUTO.name,
        *,
        qat: bool = False,
        rules: Registry | Iterable[OpQuantRule] = (),
        strict: bool = False,
        observer: methods.Method = methods.LEAST_ERROR,
        learn_scales: bool = False,
        distributed: bool = True,
        encodings: Mapping[str, Encoding] | None = None,
    ) -> None:
        super().__init__()
        if learn_scales and not qat:
            raise QuantizationError("Scales are learned in training. Pass qat=True with learn_scales=True.")
        self.learn_scales = learn_scales
        self.distributed = distributed
        self.target = get_target(target)
        self.qat = qat
        self.rules = self.target.rules.extended([DROPOUT] if qat else []).extended(rules)
        self.strict = strict
        self.diagnostics: list[Diagnostic] = []
        self._given = dict(encodings or {})
        for name, encoding in self._given.items():
            if not isinstance(encoding, Encoding):
                raise QuantizationError(
                    f"encodings= takes entries of a result's encodings, and {name!r} has {encoding!r}."
                )
        self._annotated: adapter.Annotated | None = None
        self._method = methods.resolve(observer)
        self._selection = selectors.Selection(self._scheme(scheme))

    @property
    def report(self) -> Report:
        """The report on the graph that was prepared last.

        It shows ranges once that graph is calibrated, and the findings about them once it is converted.
        """
        return adapter.report_of(self._annotated)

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
        adapter.transform(model, planner_of(self), self._training)
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        if not adapter.is_body(model):
            graph = constants.copy_of(model)
            self._annotated = adapter.annotate(model, planner_of(self), self._training, self._accept)
            self._annotated.as_planned = {node.name: node for node in graph.graph.nodes}
            model.meta[PLANNED] = Planned(graph, graph.meta.pop(HANDOVER, Handover()), self._settings())
            self.diagnostics = self._annotated.diagnostics
        return model

    def validate(self, model: GraphModule) -> None:
        """Report the diagnostics, unless that has happened already.

        Nothing depends on this call, which `ComposableQuantizer` does not forward.
        """
        if self._annotated is not None and not adapter.is_body(model):
            self._annotated.conclude()

    @property
    def _training(self) -> adapter.Training | None:
        return adapter.Training(self.learn_scales, self.distributed) if self.qat else None

    def _settings(self) -> Self:
        """Return a quantizer with the present settings, which later calls of this one do not change."""
        twin = copy.copy(self)
        twin._annotated, twin._selection = None, copy.copy(self._selection)
        twin._selection.selectors = list(self._selection.selectors)
        return twin

    def _accept(self, findings: list[Diagnostic]) -> None:
        self.diagnostics = findings
        if self.strict and (departures := diagnostics.departures(findings)):
            raise QuantizationError(f"With strict=True, {diagnostics.summary(departures, 'quantizer.diagnostics')}")

    def _scheme(self, name: str | None) -> Scheme | None:
        scheme = None if name is None else self.target.scheme(name)
        return self.target.scheme("8a8w") if scheme == AUTO and self.qat else scheme

    def _select(self, selector: selectors.Selector) -> Self:
        self._selection.selectors.append(selector)
        return self


@dataclass(frozen=True)
class Planned:
    """What a prepared model was planned from: its rewritten `graph` without observers, and the quantizer's settings.

    The graph's tensors may be out of date. Copies of the prepared model share this record, and pickles drop it.
    """

    graph: GraphModule
    handover: Handover
    quantizer: OpQuantizer

    def __deepcopy__(self, memo: dict[int, object]) -> "Planned":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def planner_of(quantizer: OpQuantizer) -> Planner:
    """Return a planner with the quantizer's present settings."""
    target, rules, selection, method = quantizer.target, quantizer.rules, quantizer._selection, quantizer._method
    return Planner(target, rules, selection, lambda node: method, losses.is_part, quantizer._given)


def method_of(quantizer: OpQuantizer) -> methods.Method:
    return quantizer._method
