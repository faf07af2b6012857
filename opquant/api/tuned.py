"""What is left of a workbench once the steps are done: all that converting, diagnosing and training need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opquant.analysis.calls import SampleSet
from opquant.calibration.blueprint import Bias, Weight
from opquant.calibration.encodings import Choice, Encodings, Rounded
from opquant.core import constants, diagnostics
from opquant.core import graph as fx
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding
from opquant.core.inputs import Inputs
from opquant.engine.workbench import Workbench
from opquant.export.made_up import Sketch, sketch_of
from opquant.planning.plan import Plan
from opquant.quantizer import OpQuantizer
from opquant.quantizer.handover import HANDOVER, Handover
from opquant.quantizer.quantizer import planner_of


def handover_of(bench: Workbench, earlier: tuple[Diagnostic, ...] = ()) -> Handover:
    encodings, notes = (
        bench.final_encodings(),
        [*earlier, *(finding for of_step in bench.findings.values() for finding in of_step)],
    )
    for node in bench.plan.requests:
        op, scheme = bench.plan.ops.get(node), bench.widened.get(node.name)
        if node in bench.layers and node not in bench.own_layers:
            reason = "this small layer was added, so that the layers around it lose less by rounding"
            notes.append(diagnostics.at(node, Kind.NOTE, reason, "To add no ops, pass spare_bits=0"))
        elif node.name in bench.notes and not (op and op.demand.shared):
            reason, remedy = bench.notes[node.name]
            notes.append(diagnostics.at(node, Kind.NOTE, reason.format(scheme or "float on the CPU"), remedy))
    return Handover(tuple(notes), bench.widened, encodings.ranges.calibration, encodings.choices)


def sketches_of(graph: GraphModule, samples: Sequence[Mapping[Node, Any]]) -> dict[str, Sketch]:
    """Describe each of the graph's tensor inputs over all `samples`, by its placeholder's name."""
    inputs = [node for node in graph.graph.find_nodes(op="placeholder") if fx.is_tensor(node)]
    sizes_vary = len({tuple(sample[node].shape for node in inputs) for sample in samples}) > 1
    return {node.name: sketch_of([sample[node] for sample in samples], sizes_vary) for node in inputs}


@dataclass(frozen=True)
class Tuned:
    """The state after the steps: `graph` is the float graph as they left it, and `encodings` are the converted one's.

    `example` is an input to lower with: the first calibration batch, unless `example_is_made_up`. A saved result holds
    no batch, so loading it makes one up from the `sketches`, which describe each input's values.
    """

    graph: GraphModule
    quantizer: OpQuantizer
    handover: Handover
    encodings: dict[str, Encoding]
    example: Inputs | None = None
    example_is_made_up: bool = False
    judged: SampleSet | None = None  # the samples of the verdict, which no file holds
    spent: frozenset[int] = frozenset()  # the digests of the rows that were calibrated or tuned on
    sketches: Mapping[str, Sketch] = field(default_factory=dict)

    def float_model(self) -> GraphModule:
        """Return a float32 copy of `graph`, which computes what the user's model does, up to rounding."""
        constants.own_in_float32(graph := constants.copy_of(self.graph))
        return graph

    def resume(self, bench: Workbench) -> None:
        """Bring a new bench, on a copy of `graph`, to where the steps left off."""
        assert self.handover.calibration is not None
        self._require_same_formats(bench.planner.plan(bench.graph, self.handover.widened))
        bench.resume(self.handover.widened, self.handover.calibration, self.handover.choices)

    def _require_same_formats(self, plan: Plan) -> None:
        formats = {name: point.format for name, point in plan.blueprint.points.items()}
        if any(formats.get(name) != encoding.format for name, encoding in self.encodings.items()):
            raise QuantizationError(
                "The result was quantized under other rules or another table. Pass opquant.load the rules= and "
                "target= that quantize had."
            )

    @torch.no_grad()
    def to_train(self) -> GraphModule:
        """Return a graph for `prepare_qat_pt2e`, whose weights and biases are the dequantized tuned codes."""
        graph, handover = self.float_model(), self.handover
        plan = planner_of(self.quantizer).plan(graph, handover.widened)
        self._require_same_formats(plan)
        assert handover.calibration is not None
        floats = {name: fx.stored(node).detach() for name, node in plan.constant_nodes.items()}
        encodings = Encodings(plan.blueprint, handover.calibration, floats.__getitem__, handover.choices)
        choices: dict[str, Choice] = dict(handover.choices)
        replaced: dict[str, Node] = {}
        for slot, point in plan.points.items():
            if isinstance(point, Weight | Bias) and not isinstance(slot, Node):
                (old, reader), name = slot, point.name
                if name not in replaced:
                    rounded, held = Rounded(encodings[name], encodings.codes(name)), constants.held(old)
                    values = rounded.encoding.dequantize(rounded.codes).to(held.device)
                    with graph.graph.inserting_after(old):
                        replaced[name] = fx.add_constant(graph, old.name, values.requires_grad_(held.requires_grad))
                    choices.pop(name, None)
                    choices |= {name: rounded} if isinstance(point, Weight) else {}
                reader.replace_input_with(old, replaced[name])
        fx.tidy(graph)
        graph.meta[HANDOVER] = replace(handover, choices=choices)
        return graph
