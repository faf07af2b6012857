"""Reading an ExecuTorch `QuantRecipe` through its public calls."""

import copy
import types
from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opquant.calibration import methods
from opquant.compat.config import with_block
from opquant.core.formats import Granularity
from opquant.core.graph import makes_tensors
from opquant.core.schemes import Scheme


def read(recipe: Any, model: GraphModule) -> dict[str, tuple[Scheme, methods.Method, bool]]:
    """Per node name: the scheme, the range method and whether the recipe trains."""
    found = {}

    def record(node: Node, config: Any) -> None:
        found[node.name] = _translated(node, config)

    # The recipe annotates through the rules that it is given, so these only take note. Its callbacks run later.
    reader = copy.copy(recipe)
    reader.custom_quant_annotations = ()
    reader.initialize_default_strategy_ops({node.target for node in model.graph.nodes})
    nodes = [node for node in model.graph.nodes if makes_tensors(node)]
    view = types.SimpleNamespace(graph=types.SimpleNamespace(nodes=nodes))
    reader.annotate(view, defaultdict(lambda: types.SimpleNamespace(annotate_fn=record)))
    return found


def _bits(spec: Any) -> int | None:
    if spec is None:
        return None
    return torch.iinfo(spec.dtype).bits if spec.quant_max is None else (spec.quant_max - spec.quant_min).bit_length()


def _translated(node: Node, config: Any) -> tuple[Scheme, methods.Method, bool]:
    activation, weight = config.input_activation, config.weight
    granularity = Granularity.CHANNEL if weight.qscheme is torch.per_channel_symmetric else Granularity.TENSOR
    name = f"{_bits(activation) or 'fp16'}a{_bits(weight)}w"
    scheme = Scheme(name, _bits(activation), _bits(weight), granularity)
    if config.block_size is not None:
        scheme = with_block(scheme, node, config.block_size)
    if activation is None:
        return scheme, methods.LEAST_ERROR, False
    # With training, the spec holds a fake quantizer that wraps the observer.
    factory = activation.observer_or_fake_quant_ctr
    inner = factory.p.keywords.get("observer")
    centred = activation.qscheme is torch.per_tensor_symmetric
    return scheme, methods.Adjusted(inner or factory, centred), inner is not None
