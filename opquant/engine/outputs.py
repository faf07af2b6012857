"""Choosing the loss by which the steps judge each output of a model."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.analysis.losses import Cosine, KLDivergence, Loss, SquaredError
from opquant.analysis.outline import Outline
from opquant.analysis.tasks import Task, identify, sampled_rows
from opquant.core import graph as fx
from opquant.core.errors import QuantizationError, suggest
from opquant.core.traits import passes_values
from opquant.engine.objective import Term
from opquant.engine.thresholds import SAFEGUARD

MSE, KL, COSINE = NAMES = ("mse", "kl", "cosine")

ObjectiveSpec = str | Callable[[Any, Any], Any] | None  # the user's `objective=`

GAP = 8.0  # a part of a tensor that is so many times smaller than the rest would lose 3 of its bits

_MOST_UNITS = 4  # a constant factor with more distinct magnitudes is not taken for a set of units
_MOST_ENTROPY = 1.5  # nats; a softer distribution needs no temperature
_TEMPERATURES = [2 ** (step / 4) for step in range(17)]  # up to 16, in steps too fine to change any choice


def require_objective(spec: object) -> None:
    if isinstance(spec, str) and spec not in NAMES:
        raise QuantizationError(f"Unknown objective {spec!r}. {suggest(spec, NAMES)}")
    if not (spec is None or isinstance(spec, str) or callable(spec)):
        raise QuantizationError(
            f'objective= takes "mse", "kl", "cosine" or a function of the float outputs and the outputs, not {spec!r}.'
        )


def terms(
    outline: Outline, outputs: Sequence[Node], seen: Sequence[Sequence[Tensor]], named: str | None
) -> tuple[list[Term], str]:
    """Return the objective's terms, and a sentence that says why. `seen` holds the float outputs of some samples.

    All outputs count equally, whatever their size or magnitude, except those that only carry state, like a KV cache.
    """
    chosen, said = [], dict[tuple[str, str], list[str]]()
    states = sum(spec.is_state for spec in outline.outputs)
    for index, (output, spec) in enumerate(zip(outputs, outline.outputs, strict=True)):
        plain, values = SquaredError(spec.limits or (-math.inf, math.inf)), [sample[index] for sample in seen]
        task, reason = identify(spec, values, outline.vocabularies, named)
        if task is Task.STATE:  # its errors show in the other outputs too
            chosen.append(Term(index, plain, SAFEGUARD / states))
            continue
        loss: Loss
        if named in (None, MSE) and (gains := _gains(output, values, plain)) is not None:
            name, loss = MSE, SquaredError(plain.limits, gains=gains)
            reason = "it joins parts of very different size, which count alike"
        elif task in (Task.LOGITS, Task.TOKENS):
            name, loss = KL, KLDivergence(spec.axis, _temperature(sampled_rows(spec, values)))
        elif task is Task.EMBEDDINGS:
            name, loss = COSINE, Cosine(plain.limits, spec.axis)
        else:
            name, loss = MSE, plain
        chosen.append(Term(index, loss))
        if name != MSE:
            chosen.append(Term(index, plain, SAFEGUARD))
        said.setdefault((name, reason), []).append(spec.name)
    parts = (
        f"{name} for {', '.join(labels[:3])}{', ...' if len(labels) > 3 else ''} ({reason})"
        for (name, reason), labels in said.items()
    )
    return chosen, "; ".join(parts)


def is_join(node: Node) -> bool:
    """Tell whether `node` may put values of different units in one tensor, by concatenating or by scaling."""
    is_concatenation = node.target in (torch.ops.aten.cat.default, torch.ops.aten.stack.default)
    return fx.is_float(node) and (is_concatenation or units_apart(node) >= GAP)


def units_apart(node: Node) -> float:
    """Return how far apart the units are if `node` multiplies by a few distinct constants, and otherwise 1.

    Such constants may be an image's size and 1. The result is the widest ratio between neighbouring magnitudes.
    """
    constants = filter(fx.is_constant, node.all_input_nodes) if node.target is torch.ops.aten.mul.Tensor else ()
    for constant in constants:
        units = (values := fx.stored(constant).detach().abs())[values > 0].unique()
        if 1 < len(units) <= _MOST_UNITS and fx.value(constant).numel() == max(fx.value(constant).shape):
            return float((units[1:] / units[:-1]).max())
    return 1.0


def _gains(output: Node, seen: Sequence[Tensor], plain: SquaredError) -> Tensor | None:
    """Return the factors that bring the small parts of a joined output up to the magnitude of its large parts.

    Return `None` unless the entries along one axis fall into two groups that are at least `GAP` times apart.
    """
    source = output
    while not is_join(source) and passes_values(source) and fx.float_sources(source):
        source = fx.float_sources(source)[0]
    if not is_join(source) or not all(values.numel() for values in seen):
        return None
    low, high = plain.limits
    sizes = [values.where((values > low) & (values < high), 0).abs() for values in seen]
    for axis, length in enumerate(fx.value(output).shape):
        if isinstance(length, int) and length > 1:
            peaks = torch.stack([values.movedim(axis, 0).reshape(length, -1).amax(1) for values in sizes]).amax(0).cpu()
            levels = peaks[peaks > 0].sort(descending=True).values
            for last in (levels[:-1] >= GAP * levels[1:]).nonzero().flatten()[:1]:
                gains = torch.where(peaks < levels[last], levels[0] / levels[last + 1], 1.0)
                return gains.view(-1, *[1] * (fx.value(output).dim() - 1 - axis))
    return None


def _temperature(rows: Tensor) -> float:
    """Return the softmax temperature for these rows of logits.

    A confident classifier is softened, since otherwise a few doubtful samples would decide everything.
    """
    wanted = min(math.log(rows.shape[1]) / 2, _MOST_ENTROPY)
    for temperature in _TEMPERATURES:
        if torch.special.entr((rows / temperature).softmax(1)).sum(1).nanmean() >= wanted:
            return temperature
    return _TEMPERATURES[-1]
