"""From the arguments of a call, or its recipe, to a quantizer."""

import copy
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.fx import GraphModule

from opquant.api import recipe as recipes
from opquant.api.recipe import NODE, Overrides, Recipe
from opquant.calibration import methods
from opquant.core.errors import QuantizationError, QuantizationWarning, first_line
from opquant.core.formats import Encoding
from opquant.core.provenance import modules
from opquant.core.schemes import AUTO
from opquant.core.torch_private import OpOverloadPacket
from opquant.quantizer import OpQuantizer
from opquant.quantizer.quantizer import method_of, planner_of
from opquant.rules import OpQuantRule, Registry
from opquant.targets import Target, get_target


@dataclass(frozen=True)
class _Default:
    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


def default(value: Any) -> Any:
    """Wrap a parameter's default, so that it differs from the same value in a call. `help` shows the bare value."""
    return _Default(value)


def values(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments as plain Python values, with defaults and NumPy scalars unwrapped."""
    bare = {key: value.value if isinstance(value, _Default) else value for key, value in arguments.items()}
    return {key: value.item() if isinstance(value, numpy.generic) else value for key, value in bare.items()}


def passed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that the caller has passed explicitly, as plain Python values."""
    return values({key: value for key, value in arguments.items() if not isinstance(value, _Default)})


def settled(
    model: nn.Module,
    recipe: Recipe | str | os.PathLike[str] | None,
    target: str | Target | None,
    overrides: Overrides | None,
    rules: Registry | Iterable[OpQuantRule],
    encodings: Mapping[str, Encoding] | None = None,
    **arguments: Any,
) -> tuple[Recipe, OpQuantizer]:
    """Return the recipe that was given or that the arguments make, and its quantizer.

    `arguments` are fields of a recipe. One that contradicts a given recipe is an error.
    """
    if recipe is None and target is None:
        raise QuantizationError("Name a target, as in target='htp:SM8650', or pass a recipe.")
    settings, overrides = values(arguments), with_nodes_marked(overrides, model)
    scheme, method = settings.pop("scheme"), methods.resolve(settings.pop("observer", methods.LEAST_ERROR))
    given = recipes.from_arguments(
        model, get_target(target).name if target else "", scheme, overrides, method, **settings
    )
    if recipe is None:
        quantizer = OpQuantizer(
            target or "", scheme, rules=rules, strict=given.strict, observer=method, encodings=encodings
        )
        return _resolved(given, quantizer.target), overridden(quantizer, overrides)
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    recipe, given = (_resolved(settings, get_target(target or recipe.target)) for settings in (recipe, given))
    stated = [
        *passed(arguments),
        *(key for key in ("target", "modules", "module_types", "ops", "nodes") if getattr(given, key)),
    ]
    for key in [*stated, "percentile"] if given.observer == "percentile" else stated:
        from_call, from_recipe = getattr(given, key), getattr(recipe, key)
        if from_call != from_recipe and not (key in ("target", "scheme") and from_call.lower() == from_recipe.lower()):
            raise QuantizationError(
                f"The call and the recipe differ in {f'overrides ({key})' if isinstance(from_call, dict) else key}: "
                f"{from_call!r} against {from_recipe!r}. Set it in the recipe alone."
            )
    return recipe, recipes.quantizer_for(recipe, target, rules, method, encodings)


def _resolved(recipe: Recipe, target: Target) -> Recipe:
    """Return the recipe with the scheme that "auto" stands for, if the target does not choose for itself."""
    is_auto = recipe.scheme.lower() == AUTO.name
    return recipe.model_copy(update={"scheme": target.scheme(AUTO.name).name}) if is_auto else recipe


def resumed(
    tuned: OpQuantizer,
    overrides: Overrides | None,
    rules: Registry | Iterable[OpQuantRule],
    arguments: Mapping[str, Any],
) -> OpQuantizer:
    """Return a copy of a result's quantizer.

    The arguments may repeat its settings, but cannot change its precisions.
    """
    stated = passed(arguments)
    asked = planner_of(overridden(OpQuantizer(tuned.target, stated.get("scheme")), overrides)).selection
    own, method = planner_of(tuned).selection, method_of(tuned)
    held = {(str(selector), selector.scheme) for selector in own.selectors}
    differs = {
        "overrides": any((str(selector), selector.scheme) not in held for selector in asked.selectors),
        "rules": dict(tuned.rules.extended(rules)) != dict(tuned.rules),
        "observer": methods.resolve(stated.get("observer", method)) != method,
    }
    if names := [f"{name}=" for name, differing in differs.items() if differing]:
        raise QuantizationError(
            f"A result's precisions and ranges are settled, so prepare cannot apply {' or '.join(names)}. "
            "Pass that to quantize, or prepare the float model."
        )
    if "scheme" in stated and asked.default != own.default:
        ignored(f"scheme={stated['scheme']!r}", f"training keeps the result's {own.default or 'float'}", 1)
    quantizer = copy.copy(tuned)
    quantizer.strict = stated.get("strict", tuned.strict)
    return quantizer


def working_device(device: torch.device | str | None) -> torch.device | None:
    """Return `device` with its index filled in, or raise if this machine cannot use it."""
    try:
        return None if device is None else torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise QuantizationError(
            f"device={device!r} cannot be used: {first_line(error)}. Name one that this machine has, or leave it out."
        ) from error


def ignored(argument: str, why: str, depth: int = 0) -> None:
    """Warn that `argument` has no effect. The API lies `depth` calls above this function's caller."""
    message = f"{argument} has no effect here, since {why}. Leave it out."
    warnings.warn(message, QuantizationWarning, stacklevel=3 + depth)


def with_nodes_marked(overrides: Overrides | None, model: nn.Module) -> Overrides:
    """Return `overrides` with the prefix `NODE` on each key that names a node.

    A key names a node if no module has that path, and it is spelled as export names an op: "add" or "conv2d_3".
    """
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    nodes = model.graph.nodes if isinstance(model, GraphModule) else ()
    paths |= {path for node in nodes for path, _ in modules(node)}

    def is_node(key: object) -> bool:
        if not isinstance(key, str) or not key.isidentifier() or key in paths:
            return False
        op = re.sub(r"_\d+$", "", key)
        return isinstance(getattr(torch.ops.aten, op, None), OpOverloadPacket) or any(
            node.name == key for node in nodes
        )

    return {NODE + key if is_node(key) else key: scheme for key, scheme in (overrides or {}).items()}


def overridden(quantizer: OpQuantizer, overrides: Overrides | None) -> OpQuantizer:
    """Add a selector to `quantizer` for each of the `overrides`, and return the quantizer."""
    for key, scheme in (overrides or {}).items():
        scheme = recipes.scheme_or_float(scheme)
        if isinstance(key, str) and key.startswith(NODE):
            quantizer.set_node(key.removeprefix(NODE), scheme)
        elif isinstance(key, str):
            quantizer.set_module_name(key, scheme)
        elif isinstance(key, type):
            quantizer.set_module_type(key, scheme)
        else:
            quantizer.set_op(key, scheme)
    return quantizer
