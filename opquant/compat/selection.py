"""Translating a script's configs or recipe into a scheme for each node, and reporting where the plan differs."""

import copy
import types
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from opquant.calibration import methods
from opquant.compat.config import QuantDtype
from opquant.core import graph as fx
from opquant.core.demand import Role
from opquant.core.diagnostics import NOTHING_TO_DO, Diagnostic, Kind, at
from opquant.core.errors import QuantizationError, suggest
from opquant.core.formats import Format, Granularity
from opquant.core.provenance import origin
from opquant.core.schemes import Scheme
from opquant.planning.plan import Solution
from opquant.planning.selectors import Request, Selection
from opquant.targets.htp import toolchain

aten = torch.ops.aten

_WIDEST = 16  # a spec of int32 with no limits stands for uint16


class ConfigSelection(Selection):
    """The scheme and the calibration method that a script asks for at each node.

    They are resolved on the exported graph and stored by name, so they hold for whatever a node is rewritten to.
    `settings` is a `QnnQuantizer`. Its configs and its recipe may be ExecuTorch's own.
    """

    def __init__(self, settings: Any, graph: Graph, linear_as_conv: bool, discarded: Container[Any]) -> None:
        super().__init__(None)
        self._training: dict[str, bool] = {}
        self._requests: dict[str, Request] = {}
        self._methods: dict[str, methods.Method] = {}
        self._unlike_executorch: dict[str, str] = {}
        self._unedited: dict[int, Any] = {}
        seen, aliases = _with_convs(graph) if linear_as_conv else (graph, {})
        from_recipe = _read(settings.recipe, seen) if settings.recipe else {}
        for node in seen.nodes:
            names = [node.name, aliases.get(node.name)]
            if node in from_recipe:
                self.add(node, from_recipe[node], "the recipe")
            else:
                block = next(filter(None, map(settings.block_size_map.get, names)), None)
                self._add_configured(node, settings, block, node.name in aliases)
            ops = [node.target, aten.linear.default] if node.name in aliases else [node.target]
            if settings.discard_nodes.intersection(names) or any(op in discarded for op in ops):
                self._requests[node.name] = Request(None, "a discard list")
        self.trains = any(self._training[node.name] for node in from_recipe or seen.nodes)
        self.unmatched = list(_unmatched(settings, seen, aliases))

    def request(self, node: Node) -> Request:
        return self._requests[origin(node).name]

    def method(self, node: Node) -> methods.Method:
        return self._methods[origin(node).name]

    def add(self, node: Node, config: Any, setting: str | None) -> None:
        """Record what `config`, a `QuantizationConfig`, asks for at `node`. `setting` names its source in messages."""
        name, data = origin(node).name, config.input_activation
        # For a table, a setting keeps the planner from giving it the width of its readers.
        setting = setting or ("the default config" if node.target is aten.embedding.default else None)
        self._requests[name] = Request(_scheme(node, config), setting)
        if data is None:
            self._methods[name] = methods.LEAST_ERROR
        else:
            observer = _inner_observer(data) or data.observer_or_fake_quant_ctr
            self._methods[name] = methods.Adjusted(observer, data.qscheme is torch.per_tensor_symmetric)
        self._training[name] = _inner_observer(data or config.weight) is not None

    def differences(self, solution: Solution) -> Iterator[Diagnostic]:
        """Yield a diagnostic for each weight or table whose format differs from the script's, or from ExecuTorch's."""
        known = {diagnostic.node: diagnostic for diagnostic in solution.diagnostics}
        for node, op in solution.ops.items():
            operand = op.demand.with_role(Role.WEIGHT) or op.demand.with_role(Role.TABLE)
            scheme, why = self.request(node).scheme, known.get(node.name)
            format = op.formats[operand.port] if operand else None
            if format is None or scheme is None or not _has_weight(origin(node).target):
                continue
            if not _is_as_asked(format, scheme) and (why is None or why.kind is Kind.NOTE):
                blocks = (
                    f" in blocks of {scheme.block_size}"
                    if scheme.block_size
                    else f" per {scheme.granularity.name.lower()}"
                )
                reason = (
                    f"the script asks for {scheme.weight_bits}-bit weights{blocks}, and the nearest here is {format}"
                )
                yield at(node, Kind.CHANGED, reason, "To accept this, ask for that format")
            elif reason := self._unlike_executorch.get(origin(node).name, ""):
                yield at(node, Kind.NOTE, f"{reason}, so its weights are {format}", NOTHING_TO_DO)

    def _add_configured(self, node: Node, settings: Any, block: Sequence[int] | None, was_linear: bool) -> None:
        """Record what the first matching submodule config, or else the default config, asks for at `node`."""
        matched = next((config for holds, config in settings.submodule_qconfig_list if holds(node)), None)
        config, op = matched or settings.default_quant_config, node.target
        per_channel = config.use_per_channel_weight_quant_ops
        if was_linear and op not in per_channel and aten.linear.default in per_channel:
            op = aten.linear.default
            self._unlike_executorch[node.name] = "unlike in ExecuTorch, is_linear_per_channel still holds for it"
        elif op not in config.op_axis_dict and str(op).startswith("aten.conv"):
            op = aten.conv2d.default
        is_in_blocks = config.quant_dtype == QuantDtype.use_16a4w_block and not settings.block_size_map
        if is_in_blocks and _has_weight(op) and op is not aten.embedding.default:
            block = ()
            self._unlike_executorch[node.name] = "unlike in ExecuTorch, use_16a4w_block needs no map of block sizes"
        if id(config) not in self._unedited:
            self._unedited[id(config)] = replace(config)
        chosen, unedited = (_chosen(variant, op, block) for variant in (config, self._unedited[id(config)]))
        self.add(node, replace(chosen, block_size=block), "a submodule config" if matched else None)
        self._training[node.name] = config.is_qat
        if repr(chosen.input_activation) == repr(unedited.input_activation):
            self._methods[node.name] = _method(config)


def _chosen(config: Any, op: Any, block: Sequence[int] | None) -> Any:
    """Return the `QuantizationConfig` that a `ModuleQConfig` has for an operator."""
    if block is not None and hasattr(config, "per_block_quant_config_list"):
        return config.per_block_quant_config_list[config.op_axis_dict.get(op, 0)]
    axis = config.use_per_channel_weight_quant_ops.get(op)
    return config.quant_config if axis is None else config.per_channel_quant_config_list[axis]


def _method(config: Any) -> methods.Method:
    observer = config.act_observer
    if observer is not None and config.eps:
        observer = observer.with_args(eps=config.eps)
    return methods.Adjusted(methods.resolve(observer or methods.LEAST_ERROR), config.act_symmetric, config.eps or 0.0)


def _scheme(node: Node, config: Any) -> Scheme:
    """Return the scheme that `config` asks for at `node`. A `block_size` of `()` leaves the size to the table."""
    activations, weights, block = _bits(config.input_activation), _bits(config.weight), config.block_size
    per_channel = config.weight is not None and config.weight.qscheme is torch.per_channel_symmetric
    if node.target is aten.embedding.default and not config.per_channel_embedding:
        weights, per_channel, block = activations, False, None
    name = f"{activations or 'fp16'}a{weights or 'fp16'}w"
    if not _has_weight(node.target):
        return Scheme(name, activations, weights)  # the weights that stand for a pool are opquant's own choice
    if block is None:
        return Scheme(name, activations, weights, Granularity.CHANNEL if per_channel else Granularity.TENSOR)
    if block and (len(block) < 2 or block[0] != 1):
        raise QuantizationError(
            f"The block {tuple(block)} does not suit node '{node.name}'. "
            "A block holds some inputs of one output channel, as (1, 32) or (1, 32, 1, 1) does."
        )
    return Scheme(f"{name}_block", activations, weights, Granularity.BLOCK, block[1] if block else None)


def _has_weight(op: Any) -> bool:
    return str(op).startswith(("aten.conv", "aten.linear.", "aten.embedding."))


def _bits(spec: Any) -> int | None:
    if spec is None:
        return None
    bits = torch.iinfo(spec.dtype).bits if spec.quant_max is None else (spec.quant_max - spec.quant_min).bit_length()
    return min(bits, _WIDEST)


def _inner_observer(spec: Any) -> Any:
    """Return the observer inside a training spec's fake quantizer, or `None` for any other spec."""
    bound = getattr(getattr(spec, "observer_or_fake_quant_ctr", None), "p", None)
    return bound and bound.keywords.get("observer")


def _is_as_asked(format: Format, scheme: Scheme) -> bool:
    if scheme.granularity is Granularity.BLOCK and scheme.block_size is None:
        return format.bits == scheme.weight_bits
    return (format.bits, format.granularity, format.block_size) == (
        scheme.weight_bits,
        scheme.granularity,
        scheme.block_size,
    )


def _with_convs(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Return a copy of the graph in which linear layers are convs, as after ExecuTorch's pass, and their aliases.

    The copy is only for predicates and recipes to look at. Each layer keeps its name, and its alias is the name that
    ExecuTorch gives it.
    """
    graph, aliases = copy.deepcopy(graph), {}
    for index, node in enumerate([node for node in graph.nodes if node.target is aten.linear.default]):
        node.target, aliases[node.name] = aten.conv2d.default, f"conv2d_default_{index}" if index else "conv2d_default"
        if stack := node.meta.get("nn_module_stack"):
            key, (path, kind) = list(stack.items())[-1]
            node.meta["nn_module_stack"] = stack | {key: (f"{path}.conv", kind)}
    return graph, aliases


def _read(recipe: Any, graph: Graph) -> dict[Node, Any]:
    """Return the config of each node, read from an ExecuTorch `QuantRecipe` through its public calls."""
    configs: dict[Node, Any] = {}

    def record(node: Node, config: Any) -> None:
        configs[node] = copy.copy(config)

    # The recipe annotates through the rules that it is given, so these only record the configs.
    # Its callbacks run later.
    reader, nodes = copy.copy(recipe), [node for node in graph.nodes if fx.makes_tensors(node)]
    reader.custom_quant_annotations = ()
    reader.initialize_default_strategy_ops({node.target for node in nodes})
    view = types.SimpleNamespace(graph=types.SimpleNamespace(nodes=nodes))
    rules = defaultdict[Any, Any](lambda: types.SimpleNamespace(annotate_fn=record))
    try:
        reader.annotate(view, rules)
    except OSError:  # for a table per channel, the recipe looks for an SDK and asks for its version
        with toolchain.activated():
            reader.annotate(view, rules)
    return configs


def _unmatched(settings: Any, graph: Graph, aliases: Mapping[str, str]) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each node name or submodule predicate in the settings that matches nothing."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    names = [*(node.name for node in nodes), *aliases.values()]
    for call, given in (("set_block_size_map", settings.block_size_map), ("add_discard_nodes", settings.discard_nodes)):
        for name in sorted(set(given) - set(names)):
            reason = f"{call} names {name!r}, which matches nothing in the graph"
            yield Diagnostic(name, "", reason, suggest(name, names).rstrip(".?"), Kind.CHANGED)
    for holds, _ in settings.submodule_qconfig_list:
        if not any(map(holds, nodes)):
            reason = f"the submodule predicate {holds} matches nothing in the graph"
            yield Diagnostic("", "", reason, "Check it against model.named_modules()", Kind.CHANGED)
