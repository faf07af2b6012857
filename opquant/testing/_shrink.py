"""Making a failing model smaller."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from opquant.testing._graphs import Graph, Step


def shrink(graph: Graph, fails: Callable[[Graph], bool]) -> Graph:
    """Return a reduced graph that still `fails`, and no longer does once any one output or op is taken away."""
    tried = {graph}
    while True:
        for smaller in sorted(map(Graph.pruned, _smaller(graph)), key=lambda candidate: len(candidate.ops)):
            if smaller not in tried and smaller.ops:
                tried.add(smaller)
                if fails(smaller):
                    graph = smaller
                    break
        else:
            return graph


def _smaller(graph: Graph) -> Iterator[Graph]:
    """Yield variants of the graph with fewer outputs, or with one op bypassed or replaced by an input."""
    values = graph.values()
    for step in graph.ops:
        yield replace(graph, outputs=(step.name,))
        if step.name in graph.outputs:
            yield replace(graph, outputs=tuple(name for name in graph.outputs if name != step.name))
            continue
        drawn = Step(step.number, _drawn_like(values[step.name]))
        yield replace(graph, steps=tuple(drawn if other is step else other for other in graph.steps))
        for operand in step.reads:
            if (values[operand].shape, values[operand].dtype) == (values[step.name].shape, values[step.name].dtype):
                yield replace(graph, steps=tuple(_reading(other, step.name, operand) for other in graph.steps))


def _drawn_like(values: Tensor) -> str:
    """Return code that draws an input with the shape and spread of `values`, which are stacked over the batches."""
    normal = f"torch.randn({', '.join(map(str, values.shape[1:]))}) * {values.std():.3g} + {values.mean():.3g}"
    return f"({normal}).clamp({values.min():.3g}, {values.max():.3g})"


def _reading(step: Step, old: str, new: str) -> Step:
    """Return `step` reading the tensor `new` in place of `old`."""
    code, write = (re.sub(rf"\b{old}\b", new, text) for text in (step.code, step.write))
    return step if step.name == old else replace(step, code=code, write=write)
