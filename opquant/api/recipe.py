"""Recipes: the settings of `quantize`, and what a run of it decided, as one TOML file."""

import dataclasses
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import pydantic
import tomlkit
import torch
from torch import nn
from torch.fx import GraphModule

from opquant.algorithms.weight_options import SPARE_BITS
from opquant.api import recipe_migration
from opquant.calibration import methods
from opquant.core.documents import explained, validated
from opquant.core.errors import QuantizationError, suggest
from opquant.core.files import read_bytes, write_atomically
from opquant.core.formats import Encoding
from opquant.core.provenance import modules
from opquant.core.schemes import AUTO, FLOAT
from opquant.engine import steps as registry
from opquant.engine.outputs import ObjectiveSpec
from opquant.engine.runner import Kept
from opquant.engine.steps import Step
from opquant.planning import selectors
from opquant.quantizer.quantizer import OpQuantizer, method_of, planner_of
from opquant.rules import OpQuantRule, Registry
from opquant.steps import AllocateBits, Promote, RotateHead, RotateShortcuts
from opquant.targets import Target, get_target
from opquant.validators import Table

FORMAT_VERSION = 3
OWN = "own"  # stands for a class or a function, which no file holds
NODE = "node:"  # before a key of `overrides`, it says that the rest is a node's name
_MOST_BYTES = 2**24
_TABLES = {
    selectors.Precedence.OP: "ops",
    selectors.Precedence.MODULE_TYPE: "module_types",
    selectors.Precedence.MODULE_NAME: "modules",
    selectors.Precedence.NODE: "nodes",
}

Overrides = Mapping[Any, str | None]
_Share = Annotated[float, pydantic.Field(ge=0, le=1)]


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)


class Decision(_Record):
    """A step that was kept, with its parameters and the scheme of each node that it widened."""

    name: str
    parameters: dict[str, Any] = {}
    nodes: dict[str, str] = {}


class Recipe(_Record):
    """The settings of `quantize`. The fields are its arguments, with one table of overrides per kind of selector.

    With `steps`, just those run, in place of all that `effort` and `promote` would try. Without `table_scales`, an
    embedding table gets no scales of its own, as in format 1: on XNNPACK it stays float.
    """

    format_version: Literal[1, 2, 3]
    target: str
    scheme: str = pydantic.Field(
        default_factory=lambda known: AUTO.name if known.get("format_version") == 3 else "8a8w"
    )
    observer: Literal["mse", "minmax", "percentile", "own"] = "mse"
    percentile: Annotated[float, pydantic.Field(gt=50, le=100)] = methods.Percentile().percentile
    strict: bool = False
    effort: Literal["low", "default", "high"] = "default"
    objective: Literal["mse", "kl", "cosine", "own"] | None = None
    promote: _Share = 0.0
    spare_bits: Annotated[float, pydantic.Field(ge=0, le=8)] | None = None
    max_bytes: Annotated[int, pydantic.Field(gt=0)] | None = None
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**63)] = 0
    table_scales: bool = pydantic.Field(default_factory=lambda known: known.get("format_version") != 1)
    ops: dict[str, str] = {}
    module_types: dict[str, str] = {}
    modules: dict[str, str] = {}
    nodes: dict[str, str] = {}
    steps: list[Decision] | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_present_steps(cls, fields: Any) -> Any:
        return recipe_migration.migrated(fields)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Recipe":
        name = f"The recipe {str(path)!r}"
        recipe = validated(_ADAPTER, read_bytes(path, _MOST_BYTES), "toml", FORMAT_VERSION, name)
        try:
            recorded_steps(recipe)
        except QuantizationError as error:
            raise QuantizationError(f"{name} is not valid. {error}") from None
        return recipe

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe as TOML, atomically."""
        write_atomically(path, str(self).encode())

    def __str__(self) -> str:
        fields = self.model_dump(exclude_none=True, exclude={"percentile"} if self.observer != "percentile" else None)
        if self.table_scales == (self.format_version != 1):
            del fields["table_scales"]
        for step in fields.get("steps", ()):
            for table in ("parameters", "nodes"):
                if not step[table]:
                    del step[table]
        return tomlkit.dumps({key: entry for key, entry in fields.items() if entry != {}})


_ADAPTER = pydantic.TypeAdapter(Recipe)


def spare_bits_of(recipe: Recipe) -> float:
    """Return the bits per weight that steps may add. By default a strict recipe allows none."""
    if recipe.spare_bits is not None:
        return recipe.spare_bits
    return 0.0 if recipe.strict else SPARE_BITS


def objective_of(recipe: Recipe, given: ObjectiveSpec) -> ObjectiveSpec:
    """Return the recipe's objective, or `given` if the recipe was made with a function."""
    if recipe.objective == OWN and not callable(given):
        raise QuantizationError("The recipe was made with a function, which no file holds. Pass it as objective=.")
    return given if recipe.objective == OWN else recipe.objective


def recorded_steps(recipe: Recipe) -> list[tuple[Step, Mapping[str, str]]]:
    """Build the recipe's steps, each with the nodes that it has widened."""
    names = [step.name for step in recipe.steps or ()]
    present = (
        step if name == step.name else Decision(name=name)
        for step in recipe.steps or ()
        if (name := recipe_migration.to_run(step.name, names))
    )
    return [
        (registry.build(step.name, _implied_parameters(recipe, step) | step.parameters), step.nodes) for step in present
    ]


def _implied_parameters(recipe: Recipe, step: Decision) -> dict[str, Any]:
    """Return the recipe's own limits as the parameters of a step, which hold where the step names none."""
    growth = {"spare_bits": spare_bits_of(recipe)}
    if step.name == RotateShortcuts.name:  # format 1 had no parameters, and sized its added layers so
        return growth
    if step.nodes:
        return {}
    sized = {"max_bytes": recipe.max_bytes, "spare_bits": recipe.spare_bits}
    limits: dict[str, dict[str, Any]] = {
        RotateHead.name: growth,
        Promote.name: {"share": recipe.promote},
        AllocateBits.name: sized if recipe.max_bytes or "max_bytes" in step.parameters else growth,
    }
    return {name: limit for name, limit in limits.get(step.name, {}).items() if limit is not None}


def with_steps(recipe: Recipe, kept: Iterable[Kept]) -> Recipe:
    """Return a copy of `recipe` that records the steps that a run has kept."""
    steps = [Decision(name=step.name, parameters=step.parameters, nodes=dict(nodes)) for step, nodes in kept]
    return recipe.model_copy(update={"format_version": FORMAT_VERSION, "steps": steps})


def from_arguments(
    model: nn.Module,
    target: str,
    scheme: str | None,
    overrides: Overrides | None,
    method: methods.Method,
    **settings: Any,
) -> Recipe:
    """Return the recipe that the arguments of `quantize` amount to."""
    tables: dict[str, dict[str, str]] = {"modules": {}, "module_types": {}, "ops": {}, "nodes": {}}
    for key, chosen in (overrides or {}).items():
        if isinstance(key, type):
            kinds = dict.fromkeys(type(module) for module in model.modules() if isinstance(module, key)) or [key]
            table, names = "module_types", [selectors.class_name(kind) for kind in kinds]
        elif isinstance(key, str) and key.startswith(NODE):
            table, names = "nodes", [key.removeprefix(NODE)]
        else:
            table, names = "modules" if isinstance(key, str) else "ops", [str(key)]
        for name in names:
            tables[table].pop(name, None)  # the later one wins, so it must stand later
            tables[table][name] = chosen or FLOAT
    if isinstance(method, methods.Percentile):
        settings |= {"observer": "percentile", "percentile": method.percentile}
    else:
        settings["observer"] = method if isinstance(method, str) else OWN
    if isinstance(size := settings.get("max_bytes"), float) and size.is_integer():  # as in 80e6
        settings["max_bytes"] = int(size)
    if callable(settings.get("objective")):
        settings["objective"] = OWN
    return with_settings(None, {"target": target, "scheme": str(scheme or FLOAT), **tables, **settings})


def of_quantizer(quantizer: OpQuantizer, graph: GraphModule) -> Recipe:
    """Return the recipe that calibrates `graph` with the quantizer's settings, and runs no step."""
    selection = planner_of(quantizer).selection
    tables: dict[str, dict[str, str]] = {table: {} for table in _TABLES.values()}
    for selector in selection.selectors:
        table, names = tables[_TABLES[selector.precedence]], [selector.key]
        if selector.precedence is selectors.Precedence.MODULE_TYPE:  # a recipe has to name each subclass
            depths = ((node, selector.match(node)) for node in graph.graph.nodes)
            names = [modules(node)[depth][1] for node, depth in depths if depth is not None]
        for name in names:
            table.pop(name, None)  # the later one wins, so it must stand later
            table[name] = str(selector.scheme or FLOAT)
    scheme, settings = str(selection.default or FLOAT), {"strict": quantizer.strict, "effort": "low", "steps": []}
    return from_arguments(graph, quantizer.target.name, scheme, None, method_of(quantizer), **tables, **settings)


def with_settings(recipe: Recipe | None, settings: Mapping[str, Any]) -> Recipe:
    """Return `recipe`, or a new recipe for `None`, with these `settings`.

    Its recorded steps were decided under the old settings, so they are dropped if a setting changes.
    """
    known = recipe.model_dump() if recipe else {"format_version": FORMAT_VERSION}
    stale = {"steps": None} if any(known.get(key) != setting for key, setting in settings.items()) else {}
    try:
        return Recipe.model_validate({**known, **stale, **settings})
    except pydantic.ValidationError as error:
        raise explained(error, _ADAPTER, "A setting") from None


def quantizer_for(
    recipe: Recipe,
    target: Target | str | None,
    rules: Registry | Iterable[OpQuantRule],
    own_observer: methods.Method,
    encodings: Mapping[str, Encoding] | None = None,
) -> OpQuantizer:
    """Build the quantizer that `recipe` describes. `own_observer` is used if it was made with an observer class."""
    if recipe.observer == OWN and isinstance(own_observer, str):
        raise QuantizationError(
            "The recipe was made with an observer class, which no file holds. Pass it as observer=."
        )
    special = {OWN: own_observer, "percentile": methods.Percentile(recipe.percentile)}
    method = special.get(recipe.observer, recipe.observer)
    quantizer = OpQuantizer(
        (get_target if recipe.table_scales else _without_table_scales)(target or recipe.target),
        scheme_or_float(recipe.scheme),
        rules=rules,
        strict=recipe.strict,
        observer=method,
        encodings=encodings,
    )
    for name, scheme in recipe.ops.items():
        quantizer.set_op(_operator(name), scheme_or_float(scheme))
    for table, select in (
        (recipe.module_types, quantizer.set_module_type),
        (recipe.modules, quantizer.set_module_name),
        (recipe.nodes, quantizer.set_node),
    ):
        for name, scheme in table.items():
            select(name, scheme_or_float(scheme))
    return quantizer


def _without_table_scales(given: Target | str) -> Target:
    target = get_target(given)
    lookup = target.rules.get(torch.ops.aten.embedding.default)
    rows = (row for row in target.table if not (lookup and row.op == lookup.backend_op and "weight" in row.ports))
    rules = Registry(rule for rule in dict.fromkeys(target.rules.values()) if rule is not lookup)
    target = dataclasses.replace(target, table=Table(rows))
    return target if not lookup or target.table.rows(lookup.backend_op) else dataclasses.replace(target, rules=rules)


def scheme_or_float(name: str | None) -> str | None:
    """Return `name`, or `None` if it asks for float."""
    return None if isinstance(name, str) and name.lower() == FLOAT else name


def _operator(name: str) -> Any:
    name = name.removeprefix("torch.ops.")
    try:
        return operator.attrgetter(name)(torch.ops)
    except (AttributeError, RuntimeError):
        known = (f"aten.{op_name}" for op_name in dir(torch.ops.aten) if not op_name.startswith("_"))
        raise QuantizationError(
            f"The recipe's ops name {name!r}, which is no operator. {suggest(name, known)}"
        ) from None
