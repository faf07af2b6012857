"""`diagnose`: ranking the ops of a converted graph by their error, and finding what would mend it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.calibration.batches import Batches
from opquant.core import diagnostics
from opquant.core.errors import QuantizationError
from opquant.core.layout import Layout
from opquant.core.provenance import module_path
from opquant.diagnosis import departure, layers, settings
from opquant.diagnosis.baseline import Baseline
from opquant.diagnosis.changes import refinement
from opquant.diagnosis.layers import Unit
from opquant.diagnosis.result import Change, Diagnosis, Layer, Setting
from opquant.diagnosis.twin import Twin
from opquant.engine.isolation import full_precision, keeping_generators
from opquant.export.lineage import lineage_of
from opquant.judging.remedies import NOTABLE
from opquant.quantizer import capture
from opquant.quantizer.lowerable import lowerable
from opquant.runtimes import Program
from opquant.targets import Target, get_target

_MOST_BATCHES = 8  # batches that are read; each is run through the graph many times
# Dead channels are reported from this share of an op's channels, if the op causes this share of the outputs' error.
_LEAST_DEAD = 0.1
_TRIED, _SUGGESTED = 6, 3  # how many changes are measured, and how many of those are suggested
_WORTHWHILE = 0.1  # decibels that a change must gain to be suggested
_FAITHFUL = 10.0  # decibels by which the float twin must be closer to the model than the converted graph is


def diagnose(
    model: nn.Module | ExportedProgram,
    converted: nn.Module | ExportedProgram,
    batches: Iterable[Any],
    *,
    inputs: Callable[[Any], Any] | None = None,
    target: str | Target | None = None,
    program: Program | None = None,
) -> Diagnosis:
    """Compare a converted graph, from any PT2E quantizer, with its float model on the first eight of `batches`.

    The suggestions are for `target`, or else for the one that opquant quantized the graph for. For any other graph
    the target is guessed from its formats, and a note says so. With `program`, which must take the first batch, the
    graph is lowered in parts to find where the backend departs from it. For a program in float16, pass the model twice.
    """
    module, graph = capture.as_module(model), capture.as_module(converted)
    capture.require_eval(module)
    chip = lineage_of(graph).target if target is None else get_target(target)
    twin = Twin(graph) if isinstance(graph, GraphModule) else None
    if not (twin and twin.points) and program is None:
        raise QuantizationError("diagnose takes the float model, then what convert_pt2e returns, then some batches.")
    if program is not None and (chip is None or chip.lowering is None):
        raise QuantizationError("To search a program, diagnose lowers parts of the graph. Pass target= too.")
    data = [batch for _, batch in itertools.islice(Batches(batches, inputs, module, False).numbered(), _MOST_BATCHES)]
    if not (twin and twin.points):
        assert chip and chip.lowering and program is not None
        with keeping_generators(), full_precision():
            op = departure.first_in(lowerable(graph, data[0], chip), program, chip, data[0])
        return Diagnosis(math.inf, (), (), (op.name, module_path(op)) if op else None, ("The graph is not quantized.",))
    Layout(graph, data[0]).arranged(data[0])  # the graph must read the batches as the model does
    with torch.inference_mode(False), torch.no_grad(), keeping_generators(), full_precision():
        return _diagnosed(twin, Baseline(module, twin, data), chip, program)


def _diagnosed(twin: Twin, baseline: Baseline, target: Target | None, program: Program | None) -> Diagnosis:
    decibels, notes = baseline.sqnr(twin), _find_float_weights(twin, baseline)
    is_guessed, target = target is None, target or settings.likely_target(twin)
    ranked = layers.ranked(twin, baseline.objective)
    changes, refined = [], {}
    for unit, layer in ranked[:_TRIED]:
        refined[layer], nodes = refinement(unit, target)
        changes.append(Change(layer, nodes, baseline.sqnr(twin, set(refined[layer])) - decibels))
    changes.sort(key=lambda change: -change.gain)
    best = tuple(change for change in changes[:_SUGGESTED] if change.gain >= _WORTHWHILE)
    advice = [note for unit, layer in ranked[:_SUGGESTED] for note in _dead(unit, layer)]

    setting, mended = None, baseline.sqnr(twin, {point for change in best for point in refined[change.layer]})
    if mended < settings.ENOUGH:
        setting, untried = settings.cheapest(twin, baseline, target)
        notes += untried
        setting = setting if setting and setting.decibels > mended + NOTABLE else None
        advice.append(_advice(mended, setting))
    if is_guessed and (best or setting):
        advice.append(
            f"The graph names no target, so the suggestions are for {target.name}. For another, pass target=."
        )
    op = departure.first_in(twin.module, program, target, baseline.data[0]) if program and target.lowering else None
    notes += ["The program agrees with the graph."] if program and op is None else []
    place = (op.name, module_path(op)) if op else None
    return Diagnosis(decibels, tuple(layer for _, layer in ranked), best, place, tuple(notes), tuple(advice), setting)


def _find_float_weights(twin: Twin, baseline: Baseline) -> list[str]:
    """Set `twin.floats` to the constants from before rounding. Return a note if they cannot be found."""
    for floats, is_sure in twin.candidates(baseline.model, baseline.data[0]):
        twin.floats = floats
        if is_sure:
            return []
        # Rescaled weights compute the same only together. They are detected because rounding one of them alone does
        # more harm than rounding all.
        all_rounded, none_rounded, one_rounded = (
            baseline.sqnr(twin, exact, only_first=True)
            for exact in ((), twin.points, twin.points.keys() - twin.least_alike())
        )
        if none_rounded >= min(all_rounded + _FAITHFUL, 80) and one_rounded >= all_rounded - _FAITHFUL / 2:
            return []
    twin.floats = {}
    return [
        "The graph's weights are not the model's own, rounded, so the table leaves their errors out. "
        f"With those alone the outputs are {baseline.sqnr(twin, twin.points):.1f} dB from float."
    ]


def _dead(unit: Unit, layer: Layer) -> Iterator[str]:
    """Yield advice on the op's dead channels, if the op causes a notable share of the error."""
    if layer.share < _LEAST_DEAD:
        return
    place = diagnostics.place(layer.node, layer.module)
    if layer.dead_channels >= _LEAST_DEAD * unit.channels.count > 0:
        yield (
            f"Rounding leaves {layer.dead_channels} of the {unit.channels.count} channels of {place} dead: they vary "
            "by less than two steps of the range that louder channels set."
        )
    if stretching := unit.channels.stretching:
        yield (
            f"The channels {stretching[:8]} of {place} are dead in float already, and their constant values set the "
            "range. Move those values into the next layer's bias, or give the op more bits."
        )


def _advice(mended: float, setting: Setting | None) -> str:
    local = f"No local fix is enough: refining the costliest ops would reach {mended:.1f} dB at most."
    if setting is None:
        return f"{local} No wider scheme does better by calibration alone, so try effort='high' or training."
    which = "The cheapest whole setting that is" if setting.decibels >= settings.ENOUGH else "The best whole setting"
    return f"{local} {which}: {setting}, measured at {setting.decibels:.1f} dB on these batches."
