"""What a method returns for its reference input, how far a correct device may differ, and what that would miss."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.analysis.compare import tensors_of
from opquant.analysis.draws import BackendDraw, ShiftedDraw
from opquant.analysis.outline import names_in
from opquant.analysis.verification import run_by_signature
from opquant.core import execution
from opquant.core.errors import SimulatorError
from opquant.core.memory import is_out_of_memory
from opquant.core.qdq import DEQUANTIZE, read_encoding
from opquant.core.torch_private import pytree
from opquant.runtimes import Method, Tolerance
from opquant.runtimes.program import OwnProgram
from opquant.runtimes.reference import MASK, Reference, placeholder_values
from opquant.runtimes.writes import written_inputs

_DRAWS = 8  # the largest error among these varies little, unless an output has only a few values
_MARGIN = 1.5  # over that error; for n values it grows by itself over sqrt(n), since few values measure noise poorly
_SLACK = 1.01  # an error of exactly one step size must stay within the limit despite float32's own rounding
_MOST_SWAPS = 6  # each takes a run of the graph, and a cache has hundreds of inputs of one shape


class Expected(NamedTuple):
    """An output in the graph's type. On a correct device, all but `outliers` of its values lie within `atol`."""

    values: Tensor
    atol: float
    outliers: int

    def admits(self, other: Tensor) -> bool:
        """Tell whether `other` would pass for this output."""
        return other.shape == self.values.shape and int((_error(self.values, other) > self.atol).sum()) <= self.outliers


class Expectation:
    """The `outputs` of a method for its example: its results, and then the inputs that it writes.

    They are the `program`'s own if it `has_run`, and otherwise the graph's. `names` are those of the results, and
    `places` theirs among the flat results, which may also hold numbers.
    """

    def __init__(self, program: Any, method: Method, tolerance: Tolerance) -> None:
        self._graph, self._leaves = method.module, placeholder_values(method.module, method.example)
        flat, written = _run(Reference(self._graph), self._leaves)
        exact, self.names = tensors_of([flat, written]), names_in(self._graph.graph.process_outputs(flat))
        self.places = [place for place, leaf in enumerate(pytree.tree_leaves(flat)) if isinstance(leaf, Tensor)]
        nodes = pytree.tree_leaves(self._graph.graph.output_node().args[0])
        results = _results(program, method)
        self.has_run = results is not None
        got = exact if results is None else [*results, *exact[len(results) :]]
        drawn, steps = (
            list(self._draws(tolerance)),
            [*(_step(nodes[place]) for place in self.places), *[0.0] * len(written)],
        )
        self.outputs = [
            _expected(values, exact[index], [draw[index] for draw in (*drawn, got)], steps[index], tolerance)
            for index, values in enumerate(got)
        ]

    def unnoticed(self, names: Sequence[str]) -> list[str]:
        """Return the usual mistakes after which the outputs would still pass. `names` are those of the flat inputs."""
        tensors = [(place, leaf) for place, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        pairs = itertools.combinations(tensors, 2)
        alike = ((a, b) for (a, x), (b, y) in pairs if (x.dtype, x.shape) == (y.dtype, y.shape))
        mistakes = {f"zeros in the place of {names[place]}": {place: leaf * 0} for place, leaf in tensors[:1]}
        for a, b in itertools.islice(alike, _MOST_SWAPS):
            mistakes[f"a swap of {names[a]} and {names[b]}"] = {a: self._leaves[b], b: self._leaves[a]}
        return [mistake for mistake, changed in mistakes.items() if self._passes(changed)]

    def _passes(self, changed: dict[int, Tensor]) -> bool:
        with _unless_out_of_range():
            got = tensors_of(_run(Reference(self._graph), [changed.get(*own) for own in enumerate(self._leaves)]))
            return all(expected.admits(own) for expected, own in zip(self.outputs, got, strict=True))
        return False

    def _draws(self, tolerance: Tolerance) -> Iterator[list[Tensor]]:
        """Yield the graph's outputs under other roundings.

        A device shares its simulator's or runtime's own errors, so two runs of one program differ by no more than two
        independent roundings do. Against the graph, it may make all the errors that the target's `tolerance` allows.
        """
        kind, generator = ShiftedDraw if self.has_run else BackendDraw, torch.Generator().manual_seed(0)
        for _ in range(_DRAWS):
            with _unless_out_of_range():
                yield tensors_of(_run(kind(self._graph, tolerance, generator), self._leaves))


@contextlib.contextmanager
def _unless_out_of_range() -> Iterator[None]:
    """Skip a run in which a changed value has become an index out of its range."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise


@torch.no_grad()
def _run(runner: Reference, leaves: Sequence[Any]) -> tuple[Any, list[Tensor]]:
    """Return the graph's flat results, and the new contents of the inputs that it writes."""
    own = pytree.tree_map_only(Tensor, torch.clone, list(leaves))
    results = pytree.tree_map_only(Tensor, torch.clone, execution.run(runner.module, own, runner.compute))
    return results, [own[place] for place in written_inputs(runner.module.graph)]


@torch.no_grad()
def _results(program: Any, method: Method) -> list[Tensor] | None:
    """Return the results of the program's first call, or `None` if only a device can run it."""
    call = method.example.map(torch.clone)
    try:
        if isinstance(program, OwnProgram):
            return tensors_of(program.trial([call]))
        return tensors_of(run_by_signature(program, method.module, call))
    except (SimulatorError, NotImplementedError, ImportError):
        return None


def _step(result: Node) -> float:
    """Return the step size of a result, or 0 if it is not rounded."""
    return float(read_encoding(result).scale) if result.target is DEQUANTIZE else 0.0


def _expected(got: Tensor, exact: Tensor, drawn: Sequence[Tensor], step: float, tolerance: Tolerance) -> Expected:
    errors = [_error(exact, own) for own in drawn if own.shape == exact.shape and own.numel()]
    margin = _MARGIN * (1 + 1 / math.sqrt(max(exact.numel(), 1)))
    if not (got.is_floating_point() or got.is_complex()):  # an index that is off at all may be off by any amount
        return Expected(got, 0.0, math.ceil(_MARGIN * max((int(own.count_nonzero()) for own in errors), default=0)))
    largest = max((float(own.nan_to_num(posinf=0).max()) for own in errors), default=0.0)
    sizes = got.abs()[got.abs() < -MASK].double()
    least = tolerance.negligible * float(sizes.square().mean().sqrt()) if sizes.numel() else 0.0
    return Expected(got, max(margin * largest, least, step * _SLACK), 0)


def _error(wanted: Tensor, got: Tensor) -> Tensor:
    """Return the error of each value, which is infinite where only one of the two is finite."""
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    is_same = (wanted == got) | (wanted.isnan() & got.isnan())
    is_same |= (wanted <= MASK) & (got <= MASK) if wanted.is_floating_point() else False
    return (got.to(wide) - wanted.to(wide)).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
