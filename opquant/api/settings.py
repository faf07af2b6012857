"""From the arguments of a call, or its recipe, to a quantizer."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy
from torch import nn

from opquant.core.errors import QuantizationError
from opquant.observers import methods
from opquant.quantizer import OpQuantizer
from opquant.quantizer import recipe as recipes
from opquant.quantizer.recipe import Overrides, Recipe
from opquant.rules import OpQuantRule, Registry
from opquant.targets import Target, get_target


class _Default(str):
    """Tells a default from the same text in a call."""


UNNAMED = _Default("8a8w")


def settled(
    model: nn.Module,
    recipe: Recipe | str | os.PathLike[str] | None,
    target: str | Target | None,
    scheme: str | None,
    overrides: Overrides | None,
    observer: methods.Method,
    rules: Registry | Iterable[OpQuantRule],
    settings: Mapping[str, Any],
) -> tuple[Recipe, OpQuantizer]:
    """The recipe that was given or that the arguments make, and its quantizer."""
    if recipe is None and target is None:
        raise QuantizationError("Name a target, as in target='htp:SM8650', or pass a recipe.")
    method, name = methods.resolve(observer), get_target(target).name if target else ""
    settings = {key: each.item() if isinstance(each, numpy.generic) else each for key, each in settings.items()}
    given = recipes.from_arguments(model, name, scheme, overrides, method, **settings)
    if recipe is None:
        quantizer = OpQuantizer(target or "", scheme, rules=rules, strict=given.strict, observer=method)
        return given, overridden(quantizer, overrides)
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    named = {} if scheme is UNNAMED else {"scheme": given.scheme}
    for key, each in (given.model_dump(exclude_defaults=True) | named).items():
        if each not in (getattr(recipe, key), "") and str(each).lower() != str(getattr(recipe, key)).lower():
            raise QuantizationError(f"The call and the recipe differ in {key}. Set it in the recipe alone.")
    return recipe, recipes.quantizer_for(recipe, target, rules, method)


def overridden(quantizer: OpQuantizer, overrides: Overrides | None) -> OpQuantizer:
    for key, scheme in (overrides or {}).items():
        if isinstance(key, str):
            quantizer.set_module_name(key, scheme)
        elif isinstance(key, type):
            quantizer.set_module_type(key, scheme)
        else:
            quantizer.set_op(key, scheme)
    return quantizer
