"""From the arguments of a call, or its recipe, to a quantizer."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
from torch import nn

from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.observers import methods
from opquant.quantizer import OpQuantizer
from opquant.quantizer import recipe as recipes
from opquant.quantizer.recipe import Overrides, Recipe
from opquant.rules import OpQuantRule, Registry
from opquant.targets import Target, get_target


@dataclass(frozen=True)
class _Default:
    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


def default(value: Any) -> Any:
    """A parameter's default that can be told from the same value in a call. `help` shows the value."""
    return _Default(value)


def values(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as plain Python values."""
    bare = {key: each.value if isinstance(each, _Default) else each for key, each in arguments.items()}
    return {key: each.item() if isinstance(each, numpy.generic) else each for key, each in bare.items()}


def passed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that stand in the call."""
    return values({key: each for key, each in arguments.items() if not isinstance(each, _Default)})


def settled(
    model: nn.Module,
    recipe: Recipe | str | os.PathLike[str] | None,
    target: str | Target | None,
    overrides: Overrides | None,
    rules: Registry | Iterable[OpQuantRule],
    **arguments: Any,
) -> tuple[Recipe, OpQuantizer]:
    """The recipe that was given or that the arguments make, and its quantizer. `arguments` are fields of a recipe."""
    if recipe is None and target is None:
        raise QuantizationError("Name a target, as in target='htp:SM8650', or pass a recipe.")
    settings = values(arguments)
    scheme, method = settings.pop("scheme"), methods.resolve(settings.pop("observer", methods.LEAST_ERROR))
    given = recipes.from_arguments(
        model, get_target(target).name if target else "", scheme, overrides, method, **settings
    )
    if recipe is None:
        quantizer = OpQuantizer(target or "", scheme, rules=rules, strict=given.strict, observer=method)
        return given, overridden(quantizer, overrides)
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    stated = [*passed(arguments), *(key for key in ("target", "modules", "module_types", "ops") if getattr(given, key))]
    for key in [*stated, "percentile"] if given.observer == "percentile" else stated:
        ours, theirs = getattr(given, key), getattr(recipe, key)
        if ours != theirs and not (key in ("target", "scheme") and ours.lower() == theirs.lower()):
            raise QuantizationError(
                f"The call and the recipe differ in {f'overrides ({key})' if isinstance(ours, dict) else key}: "
                f"{ours!r} against {theirs!r}. Set it in the recipe alone."
            )
    return recipe, recipes.quantizer_for(recipe, target, rules, method)


def resumed(
    tuned: OpQuantizer,
    overrides: Overrides | None,
    rules: Registry | Iterable[OpQuantRule],
    arguments: Mapping[str, Any],
) -> OpQuantizer:
    """A copy of a result's quantizer. The call may repeat what the result has settled, but cannot change it."""
    stated = passed(arguments)
    asked = overridden(OpQuantizer(tuned.target, stated.get("scheme")), overrides)._selection
    held = {(str(selector), selector.scheme) for selector in tuned._selection.selectors}
    differs = {
        "overrides": any((str(selector), selector.scheme) not in held for selector in asked.selectors),
        "rules": dict(tuned.rules.extended(rules)) != dict(tuned.rules),
        "observer": methods.resolve(stated.get("observer", tuned._method)) != tuned._method,
    }
    if names := [f"{name}=" for name, differing in differs.items() if differing]:
        raise QuantizationError(
            f"A result's precisions and ranges are settled, so prepare cannot apply {' or '.join(names)}. "
            "Pass that to quantize, or prepare the float model."
        )
    if "scheme" in stated and asked.default != tuned._selection.default:
        ignored(f"scheme={stated['scheme']!r}", f"training keeps the result's {tuned._selection.default or 'float'}", 1)
    quantizer = copy.copy(tuned)
    quantizer.strict = stated.get("strict", tuned.strict)
    return quantizer


def ignored(argument: str, why: str, depth: int = 0) -> None:
    """Warn the caller of the API, which lies `depth` calls above this function's caller."""
    message = f"{argument} has no effect here, since {why}. Leave it out."
    warnings.warn(message, QuantizationWarning, stacklevel=3 + depth)


def overridden(quantizer: OpQuantizer, overrides: Overrides | None) -> OpQuantizer:
    for key, scheme in (overrides or {}).items():
        if isinstance(key, str):
            quantizer.set_module_name(key, scheme)
        elif isinstance(key, type):
            quantizer.set_module_type(key, scheme)
        else:
            quantizer.set_op(key, scheme)
    return quantizer
