"""The workbench, through which one step reads the model and proposes an edit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor
from torch.fx import Node

from opquant.calibration import storage
from opquant.calibration.encodings import Choices, Encodings, Rounded
from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.diagnostics import Diagnostic
from opquant.core.provenance import inherit, mark_changed
from opquant.core.schemes import Scheme
from opquant.engine.edits import Edit, applied
from opquant.engine.layers import Layer
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation


class Workbench:
    """What one call of a step reads, and the `edit` that it proposes. Nothing that a step does here changes the model.

    `simulation` shows the model as the step found it, with the ranges and codes that it has chosen since. Other schemes
    and constants show only in a `preview`.
    """

    def __init__(self, simulation: Simulation, journal_key: str = "") -> None:
        self.simulation, self.edit = simulation, Edit()
        self._start, self._journal_key = simulation, journal_key
        self._twins: dict[str, Node] = {}

    @property
    def layers(self) -> Mapping[Node, Layer]:
        """The linear layers and convolutions that have weights to round, in the graph's order."""
        return self.simulation.layers

    @property
    def encodings(self) -> Encodings:
        """The encoding of each quantized tensor, by name."""
        return self.simulation.encodings

    @property
    def fit(self) -> Sequence[Sample]:
        """The samples to learn from. The step is judged on others."""
        return self.simulation.context.fit

    def choose(self, choices: Choices) -> None:
        """Propose a range, an encoding, codes or a bias correction for the points with these names."""
        graph = self._start.state.graph
        choices = {
            name: Rounded(choice.encoding, constants.kept(graph, choice.codes))
            if isinstance(choice, Rounded)
            else choice
            for name, choice in choices.items()
        }
        self.edit = replace(self.edit, choices={**self.edit.choices, **choices})
        self.simulation = self.simulation.choosing(choices)

    def widen(self, schemes: Mapping[Node, Scheme | str | None]) -> None:
        """Propose another scheme for some nodes: a `Scheme`, a name such as "16a8w", or `None` for float."""
        target = self.simulation.state.target
        named = {node: target.scheme(scheme) if isinstance(scheme, str) else scheme for node, scheme in schemes.items()}
        self.edit = replace(self.edit, schemes={**self.edit.schemes, **named})

    def replace_constant(self, reader: Node, operand: Node | str, values: Tensor | None, *factors: Tensor) -> None:
        """Propose other values for one reader's constant, which is given as a node or as the name of an argument.

        If `values` is `None`, the old values are scaled by `factors`. That takes no memory until the step is kept.
        A layer that has no bias can be given one.
        """
        reader = self.draft(reader)
        old, graph = (
            self.draft(operand) if isinstance(operand, Node) else fx.arguments(reader)[operand],
            fx.owner(reader),
        )
        is_new = old is None
        old = fx.arguments(reader)["weight"] if is_new else old  # which gives the bias its device and its origin
        held, name = fx.held(old), f"{reader.name}_{operand}" if is_new else old.name
        data = held if values is None else constants.to_store(graph, values.to(held.device))
        with graph.graph.inserting_before(reader):
            new = fx.add_constant(graph, name, data.detach().requires_grad_(held.requires_grad), as_it_is=True)
        inherit(new, old)
        mark_changed(new)
        if values is None:
            constants.scale_lazily(new, old, *(factor.to(held.device) for factor in factors))
        if isinstance(operand, Node):
            reader.replace_input_with(old, new)
        else:
            fx.set_argument(reader, operand, new)

    def draft(self, node: Node) -> Node:
        """Return the twin of `node` in the proposed copy of the graph, where the step may add and change nodes."""
        graph = self.edit.graph or constants.copy_of(self._start.state.graph)
        self.edit = replace(self.edit, graph=graph)
        if node.name not in self._twins:
            self._twins = {twin.name: twin for twin in graph.graph.nodes}
        return self._twins[node.name]

    def report(self, finding: Diagnostic) -> None:
        """Add a diagnostic to the result, whether or not the step is kept."""
        self.edit = replace(self.edit, findings=(*self.edit.findings, finding))

    def preview(self) -> Simulation:
        """Return the simulation of the model with all that has been proposed so far."""
        return applied(self._start, replace(self.edit, graph=self.edit.graph and constants.copy_of(self.edit.graph)))

    def remembered(self, part: object, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return the tensors of one `part` of the step's work, from the `work_dir` if an earlier run got that far."""
        return self.simulation.context.journal.remembered(f"{self._journal_key}-{part}", compute)

    def decide(self, part: object, compute: Callable[[], Choices]) -> Choices:
        """`choose` and return the choices of one `part` of the step's work, which are `remembered`."""
        choices = storage.to_choices(self.remembered(part, lambda: storage.from_choices(compute())))
        self.choose(choices)
        return choices
