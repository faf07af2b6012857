"""`QnnQuantizer`, which offers the interface of ExecuTorch's quantizer on top of opquant's planner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opquant.compat import callbacks
from opquant.compat.config import ModuleQConfig, QuantDtype
from opquant.compat.selection import ConfigSelection
from opquant.core.diagnostics import Diagnostic, Kind, summary
from opquant.core.errors import QuantizationError
from opquant.core.provenance import origin
from opquant.core.torch_private import OpOverload
from opquant.planning.planner import Planner
from opquant.quantizer import adapter, annotations
from opquant.quantizer.adapter import is_body
from opquant.quantizer.handover import HANDOVER, Handover
from opquant.quantizer.quantizer import DROPOUT
from opquant.report import Report
from opquant.rewrites import layers
from opquant.rewrites.engine import replaces
from opquant.targets import Target, get_target
from opquant.targets.htp import scripts
from opquant.training import losses
from opquant.validators import Row, Table

_BACKENDS = {"kHtpBackend": "htp", "kLpaiBackend": "lpai"}


@dataclass(frozen=True)
class _OpInfo:
    """A replacement for the op queries that ExecuTorch makes to Qualcomm's SDK, answered from opquant's table."""

    table: Table

    def get_all_supported_ops(self) -> list[str]:
        return list(dict.fromkeys(row.op for row in self.table))

    def get_op_info(self, op_name: str) -> list[Row]:
        return list(self.table.rows(op_name))


class QnnQuantizer(Quantizer):
    """A drop-in replacement for ExecuTorch's class of this name. `diagnostics` and `report` are opquant's additions.

    With `strict`, asking for a format that the SoC does not offer raises an error. If `soc_model` lists several SoCs,
    the formats are those of the oldest.
    """

    def __init__(self, backend: Any = "kHtpBackend", soc_model: Any = "SM8750", strict: bool = True) -> None:
        super().__init__()
        if (engine := _BACKENDS.get(getattr(backend, "name", backend))) is None:
            raise QuantizationError(
                f"opquant has no table for the QNN backend {backend!r}. Use {' or '.join(_BACKENDS)}."
            )
        self.backend = backend
        self.soc_models = tuple(soc_model) if isinstance(soc_model, list | tuple | set) else (soc_model,)
        if not self.soc_models:
            raise QuantizationError("soc_model is empty. Name at least one SoC.")
        targets = (get_target(f"{engine}:{getattr(soc, 'name', soc)}") for soc in self.soc_models)
        self._target = min(targets, key=lambda target: target.version)
        self.strict = strict
        # The operators that have a rule or a rewrite of their own. Others may still decompose into these.
        self.supported_ops = {*self._target.rules, *(op for rewrite in self._target.rewrites for op in rewrite.ops)}
        self.quant_ops = set(self.supported_ops)
        self.backend_opinfo = _OpInfo(self._target.table)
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

    @property
    def soc_info(self) -> Any:
        """ExecuTorch's record of the oldest SoC."""
        return scripts.soc_info(self._target.name.partition(":")[2])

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
        """Set the pairs of a predicate and a config.

        A node takes the config of the first predicate that holds for it.
        """
        self.submodule_qconfig_list = submodule_qconfig_list

    def set_block_size_map(self, block_size_map: Mapping[str, Sequence[int]]) -> None:
        self.block_size_map = block_size_map

    def set_recipe(self, recipe: Any) -> None:
        """Take precisions from an ExecuTorch `QuantRecipe` instead of the configs."""
        self._recipe = recipe

    def set_convert_linear_to_conv2d(self, convert_linear_to_conv2d: bool) -> None:
        """Make each linear layer a 1x1 conv, to which the settings and recipes for convs then apply."""
        self._linear_as_conv = convert_linear_to_conv2d

    def add_custom_quant_annotations(self, custom_quant_annotations: Sequence[Callable[[GraphModule], Any]]) -> None:
        self.custom_quant_annotations = custom_quant_annotations

    def add_discard_nodes(self, nodes: Sequence[str]) -> None:
        self.discard_nodes = set(nodes)

    def add_discard_ops(self, ops: Sequence[OpOverload]) -> None:
        self.quant_ops.difference_update(ops)
        self._discard_ops.update(op for op in ops if op not in self.supported_ops)

    def get_supported_ops(self) -> set[Any]:
        return self.supported_ops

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
        if self._annotated is not None and not is_body(model):
            self._annotated.conclude()

    def _discarded(self) -> set[Any]:
        return self._discard_ops | (self.supported_ops - self.quant_ops)


class _Run:
    """A `QnnQuantizer`'s settings, resolved for one graph."""

    def __init__(self, settings: QnnQuantizer, model: GraphModule) -> None:
        self._selection = ConfigSelection(settings, model.graph, settings._linear_as_conv, settings._discarded())
        target = _with_convs(settings._target) if settings._linear_as_conv else settings._target
        rules = target.rules.extended([DROPOUT] if self._selection.trains else [])
        self.planner = Planner(target, rules, self._selection, self._selection.method, losses.is_part)
        self._strict, self._edits = settings.strict, (settings.recipe or settings).custom_quant_annotations
        # Callbacks expect the norms to be folded into their layers, so with callbacks the norms do not learn.
        self.training = adapter.Training(norms_learn=not self._edits) if self._selection.trains else None

    def annotate(self, model: GraphModule) -> adapter.Annotated:
        if self._edits:
            in_blocks = callbacks.claim(model, lambda: annotations.write(self.planner.plan(model), {}), self._edits)
            for node, config in in_blocks.items():
                self._selection.add(node, config, "a callback")
        notes = [*self._selection.unmatched, *self._selection.differences(self.planner.solve(model))]
        # A table that is wider than asked is as accurate and runs as well, so it is no reason to stop.
        tables = {node.name for node in model.graph.nodes if origin(node).target is torch.ops.aten.embedding.default}

        def accept(findings: list[Diagnostic]) -> None:
            changed = [
                finding
                for finding in findings
                if finding.kind is Kind.CHANGED and finding not in notes and finding.node not in tables
            ]
            if changed and self._strict:
                raise QuantizationError(f"With strict=True, {summary(changed, 'a run with strict=False')}")

        handover = model.meta.get(HANDOVER, Handover())
        model.meta[HANDOVER] = replace(handover, notes=(*handover.notes, *notes))
        return adapter.annotate(model, self.planner, self.training, accept)


def _with_convs(target: Target) -> Target:
    return replace(target, rewrites=(*target.rewrites, replaces(torch.ops.aten.linear.default)(layers.linear_as_conv)))
