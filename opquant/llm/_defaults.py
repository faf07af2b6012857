"""The settings of `opquant.quantize` that a generative model and its cache need."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from opquant.api.settings import overridden
from opquant.core import provenance
from opquant.core.errors import QuantizationError
from opquant.core.schemes import Scheme
from opquant.language import LanguageBackend
from opquant.llm import _experts, _hosts, _weights
from opquant.planning.selectors import Request, class_name
from opquant.quantizer.quantizer import OpQuantizer, planner_of
from opquant.rules import Registry
from opquant.targets import Target

Parts = Mapping[str, nn.Module]  # the modules that the decoder calls, by path; a selector must name one of those

_SMALL_TABLE = 2**14  # values, as of a position bias; such a table keeps the default of 8 bits
_SCALE_BITS = 0.5  # per weight, in blocks of 32
_LOOKUP = torch.ops.aten.embedding.default


def completed(
    settings: dict[str, Any],
    chip: Target,
    scheme: Scheme,
    is_stated: bool,
    backend: LanguageBackend,
    model: Any,
    called: Parts,
) -> dict[str, Any]:
    """Return the user's `settings`, with the defaults for this model. `is_stated` if they named the scheme."""
    defaults: dict[str, Any] = {"objective": "kl"}
    wider, given = at_8_bits(chip, scheme), settings.get("overrides") or {}
    overrides: dict[Any, Any] = dict.fromkeys(_experts.routers(model), None if chip.runs_float else wider.name)
    if scheme.dynamic and backend.shape.encoder and any(isinstance(part, nn.Conv1d) for part in model.modules()):
        overrides[nn.Conv1d] = None  # a speech encoder's stem is small, and no dynamic kernel takes one axis
    overrides |= (tied := _tied(model, called, settings, chip, scheme, backend))
    if settings.get("max_bytes") is None:  # a budget chooses these itself
        tables = (part.weight for path, part in called.items() if isinstance(part, nn.Embedding) and path not in tied)
        # A selector that is left with only a small table, which may stay in float, would be reported as idle.
        if not tied or not scheme.activation_bits or any(table.numel() > _SMALL_TABLE for table in tables):
            overrides[_LOOKUP] = backend.table_scheme(scheme)
        overrides |= _for_wide_grids(called, wider, scheme, is_stated)
        if backend.shape.images and wider != scheme:
            overrides |= dict.fromkeys(_hosts.vision_paths(model, backend.shape), wider.name)
        may_widen = (scheme.weight_bits or 8) < 8 and settings.get("effort") != "low" and not settings.get("strict")
        defaults |= {"spare_bits": backend.TIED_SPARE_BITS if tied else backend.SPARE_BITS} if may_widen else {}
    rules = Registry(backend.rules()).extended(settings.get("rules", ()))
    return defaults | settings | {"overrides": {**backend.overrides(), **overrides, **given}, "rules": rules}


def at_8_bits(chip: Target, scheme: Scheme) -> Scheme:
    """Return the target's scheme with the activations of `scheme` and weights of at least 8 bits."""
    alike = (
        other
        for other in chip.schemes
        if (other.activation_bits, other.dynamic) == (scheme.activation_bits, scheme.dynamic)
    )
    return (
        scheme if (scheme.weight_bits or 8) >= 8 else next((other for other in alike if other.weight_bits == 8), scheme)
    )


def _tied(
    model: Any, called: Parts, settings: Mapping[str, Any], chip: Target, scheme: Scheme, backend: LanguageBackend
) -> dict[str, str | None]:
    """Return one scheme for the head and the tables that are tied to it, if the program can or must store them once.

    That is the scheme which the user's `overrides` give to one of them, or else `scheme` at 8 bits. The table keeps
    the scheme's own bits if it lies on such a grid, or if `max_bytes` has no room for more.
    """
    head, bits = model.get_output_embeddings(), scheme.weight_bits or 8
    holders = {path: module for path, module in called.items() if getattr(module, "weight", None) is head.weight}
    if len(holders) < 2 or head not in holders.values():
        return {}
    requests = (_request(settings.get("overrides") or {}, chip, *holder) for holder in holders.items())
    asked = {request.scheme.name if request.scheme else None for request in requests if request.setting}
    if len(asked) > 1 and chip.takes_only_codes:
        raise QuantizationError(
            f"{' and '.join(holders)} are tied, so a file for {chip.name} holds them as one tensor. Give them one "
            "scheme in overrides=."
        )
    least, grid = _bytes_at(model, bits) + head.weight.numel() * (8 - bits) / 8, _weights.grid_of_layer(head)
    is_cramped = bits in backend.TIED_BITS and least > (settings.get("max_bytes") or math.inf)
    name, *others = asked or {(scheme if is_cramped or (grid and grid.bits <= bits) else at_8_bits(chip, scheme)).name}
    is_tied = name and not others and chip.scheme(name).weight_bits in backend.TIED_BITS
    return dict.fromkeys(holders, name) if is_tied or chip.takes_only_codes else {}


def _bytes_at(model: nn.Module, bits: int) -> float:
    """Estimate the bytes of a model whose matrices have so many bits."""
    matrices = sum(weight.numel() for weight in model.parameters() if weight.dim() > 1)
    others = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers())) - matrices
    return matrices * (bits + _SCALE_BITS) / 8 + others * torch.float32.itemsize


def _request(overrides: Mapping[Any, Any], chip: Target, path: str, module: nn.Module) -> Request:
    """Return what `overrides` will give to the table or linear layer `module` at `path`, once the model is exported."""
    node = Graph().call_function(_LOOKUP if isinstance(module, nn.Embedding) else torch.ops.aten.linear.default)
    provenance.from_json(node, {"modules": [(path, class_name(type(module)))]})
    return planner_of(overridden(OpQuantizer(chip, None), overrides)).selection.request(node)


def _for_wide_grids(called: Parts, wider: Scheme, scheme: Scheme, is_stated: bool) -> dict[str, str]:
    """Return `wider` for the layers that are quantized already with more bits than a default scheme has."""
    grids = ((path, _weights.grid_of_layer(module)) for path, module in called.items() if not is_stated)
    return {path: wider.name for path, grid in grids if grid and grid.bits > (scheme.weight_bits or 8)}
