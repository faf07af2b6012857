"""What tells one run of `quantize` from another, so that a `work_dir` serves only the run that wrote it."""

import dataclasses
import importlib.metadata
import re
from pathlib import Path

from torch import nn

from opquant.api import recipe as recipes
from opquant.api.recipe import Recipe
from opquant.core import constants
from opquant.core.fingerprints import code_of
from opquant.core.inputs import digest
from opquant.engine.simulation import Simulation

_PACKAGES = ("opquant", "torch", "torchao")  # those whose arithmetic decides what a step stores


def identity_of(sim: Simulation, recipe: Recipe, has_metric: bool) -> dict[str, object]:
    """Return a digest or a version for each thing that decides the run's work. An error message names the keys."""
    # A function may hide anything in its closure, so it is known by the loss that it gives before any step.
    function = f"{sim.loss():.6g}" if callable(sim.context.criterion.spec) else None
    stored = [constants.held(node) for node in sim.state.graph.graph.find_nodes(op="get_attr")]
    given = [(name, encoding.scale, encoding.zero_point) for name, encoding in sorted(sim.state.planner.given.items())]
    formats = [(name, repr(point.format)) for name, point in sim.plan.blueprint.points.items()]
    ops = [_without_addresses(str(node.format_node())) for node in sim.state.graph.graph.nodes]
    methods = sorted({_without_addresses(repr(tie.method)) for tie in sim.plan.blueprint.ties.values()})
    return {
        "model": digest([constant for constant in stored if not isinstance(constant, nn.Module)], ops),
        "data": digest(sorted(digest(list(sample.values()), "") for sample in sim.context.all_samples), ""),
        "settings": digest([given, formats, methods], (str(recipe), has_metric, function, sim.context.device.type)),
        **{f"version of {name}": importlib.metadata.version(name) for name in _PACKAGES},
        "source of opquant": _own_source(),
        "code of your own steps, rules, observer or target": _outside_code(sim, recipe),
    }


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)


def _own_source() -> int:
    """Return a digest of opquant's source files, since a checkout can change without a new version."""
    root = Path(__file__).parents[1]
    files = sorted(file for file in root.rglob("*.py") if file.is_file())
    return digest([(file.relative_to(root).as_posix(), file.read_bytes()) for file in files], "")


def _outside_code(sim: Simulation, recipe: Recipe) -> int:
    target = sim.state.planner.target
    steps = [type(step) for step, _ in recipes.recorded_steps(recipe)]
    rules = [(rule.annotate_fn, rule.validate_fn) for rule in sim.state.planner.rules.values()]
    observers = [tie.method.method for tie in sim.plan.blueprint.ties.values()]
    hooks = [getattr(target, field.name) for field in dataclasses.fields(target) if field.name != "lowering"]
    return digest(code_of([*steps, *rules, *observers, *hooks, *target.rewrites]), "")
