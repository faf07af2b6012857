"""Judging a program's outputs against its graph's, with a tolerance that the graph's own rounding sets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.analysis.calls import Call
from opquant.analysis.draws import BackendDraw, FloatGuess, ShiftedDraw
from opquant.analysis.further import further_from_float
from opquant.analysis.metrics import sqnr
from opquant.analysis.outline import Outline, OutputSpec, nodes_of
from opquant.calibration.masks import MASK_THRESHOLD
from opquant.core import graph as fx
from opquant.core.devices import on_cpu
from opquant.core.inputs import Inputs
from opquant.core.memory import is_out_of_memory
from opquant.core.qdq import DEQUANTIZE, read_encoding
from opquant.core.torch_private import pytree
from opquant.export.lineage import lineage_of
from opquant.runtimes import Tolerance
from opquant.runtimes.reference import MASK, Reference

_CALLS = 2  # of a graph with state: the second shows what the first has stored
_DRAWS = 32  # before an alarm. A near-tie that flips on a backend has by then all but surely flipped in a draw
# A draw has three times the power of two independent roundings, so this leaves a large part 8 dB above those.
_MARGIN = 1.5
_SMALL_PART_MARGIN = 3.0  # more, over the root of the part's size, since few values say little about their noise
_FEWEST_DRAWS = 4  # of many calls, whose noise varies little
_SLACK = 1.01  # on a number of steps, for float32's own rounding
_FEWEST_FLIPS = 4  # in a slice of integers; fewer may be near-ties that no draw met


@dataclass(frozen=True)
class Departure:
    """`node` gives the output concerned, or is the graph's output node."""

    node: Node
    reason: str


class Expectation:
    """What `module` returns for `example`. `calls` are the inputs to give a program, in a row from its first state."""

    def __init__(self, module: GraphModule, example: Inputs, tolerance: Tolerance) -> None:
        self._module, self._tolerance, self.reference = module, tolerance, Reference(module)
        self._results = [self.reference(example)]
        try:
            while self.reference.has_state and len(self._results) < _CALLS:
                self._results.append(self.reference(example))
        except (IndexError, RuntimeError) as error:  # the first call may have filled a cache
            if is_out_of_memory(error):
                raise
        self.calls = [example] * len(self._results)

    def departures(self, results: Sequence[Any]) -> list[Departure]:
        """Return at most one departure for each output, given what a program returned for `calls`."""
        end, outputs = self._module.graph.output_node(), []
        for call, (expected, result) in enumerate(zip(self._results, results, strict=True)):
            wanted, got = _named(expected), _named(result)
            if len(got) != len(wanted):
                return [Departure(end, f"the program returns {len(got)} value(s), and the graph {len(wanted)}")]
            got = got if got.keys() == wanted.keys() else dict(zip(wanted, got.values(), strict=True))
            leaves = (leaf for leaf in pytree.tree_leaves(end.args) if isinstance(leaf, Node | int | float))
            nodes = dict(zip(wanted, leaves, strict=False))
            for name, tensor in wanted.items():
                node = nodes.get(name)
                node = node if isinstance(node, Node) else end
                outputs.append(_Output(name, call, node, tensor, got[name], self._tolerance))
        return self._beyond_tolerance(outputs) or self._beyond_own_noise(outputs)

    def _beyond_tolerance(self, outputs: list["_Output"]) -> list[Departure]:
        # The tolerance only grows with each draw, so a correct program needs few.
        drawn_runs = draws(BackendDraw, self._module, self._tolerance, self.calls)
        while (outputs := [each for each in outputs if each.fault()]) and (drawn := next(drawn_runs, None)):
            for output in outputs:
                output.allow(_named(drawn[output.call])[output.name])
        first = {output.name: output for output in reversed(outputs)}
        return [Departure(each.node, each.fault()) for each in outputs if first[each.name] is each]

    def _beyond_own_noise(self, outputs: list["_Output"]) -> list[Departure]:
        """A sensitive graph magnifies the backend's tolerance, so the program is also held to the graph's own noise."""
        if all(output.is_negligible() for output in outputs):
            return []
        known = self._in_float()
        exact = known or next(draws(FloatGuess, self._module, self._tolerance, self.calls), None)
        if exact is None:
            return []
        by_call = [[output for output in outputs if output.call == call] for call in range(len(self.calls))]
        found = further_from_float(
            Outline(tuple(OutputSpec(output.name) for output in by_call[0]), False, {}),
            [Call((), [True])] * len(self.calls),
            _leaves(exact),
            _leaves(self._results),
            [[output.got for output in own] for own in by_call],
            map(_leaves, draws(ShiftedDraw, self._module, self._tolerance, self.calls)),
            [output.negligible for output in by_call[0]],
        )
        basis = "" if known else "by an estimate, "
        return [
            Departure(
                by_call[0][index].node,
                f"the program's output{by_call[0][index].name} departs from the graph's: {basis}it has "
                f"{program:.0f} dB against the float model, and the graph {graph:.0f}",
            )
            for index, program, graph in found
        ]

    def _in_float(self) -> list[Any] | None:
        """Return the results of the float graph that a graph from `quantize` carries, if it still fits that one."""
        state = lineage_of(self._module).state
        if state is None or self.reference.has_state or _ports(state.graph) != _ports(self._module):
            return None
        return [Reference(on_cpu(state.graph))(call) for call in self.calls]


def draws(
    kind: type[BackendDraw | ShiftedDraw], module: GraphModule, tolerance: Tolerance, calls: Sequence[Inputs]
) -> Iterator[list[Any]]:
    """Give what one draw after another returns for `calls` in a row."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(_DRAWS if len(calls) <= _CALLS else max(_DRAWS // len(calls), _FEWEST_DRAWS)):
        life = kind(module, tolerance, generator)
        try:
            results = [life(call) for call in calls]
        except (IndexError, RuntimeError) as error:  # the graph itself runs, so an index was drawn out of its range
            if is_out_of_memory(error):
                raise
            continue
        yield results


def negligible_error(node: Node, tolerance: Tolerance) -> float:
    """Return the share of an output's RMS value by which a program may always differ from its graph."""
    in_bytes = node.target is DEQUANTIZE and read_encoding(node).format.bits <= 8
    return tolerance.negligible_in_bytes if in_bytes else tolerance.negligible


class _Output:
    """One output of one call. Its parts are the whole, and each slice at one index of one axis."""

    def __init__(self, name: str, call: int, node: Node, wanted: Tensor, got: Tensor, tolerance: Tolerance) -> None:
        self.name, self.call, self.node, self.got = name, call, node, got
        self.negligible = negligible_error(node, tolerance)
        self._is_float = wanted.is_floating_point() or wanted.is_complex()
        self._wanted, self._got = _real(wanted), _real(got)
        self._settled = torch.ones_like(self._wanted, dtype=torch.bool)  # no draw has made these NaN or infinite
        self._steady = self._settled.clone()  # and none has changed these
        axes = [None, *(axis for axis, size in enumerate(self._wanted.shape) if size > 1)] if wanted.numel() else []
        plain = self._wanted.where(self._wanted.isfinite() & (self._wanted > MASK), 0)
        encoding = read_encoding(node) if node.target is DEQUANTIZE else None
        steps = 1 if encoding is not None and encoding.format.bits <= 8 else tolerance.wide_steps
        least = float(encoding.scale) * steps * _SLACK if encoding else _underflow(plain, self.negligible)
        share = self.negligible if self._is_float else 0
        self._allowed = {axis: (_level(plain, axis) * share).clamp_min(least) for axis in axes}
        self._power = float(plain.square().sum())

    def is_negligible(self) -> bool:
        """Tell whether the whole output differs from the graph's by less than the target always allows."""
        if self._got.shape != self._wanted.shape:
            return False
        allowed = self._power * self.negligible**2 if self._is_float else 0
        return float(_error(self._wanted, self._got).square().sum()) <= allowed

    def allow(self, drawn: Tensor) -> None:
        """Widen the tolerance by what the graph gives under other roundings."""
        if (drawn := _real(drawn)).shape != self._wanted.shape:
            self._settled.fill_(False)  # its very shape hangs on a rounding
            return
        error = _error(self._wanted, drawn)
        self._settled &= error.isfinite()
        self._steady &= error == 0
        for axis, allowed in self._allowed.items():
            margin = _MARGIN + _SMALL_PART_MARGIN / math.sqrt(max(error.numel() // allowed.numel(), 1))
            self._allowed[axis] = allowed.maximum(margin * _level(error.where(self._settled, 0), axis))

    def fault(self) -> str:
        """Say what is wrong beyond the tolerance so far, if anything."""
        wanted, got, subject = self._wanted, self._got, f"the program's output{self.name}"
        when = f" in call {self.call + 1}" if self.call else ""
        if got.shape != wanted.shape:
            is_sure = self._settled.any() or not wanted.numel()
            return f"{subject} has the shape {list(got.shape)}, and the graph's {list(wanted.shape)}" * bool(is_sure)
        error = _error(wanted, got).where(self._settled, 0)
        if count := int(error.isinf().sum()):
            return f"{subject} and the graph's differ{when} in {count} value(s) that one has as NaN or infinite"
        for axis, allowed in self._allowed.items():
            excess = _level(error, axis) - allowed
            if not self._is_float and axis is not None:
                excess *= _rows(error, axis).count_nonzero(1) >= _FEWEST_FLIPS
            if (excess > 0).any():
                index = int(excess.argmax())
                part = "" if axis is None else f" at index {index} of axis {axis}"
                size = self._size(_rows(wanted, axis)[index], _rows(error, axis)[index], float(allowed[index]))
                return f"{subject} departs from the graph's{when}{part}: {size}"
        # Among many near-ties the size of an error in an index says little, but where it stands does.
        flips = 0 if self._is_float else int(error[self._steady].count_nonzero())
        if flips >= max(_FEWEST_FLIPS, int(self._steady.sum()) / 2):
            return f"{subject} departs from the graph's{when}: {flips} values differ that are not near a tie"
        return ""

    def _size(self, wanted: Tensor, error: Tensor, allowed: float) -> str:
        if not self._is_float:
            return f"{int(error.count_nonzero())} of {len(error)} values differ"
        wanted = wanted.where(wanted.isfinite() & (wanted > MASK), 0)
        return (
            f"{sqnr(wanted, wanted + error):.0f} dB, an RMS error of {float(_level(error, None)):.3g} "
            f"where rounding explains {allowed:.3g}"
        )


def _underflow(values: Tensor, negligible: float) -> float:
    """Return what float16 may flush to zero, unless the whole output is that small."""
    return min(torch.finfo(torch.float16).tiny, negligible * float(_level(values, None))) if values.numel() else 0.0


def _named(result: Any) -> dict[str, Tensor]:
    """Return each number or tensor, under the subscripts that reach it."""
    return {
        pytree.keystr(path): torch.as_tensor(leaf)
        for path, leaf in pytree.tree_leaves_with_path(result)
        if isinstance(leaf, Tensor | np.ndarray | np.generic | int | float)
    }


def _ports(module: GraphModule) -> list[str]:
    """Describe a graph's inputs, outputs and guards, which an edit that changes its meaning would alter."""
    graph = module.graph
    ports = (*graph.find_nodes(op="placeholder"), *nodes_of(graph.output_node()))
    return [
        *(str(getattr(fx.value(port), "shape", None)) for port in ports),
        *(n.op for n in graph.nodes if fx.is_guard(n)),
    ]


def _leaves(results: Sequence[Any]) -> list[list[Tensor]]:
    return [list(_named(result).values()) for result in results]


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _error(wanted: Tensor, got: Tensor) -> Tensor:
    """Return the error of each value. It is infinite where only one of the two is finite."""
    same = (wanted == got) | (wanted.isnan() & got.isnan()) | ((wanted <= MASK) & (got <= -MASK_THRESHOLD))
    return (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _rows(values: Tensor, axis: int | None) -> Tensor:
    return values.reshape(1, -1) if axis is None else values.movedim(axis, 0).reshape(values.shape[axis], -1)


def _level(values: Tensor, axis: int | None) -> Tensor:
    """Return the root mean square of each part."""
    return _rows(values, axis).square().mean(1).sqrt()
