"""The settings of `opquant.quantize` that a generative model and its cache need."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from opquant.core.schemes import Scheme
from opquant.language import LanguageBackend
from opquant.llm import _experts, _hosts, _weights
from opquant.rules import Registry
from opquant.targets import Target

Parts = Mapping[str, nn.Module]  # the modules that the decoder calls, by path; a selector must name one of those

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
    overrides |= (tied := _tied(model.get_output_embeddings(), called, given, chip, scheme, backend))
    if settings.get("max_bytes") is None:  # a budget chooses these itself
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
    head: Any, called: Parts, given: Mapping[Any, Any], chip: Target, scheme: Scheme, backend: LanguageBackend
) -> dict[str, str]:
    """Return one scheme for the head and the tables that are tied to it, if the program can store them once.

    That is the scheme which the user has `given` to one of them, or else `scheme` at 8 bits. A table that lies on a
    grid of the scheme's own bits keeps those.
    """
    paths = [path for path, module in called.items() if getattr(module, "weight", None) is head.weight]
    grid = _weights.grid_of_layer(head)
    usual = scheme if grid and grid.bits <= (scheme.weight_bits or 0) else at_8_bits(chip, scheme)
    name = next((given[key] for key in (*paths, _LOOKUP, nn.Embedding, "*") if key in given), usual.name)
    bits = next((other.weight_bits for other in chip.schemes if other.name == str(name).lower()), None)
    return (
        dict.fromkeys(paths, name) if len(paths) > 1 and head in called.values() and bits in backend.TIED_BITS else {}
    )


def _for_wide_grids(called: Parts, wider: Scheme, scheme: Scheme, is_stated: bool) -> dict[str, str]:
    """Return `wider` for the layers that are quantized already with more bits than a default scheme has."""
    grids = ((path, _weights.grid_of_layer(module)) for path, module in called.items() if not is_stated)
    return {path: wider.name for path, grid in grids if grid and grid.bits > (scheme.weight_bits or 8)}
