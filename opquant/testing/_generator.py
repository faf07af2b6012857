"""Generating a small random model from a seed."""

import random
import re
import warnings
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from opquant.testing import _templates
from opquant.testing._graphs import Graph, Step

_OPS = (2, 4)  # a fault in context needs two or three neighbours, and compiling costs by the op
_SIZES = (4, 2048)  # values in a tensor: enough to measure, and few enough for a simulator
_LARGEST = 1e4  # beyond this, a result is no realistic activation
_BRANCHING = 0.25  # how often a step reads an older tensor, and not the latest


def generate(seed: int, scheme: str) -> Graph:
    """Return the random model for `seed`. The same seed gives the same model under every scheme."""
    rng = random.Random(seed)
    graph, batch = Graph(seed, scheme, (), ()), rng.choice((1, 1, 1, 1, 2))
    if rng.random() < 0.05:
        graph = replace(graph, steps=(Step(0, _templates.PIXELS.replace("$s", f"{batch}, 8, 8, 3")),))
        graph = _Draft(graph, graph.values(), "t0", rng).extended(rng.choice(_templates.OPENINGS))
    else:
        code = rng.choice(_templates.FLOATS).replace("$s", f"{batch}, {rng.choice(_templates.SHAPES)}")
        graph = replace(graph, steps=(Step(0, _chosen(code, rng)),))
    values, wanted = graph.values(), rng.randint(*_OPS)
    while len(graph.ops) < wanted:
        (family,) = rng.choices(list(_templates.FAMILIES), list(_templates.FAMILIES.values()))
        floats = [name for name, value in values.items() if value.is_floating_point()]
        operand = rng.choice(floats) if rng.random() < _BRANCHING else floats[-1]
        try:
            with warnings.catch_warnings(action="error"):
                longer = _Draft(graph, values, operand, rng).extended(rng.choice(family))
                more = longer.values()
        except (RuntimeError, ValueError, IndexError, AssertionError, SyntaxError, TypeError, Warning):
            continue  # the template does not fit this operand
        if _is_realistic(more[longer.steps[-1].name], batch):
            graph, values = longer, more
    read = {name for step in graph.steps for name in step.reads}
    outputs = [step.name for step in graph.ops if step.name not in read or rng.random() < 0.15]
    return replace(graph, outputs=tuple(outputs))


def _is_realistic(values: Tensor, batch: int) -> bool:
    """Tell whether `values`, stacked over the batches, have a usable shape and magnitude and vary between batches."""
    fits = 3 <= values.dim() <= 6 and values.shape[1] == batch and _SIZES[0] <= values[0].numel() <= _SIZES[1]
    return fits and bool(values.abs().max() < _LARGEST and values.std(0).mean() > 1e-3)


def _chosen(template: str, rng: random.Random) -> str:
    """Return `template` with each `{a|b}` replaced by one of its choices, at random."""
    return re.sub(r"\{([^{}]*)\}", lambda choice: rng.choice(choice[1].split("|")), template)


class _Draft:
    """A graph's next step in the making. It fills in one template, and adds the inputs that the template asks for."""

    def __init__(self, graph: Graph, values: dict[str, Tensor], operand: str, rng: random.Random) -> None:
        self._graph, self._values, self._operand, self._rng = graph, values, operand, rng
        self._steps = list(graph.steps)
        self._shape = list(values[operand].shape[1:])

    def extended(self, template: str) -> Graph:
        shape, rng = self._shape, self._rng
        axis = rng.randrange(1, len(shape))
        narrow = [1 if index == axis else size for index, size in enumerate(shape)]
        meanings: dict[str, Callable[[], object]] = {
            "x": lambda: self._operand,
            "y": lambda: self._like(shape),
            "z": lambda: self._like(narrow),
            "flags": lambda: self._input(_templates.FLAGS, rng.choice((shape, [shape[0], *narrow[1:-1], shape[-1]]))),
            "ids": lambda: self._input(_templates.IDS, shape[:-1]),
            "s": lambda: _listed(shape),
            "lead": lambda: _listed(shape[:-1]),
            "c": lambda: shape[1],
            "w": lambda: shape[-1],
            "d": lambda: rng.choice((axis, axis - len(shape))),
            "k": lambda: rng.randint(1, 3),
            "m": lambda: f"self.m{len(self._steps)}",
            "t": lambda: f"t{len(self._steps)}",
        }
        text = _chosen(template, rng)
        for name, meaning in meanings.items():  # inputs first, as they move the step's own number
            if re.search(placeholder := rf"\${name}\b", text):
                text = re.sub(placeholder, str(meaning()), text)
        step = Step(len(self._steps), *(part.strip() for part in text.split(";")))
        return replace(self._graph, steps=(*self._steps, step))

    def _like(self, shape: list[int]) -> str:
        """Return the name of another float tensor with this shape, which makes a branch, or else of a new input."""
        fitting = [
            name
            for name, value in self._values.items()
            if value.is_floating_point() and list(value.shape[1:]) == shape and name != self._operand
        ]
        return self._rng.choice(fitting) if fitting else self._input(self._rng.choice(_templates.FLOATS[:3]), shape)

    def _input(self, template: str, shape: list[int]) -> str:
        self._steps.append(Step(len(self._steps), _chosen(template, self._rng).replace("$s", _listed(shape))))
        return self._steps[-1].name


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
