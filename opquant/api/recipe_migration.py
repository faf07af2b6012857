"""Reading the steps of a recipe in format 1 or 2, which have other names and parameters than those of format 3."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from opquant.core import diagnostics
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError

# The steps that have no successor, each with the step that does its work among other things. A recipe keeps the name.
_REMOVED = {"correct_biases": "gptq"}


class _Successor(NamedTuple):
    """The step that does an old one's work, given these `parameters`.

    `renamed` maps the old step's parameters to the successor's, or to `None` for one that has gone.
    """

    name: str
    parameters: dict[str, Any] = {}  # noqa: RUF012  (never written to)
    renamed: dict[str, str | None] = {}  # noqa: RUF012


_SUCCESSORS = {
    "center_keys": _Successor("absorb"),
    "fold_scales": _Successor("absorb"),
    "rotate": _Successor("quarot"),
    "equalize_gates": _Successor("equalize", {"spare_activations": 1.0}, {"share": "spare_activations"}),
    "flatten": _Successor("flatquant"),
    "widen_weights": _Successor("allocate_bits"),
    "fit_bytes": _Successor("allocate_bits"),
    "weigh_ranges": _Successor("fisher_clipping"),
    "search_ranges": _Successor("lapq"),
    "promote_until": _Successor("promote"),
    "round_weights": _Successor("gptq", {}, {"least_share": None}),
    "refit_weights": _Successor("gptq", {"asymmetric": True}),
    "learn_ranges": _Successor("brecq", {"whole_updates": 0}),
    "refine_ranges": _Successor("brecq", {"updates": 0}, {"updates": "whole_updates"}),
    "learn_rounding": _Successor("brecq", {"updates": 200, "whole_updates": 0, "weights": True}),
}


def migrated(fields: Any) -> Any:
    """Return a recipe's fields in format 3 if it names an old step, and otherwise as they are, valid or not."""
    if not isinstance(fields, dict) or fields.get("format_version") not in (1, 2):
        return fields
    if not isinstance(old := fields.get("steps"), list) or (steps := list(map(_migrated_step, old))) == old:
        return fields
    absorb = {"name": "absorb", "parameters": {}}  # two old steps have become this one
    steps = [step for step, before in zip(steps, [None, *steps], strict=False) if not step == before == absorb]
    return {"table_scales": fields["format_version"] != 1, **fields, "format_version": 3, "steps": steps}


def to_run(name: str, steps: Sequence[str]) -> str | None:
    """Return the step to run for one of a recipe's `steps`. A removed one has a stand-in, unless that runs anyway."""
    if name == "promote_until":
        raise QuantizationError(
            f"The recipe's step {name!r} names no nodes, and a file holds no metric to choose them by. "
            "Remove the step, and pass metric= and tolerance= to quantize."
        )
    if name not in _REMOVED:
        return name
    return None if _REMOVED[name] in steps else _REMOVED[name]


def notes(steps: Sequence[str], output: Node) -> Iterator[Diagnostic]:
    """Yield a note for each of a recipe's `steps` that has been removed."""
    for name in filter(steps.__contains__, _REMOVED):
        reason = f"the recipe's step {name!r} no longer exists, and {_REMOVED[name]!r} does its work"
        yield diagnostics.at(output, Kind.NOTE, reason, "Save this result's recipe in place of the old one")


def _migrated_step(step: Any) -> Any:
    if not isinstance(step, dict) or not isinstance(parameters := step.get("parameters", {}), dict):
        return step
    if (successor := _SUCCESSORS.get(str(step.get("name")))) is None:
        return step
    if step["name"] == "promote_until" and not step.get("nodes"):
        return step  # `to_run` refuses it
    given = {new: value for old, value in parameters.items() if (new := successor.renamed.get(old, old))}
    return {**step, "name": successor.name, "parameters": successor.parameters | given}
