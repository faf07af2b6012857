"""`diagnose` and its result."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opquant.analysis import metrics
from opquant.analysis.metrics import to_decibels
from opquant.analysis.outline import Outline, nodes_of
from opquant.api.recipe import NODE
from opquant.calibration.batches import Batches, explaining
from opquant.core import diagnostics
from opquant.core.constants import is_half
from opquant.core.errors import QuantizationError
from opquant.core.graph import readers
from opquant.core.inputs import Inputs
from opquant.core.layout import Layout
from opquant.core.process_group import ProcessGroup
from opquant.core.provenance import module_path, origin
from opquant.core.qdq import is_dequantize, read_encoding
from opquant.core.schemes import FLOAT
from opquant.core.torch_private import pytree
from opquant.diagnosis import departure, layers, settings
from opquant.diagnosis.layers import Unit
from opquant.diagnosis.settings import Setting
from opquant.diagnosis.twin import Twin, is_op
from opquant.engine import outputs
from opquant.engine.objective import Objective, Term
from opquant.export.lineage import lineage_of
from opquant.quantizer import capture
from opquant.quantizer.lowerable import lowerable
from opquant.runtimes import Program
from opquant.runtimes.reference import MASK
from opquant.targets import Target, get_target

_MOST_BATCHES = 8  # batches that are read; each is run through the graph many times
_NOTABLE = 1.0  # decibels by which a whole setting must beat the local changes to be suggested
# Dead channels are reported from this share of an op's channels, if the op causes this share of the outputs' error.
_LEAST_DEAD = 0.1
_TRIED, _SUGGESTED, _SHOWN = 6, 3, 8  # how many changes are measured and suggested, and how many ops are printed
_WORTHWHILE = 0.1  # decibels that a change must gain to be suggested
_FAITHFUL = 10.0  # decibels by which the float twin must be closer to the model than the converted graph is


@dataclass(frozen=True)
class Layer:
    """The errors of one op. They are SQNRs in decibels, so lower is worse.

    `own` is the SQNR of the op's result from exact inputs. `weights` and `activations` are the same with only those
    rounded. `accumulated` is the result's SQNR in the quantized model. `clipped` is the share of values beyond the op's
    ranges, and `share` estimates the op's part of the outputs' error. `dead_channels` counts the result's channels that
    vary in float, but by less than two steps.
    """

    node: str
    module: str
    own: float
    weights: float
    activations: float
    accumulated: float
    clipped: float
    share: float
    dead_channels: int = 0


@dataclass(frozen=True)
class Change:
    """A suggested scheme for some nodes.

    `gain` is how many decibels the outputs gain if the rounding that the scheme refines is left out altogether.
    """

    layer: Layer
    nodes: dict[str, str]
    gain: float


@pydantic.with_config(ser_json_inf_nan="strings")
@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`. `decibels` is the outputs' SQNR, and `layers` lists the ops, the costliest first.

    `departure` names the first op at which the program differs from the graph, if a program was given and differs.
    `advice` reports dead channels, and says if the `changes` are not enough. In that case `setting` is the cheapest
    setting for the whole model that was measured to be enough, or else the best, if it beats the changes.
    """

    decibels: float
    layers: tuple[Layer, ...]
    changes: tuple[Change, ...]
    departure: tuple[str, str] | None = None  # the node and the module
    notes: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    setting: Setting | None = None

    @property
    def overrides(self) -> dict[str, str]:
        """The suggested changes, as the `overrides=` argument of `quantize`."""
        return {NODE + node: scheme for change in self.changes[::-1] for node, scheme in change.nodes.items()}

    @property
    def recipe_lines(self) -> str:
        """The suggested changes, as the text of a recipe's `[nodes]` table."""
        lines: dict[str, str] = {}
        for change in self.changes:
            why = f"{json.dumps(change.layer.module or change.layer.node)} gains up to {change.gain:.1f} dB"
            for node, scheme in change.nodes.items():
                lines.setdefault(node, f'{json.dumps(node)} = "{scheme}"  # {why}')
        return "\n".join(["[nodes]", *lines.values()]) if lines else ""

    def to_json(self) -> str:
        return pydantic.TypeAdapter(Diagnosis).dump_json(self, indent=1).decode()

    def __str__(self) -> str:
        lines = (
            [f"The program first departs from the graph at {diagnostics.place(*self.departure)}."]
            if self.departure
            else []
        )
        lines += [f"The outputs are {self.decibels:.1f} dB from float.", *self.notes]
        lines.append("share     own  weights   activ.   accum.  clipped  (dB; lower is worse)")
        for layer in self.layers[:_SHOWN]:
            levels = "".join(
                f"{level:9.1f}" for level in (layer.own, layer.weights, layer.activations, layer.accumulated)
            )
            lines.append(
                f"{layer.share:4.0%}{levels}{layer.clipped:9.2%}  {diagnostics.place(layer.node, layer.module)}"
            )
        pasted = ["For quantize:", f"overrides={self.overrides}", "For the recipe:", self.recipe_lines]
        return "\n".join([*lines, *self.advice, *(pasted if self.changes else [])])

    __repr__ = __str__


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
        with torch.random.fork_rng():
            op = departure.first_in(lowerable(graph, data[0], chip), program, chip, data[0])
        return Diagnosis(math.inf, (), (), (op.name, module_path(op)) if op else None, ("The graph is not quantized.",))
    Layout(graph, data[0]).arranged(data[0])  # the graph must read the batches as the model does
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng():
        return _diagnosed(module, twin, data, chip, program)


def _diagnosed(
    model: nn.Module, twin: Twin, data: list[Inputs], target: Target | None, program: Program | None
) -> Diagnosis:
    expected, samples = [], []
    reference = capture.export_open(model, data, None) if is_half(model) else model
    for index, batch in enumerate(data):
        with explaining(index, batch, data[0]):
            if any(tensor.isnan().any() for tensor in batch.tensors()):
                raise QuantizationError("It holds NaN. Remove or repair that batch.")
            buffers = {name: buffer.clone() for name, buffer in reference.named_buffers()}  # the model may write them
            result = torch.func.functional_call(reference, buffers, *batch.map(torch.clone))
            expected.append([leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)])
            samples.append(twin.sample(batch))
            if [tensor.shape for tensor in twin.outputs(twin.run(samples[-1]))] != [
                tensor.shape for tensor in expected[-1]
            ]:
                raise QuantizationError(
                    "The graph's results have other shapes than the model's. Pass the model it came from."
                )
    results, outline = nodes_of(twin.executor.output), Outline.of(twin.module)
    outline = outline.with_limits([(MASK, math.inf)] * len(results))
    terms = (
        outputs.terms(outline, results, expected, outputs.MSE)[0]
        if len(results) == len(expected[0])
        else list(map(Term, range(len(expected[0]))))
    )
    objectives = {
        n: Objective(samples[:n], terms, ProcessGroup()).measured(lambda chosen: expected[: len(chosen)])
        for n in (1, len(data))
    }

    def closeness(exact: Any, count: int = len(data)) -> float:
        """Return the outputs' SQNR on the first `count` batches, with no rounding at the `exact` points."""
        return metrics.decibels(
            objectives[count].loss(lambda chosen: (twin.outputs(twin.run(sample, exact)) for sample in chosen))
        )

    decibels, notes = closeness(()), []
    for floats, is_sure in twin.candidates(model, data[0]):
        twin.floats = floats
        if is_sure:
            break
        # Rescaled weights compute the same only together. They are detected because rounding one of them alone does
        # more harm than rounding all.
        level, others = closeness((), 1), twin.points.keys() - twin.least_alike()
        if closeness(twin.points, 1) >= min(level + _FAITHFUL, 80) and closeness(others, 1) >= level - _FAITHFUL / 2:
            break
    else:
        twin.floats = {}
        notes.append(
            "The graph's weights are not the model's own, rounded, so the table leaves their errors out. "
            f"With those alone the outputs are {closeness(twin.points):.1f} dB from float."
        )

    is_guessed, target = target is None, target or settings.likely_target(twin)
    units = layers.units(twin)
    for sample in samples:
        layers.measure(twin, units, sample, objectives[len(data)])
    total = sum(float(unit.costs.sum()) for unit in units) or 1.0
    units.sort(key=lambda unit: -float(unit.costs.sum()))
    described = [_layer(unit, total) for unit in units]
    changes, refined = [], {}
    for unit, layer in zip(units[:_TRIED], described, strict=False):
        points, nodes = _refinement(unit, target)
        changes.append(Change(layer, nodes, closeness(set(points)) - decibels))
        refined[layer] = points
    best = sorted((change for change in changes if change.gain >= _WORTHWHILE), key=lambda change: -change.gain)
    advice = [note for unit, layer in zip(units[:_SUGGESTED], described, strict=False) for note in _dead(unit, layer)]

    def level_of(converted: GraphModule) -> float:
        other = Twin(converted)
        return metrics.decibels(
            objectives[len(data)].loss(lambda _: (other.outputs(other.run(other.sample(x))) for x in data))
        )

    setting, mended = None, closeness({point for change in best[:_SUGGESTED] for point in refined[change.layer]})
    if mended < settings.ENOUGH:
        setting, untried = settings.cheapest(model, twin, data, target, level_of)
        notes += untried
        setting = setting if setting and setting.decibels > mended + _NOTABLE else None
        advice.append(_advice(mended, setting))
    if is_guessed and (best or setting):
        advice.append(
            f"The graph names no target, so the suggestions are for {target.name}. For another, pass target=."
        )
    op = departure.first_in(twin.module, program, target, data[0]) if program and target.lowering else None
    notes += ["The program agrees with the graph."] if program and op is None else []
    return Diagnosis(
        decibels,
        tuple(described),
        tuple(best[:_SUGGESTED]),
        (op.name, module_path(op)) if op else None,
        tuple(notes),
        tuple(advice),
        setting,
    )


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


def _layer(unit: Unit, total: float) -> Layer:
    levels = (to_decibels(unit.sums[name]) for name in ("own", "weights", "activations", "total"))
    clipped, node = float(unit.clipped[0] / unit.clipped[1].clamp_min(1)), unit.ops[0]
    own, weights, activations, accumulated = levels
    return Layer(
        node.name,
        module_path(node),
        own,
        weights,
        activations,
        accumulated,
        clipped,
        float(unit.costs.sum()) / total,
        unit.channels.lost,
    )


def _refinement(unit: Unit, target: Target) -> tuple[list[Node], dict[str, str]]:
    """Return the points that a wider scheme would refine, and that scheme for each node concerned."""
    if unit.costs[0] > unit.costs[1]:
        return unit.weights, {origin(unit.ops[0]).name: _scheme(unit.ops[0], True, target)}
    # A wide result is of use only if its readers are wide too, and those behind any op that passes it on.
    points, ops = list(unit.activations), unit.ops[:1]
    for reader in (pending := list(_readers(unit.ops[-1])) if unit.results else []):
        ops.append(reader)
        same = [
            point
            for point in layers.rounded_as(reader)
            if read_encoding(point).matches(read_encoding(unit.results[-1]))
        ]
        points += same
        pending += _readers(reader) if same else []
    schemes = {origin(op).name: _scheme(op, False, target) for op in ops}
    if schemes[origin(ops[0]).name] == FLOAT:  # a clamp that was fused into the op would go on rounding its result
        schemes |= {origin(op).name: FLOAT for op in unit.ops}
    return points, schemes


def _readers(node: Node) -> Iterator[Node]:
    for user in readers(node):
        yield from [user] if is_op(user) else _readers(user)


def _scheme(op: Node, wider_weights: bool, target: Target) -> str:
    """Return the name of a scheme with wider weights or activations for `op`, or float if the target has none."""
    formats = [read_encoding(operand).format for operand in op.all_input_nodes if is_dequantize(operand)]
    data = formats[0] if formats else None
    is_layer = any(word in str(op.target) for word in ("conv", "linear", "addmm"))
    weight = min(format.bits for format in formats[1:] or formats) if is_layer and formats else 8
    if wider_weights and is_layer:
        activation, weight = (data.bits if data else 8, 8) if weight < 8 else (16, 16)
    else:
        activation = 16
    name = f"{activation}a{weight}w{'_dynamic' if data and data.dynamic else ''}"
    offered: Sequence[str] = [scheme.name for scheme in target.schemes]
    return name if name in offered and not (data and data.bits == 16 and not wider_weights) else FLOAT
