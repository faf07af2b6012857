"""`QnnQuantizer`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opquant.compat import callbacks, recipes
from opquant.compat.config import ModuleQConfig, QuantDtype, method_for, scheme_for
from opquant.core.diagnostics import Diagnostic, Kind, at, summary
from opquant.core.errors import QuantizationError, suggest
from opquant.core.provenance import origin
from opquant.core.torch_private import OpOverload
from opquant.planning.planner import Planner
from opquant.planning.selectors import Request, Selection
from opquant.quantizer import adapter, annotations
from opquant.quantizer.adapter import is_body
from opquant.quantizer.handover import HANDOVER, Handover
from opquant.quantizer.quantizer import DROPOUT
from opquant.report import Report
from opquant.rewrites import layers
from opquant.rewrites.engine import replaces
from opquant.targets import Target, get_target
from opquant.training import losses


class _ByName(Selection):
    """Settings that were resolved on the exported graph, and hold for whatever its nodes are rewritten to."""

    def __init__(self) -> None:
        super().__init__(None)
        self.requests: dict[str, Request] = {}

    def request(self, node: Node) -> Request:
        return self.requests[origin(node).name]


class QnnQuantizer(Quantizer):
    """Takes the calls of ExecuTorch's class of this name. `diagnostics` and `report` are opquant's additions.

    With `strict`, a format that the SoC does not offer raises. Several SoCs get the formats of the oldest.
    """

    def __init__(self, backend: Any = "kHtpBackend", soc_model: Any = "SM8750", strict: bool = True) -> None:
        super().__init__()
        if getattr(backend, "name", backend) != "kHtpBackend":
            raise QuantizationError(f"opquant has no table for the QNN backend {backend!r}. Use kHtpBackend.")
        self.backend = backend
        self.soc_models = tuple(soc_model) if isinstance(soc_model, list | tuple | set) else (soc_model,)
        if not self.soc_models:
            raise QuantizationError("soc_model is empty. Name at least one SoC.")
        targets = (get_target(f"htp:{getattr(soc, 'name', soc)}") for soc in self.soc_models)
        self._target = min(targets, key=lambda target: target.version)
        self.strict = strict
        self.default_quant_config = ModuleQConfig()
        self.submodule_qconfig_list: Sequence[tuple[Callable[[Node], bool], ModuleQConfig]] = []
        self.block_size_map: Mapping[str, Sequence[int]] = {}
        self.custom_quant_annotations: Sequence[Callable[[GraphModule], Any]] = []
        self.discard_nodes: set[str] = set()
        self.diagnostics: list[Diagnostic] = []
        self._discard_ops: set[OpOverload] = set()
        self._recipe: Any = None
        self._linear_as_conv = False
        self._run: _Run | None = None
        self._annotated: adapter.Annotated | None = None

    @property
    def report(self) -> Report:
        return adapter.report_of(self._annotated)

    @property
    def recipe(self) -> Any:
        return self._recipe

    def set_default_quant_config(
        self,
        quant_dtype: QuantDtype,
        is_qat: bool = False,
        is_conv_per_channel: bool = False,
        is_linear_per_channel: bool = False,
        is_embedding_per_channel: bool = False,
        act_observer: Any = None,
        act_symmetric: bool = False,
        eps: float | None = None,
    ) -> None:
        switches = (is_conv_per_channel, is_linear_per_channel, is_embedding_per_channel)
        self.default_quant_config = ModuleQConfig(quant_dtype, is_qat, *switches, act_observer, act_symmetric, eps)

    def set_submodule_qconfig_list(
        self, submodule_qconfig_list: Sequence[tuple[Callable[[Node], bool], ModuleQConfig]]
    ) -> None:
        """The first predicate that holds for a node decides."""
        self.submodule_qconfig_list = submodule_qconfig_list

    def set_block_size_map(self, block_size_map: Mapping[str, Sequence[int]]) -> None:
        self.block_size_map = block_size_map

    def set_recipe(self, recipe: Any) -> None:
        """Take precisions from an ExecuTorch `QuantRecipe` instead of the configs."""
        self._recipe = recipe

    def set_convert_linear_to_conv2d(self, convert_linear_to_conv2d: bool) -> None:
        self._linear_as_conv = convert_linear_to_conv2d

    def add_custom_quant_annotations(self, custom_quant_annotations: Sequence[Callable[[GraphModule], Any]]) -> None:
        self.custom_quant_annotations = custom_quant_annotations

    def add_discard_nodes(self, nodes: Sequence[str]) -> None:
        self.discard_nodes = set(nodes)

    def add_discard_ops(self, ops: Sequence[OpOverload]) -> None:
        self._discard_ops.update(ops)

    def get_supported_ops(self) -> set[Any]:
        """The operators that have a rule or a rewrite of their own. Others may still decompose into these."""
        return {*self._target.rules, *(op for rewrite in self._target.rewrites for op in rewrite.ops)}

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        if is_body(model):
            return model
        self._run = _Run(self, model)
        adapter.transform(model, self._run.planner, self._run.training)
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        if is_body(model):
            return model
        run, self._run = self._run or _Run(self, model), None
        self._annotated = run.annotate(model)
        self.diagnostics = self._annotated.diagnostics
        return model

    def validate(self, model: GraphModule) -> None:
        """`annotate` has checked the plan already."""


class _Run:
    """The settings, resolved for one graph."""

    def __init__(self, settings: QnnQuantizer, model: GraphModule) -> None:
        selection, methods = _ByName(), {}
        from_recipe = recipes.read(settings.recipe, model) if settings.recipe else {}
        qat = any(trains for _, _, trains in from_recipe.values())
        for node in model.graph.nodes:
            config = next((c for holds, c in settings.submodule_qconfig_list if holds(node)), None)
            setting = "a submodule config" if config else None
            config = config or settings.default_quant_config
            block = settings.block_size_map.get(node.name)
            scheme = scheme_for(config, node, settings._target, block, bool(settings.block_size_map))
            method = method_for(config)
            if node.name in from_recipe:
                (scheme, method, _), setting = from_recipe[node.name], "the recipe"
            discarded = node.name in settings.discard_nodes or node.target in settings._discard_ops
            selection.requests[node.name] = Request(None, "a discard list") if discarded else Request(scheme, setting)
            methods[node.name] = method
            qat |= config.is_qat and not from_recipe
        target = _with_convs(settings._target) if settings._linear_as_conv else settings._target
        rules = target.rules.extended([DROPOUT] if qat else [])
        self.planner = Planner(target, rules, selection, lambda node: methods[origin(node).name], losses.is_part)
        self._settings, self._edits = settings, (settings.recipe or settings).custom_quant_annotations
        self.training = adapter.Training(norms_learn=not self._edits) if qat else None  # callbacks need folded layers
        self._ignored = list(_ignored(settings, model.graph))

    def annotate(self, model: GraphModule) -> adapter.Annotated:
        if self._edits:
            callbacks.claim(model, lambda: annotations.write(self.planner.plan(model), {}), self._edits)
        handover = model.meta.get(HANDOVER, Handover())
        model.meta[HANDOVER] = replace(handover, notes=(*handover.notes, *self._ignored))
        return adapter.annotate(model, self.planner, self.training, self._accept)

    def _accept(self, found: list[Diagnostic]) -> None:
        changed = [each for each in found if each.kind is Kind.CHANGED and each not in self._ignored]
        if changed and self._settings.strict:
            raise QuantizationError(f"With strict=True, {summary(changed, 'a run with strict=False')}")


def _with_convs(target: Target) -> Target:
    return replace(target, rewrites=(*target.rewrites, replaces(torch.ops.aten.linear.default)(layers.linear_as_conv)))


def _ignored(settings: QnnQuantizer, graph: Graph) -> Iterator[Diagnostic]:
    names = {node.name: node for node in graph.nodes if node.op == "call_function"}
    for call, given in (("set_block_size_map", settings.block_size_map), ("add_discard_nodes", settings.discard_nodes)):
        for name in sorted(set(given) - set(names)):
            reason = f"{call} names {name!r}, which matches nothing in the graph"
            yield Diagnostic(name, "", reason, suggest(name, names).rstrip(".?"), Kind.CHANGED)
    for holds, _ in settings.submodule_qconfig_list:
        if not any(map(holds, names.values())):
            reason = f"the submodule predicate {holds} matches nothing in the graph"
            yield Diagnostic("", "", reason, "Check it against model.named_modules()", Kind.CHANGED)
    configs = (settings.default_quant_config, *(config for _, config in settings.submodule_qconfig_list))
    if any(config.is_embedding_per_channel for config in configs):
        reason = "is_embedding_per_channel has no effect: a table shares the encoding of the rows that are read from it"
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default):
            yield at(node, Kind.CHANGED, reason, "For a finer table, give the embedding 16-bit activations")
