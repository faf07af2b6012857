"""Checking that a lowered program computes what its converted graph does, up to rounding.

The tolerance comes from *draws*. A draw is a run of the graph in which each activation moves at random by as much as a
correct backend might move it. A *departure* is a difference between program and graph that no draw explains.
"""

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

_CALLS = 2  # a graph with state is called twice, since the second call shows what the first has stored
# A departure is reported only after this many draws. If two nearly equal values swap their order on the backend, they
# have almost surely swapped in one of the draws too.
_DRAWS = 32
_FEWEST_DRAWS = 4  # enough if each draw makes many calls, since its total error then varies little
# The program's RMS error may be this many times a draw's, which adds 3.5 dB. A draw's mean squared error is already
# three times that between two independent roundings (4.8 dB), so the limit lies about 8 dB above the latter.
_MARGIN = 1.5
_SMALL_PART_MARGIN = 3.0  # for n values the margin grows by this over sqrt(n), since few values measure noise poorly
_SLACK = 1.01  # an error of exactly one step size must stay within the limit despite float32's own rounding
_FEWEST_FLIPS = 4  # fewer wrong integers in a slice may come from near-ties that no draw happened to flip


@dataclass(frozen=True)
class Departure:
    """A difference that rounding does not explain. `node` computes the output concerned, or is the output node."""

    node: Node
    reason: str


class Expectation:
    """The results of `module` for `example`, to compare a program with.

    Reset the program's state, call it on each of `calls` in order, and give the results to `departures`.
    """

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
        """Return the departures that no draw explains. Drawing stops as soon as all outputs are within tolerance."""
        remaining_draws = draws(BackendDraw, self._module, self._tolerance, self.calls)
        while (outputs := [output for output in outputs if output.fault()]) and (drawn := next(remaining_draws, None)):
            for output in outputs:
                output.allow(_named(drawn[output.call])[output.name])
        first = {output.name: output for output in reversed(outputs)}
        return [Departure(output.node, output.fault()) for output in outputs if first[output.name] is output]

    def _beyond_own_noise(self, outputs: list["_Output"]) -> list[Departure]:
        """Return a departure for each output in which the program is clearly further from float than the graph is.

        In a graph that amplifies small errors, the draws differ so much that they alone would excuse a wrong program.
        """
        if all(output.is_negligible() for output in outputs):
            return []
        known = self._in_float()
        exact = known or next(draws(FloatGuess, self._module, self._tolerance, self.calls), None)
        if exact is None:
            return []
        by_call = [[output for output in outputs if output.call == call] for call in range(len(self.calls))]
        # Only the outputs are compared, each as a whole. So a call needs no inputs, and counts as one sample.
        worse = further_from_float(
            Outline(tuple(OutputSpec(output.name) for output in by_call[0]), is_batched=False, vocabularies={}),
            [Call(inputs=(), counted=[True])] * len(self.calls),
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
            for index, program, graph in worse
        ]

    def _in_float(self) -> list[Any] | None:
        """Return the results of the float graph that `quantize` kept, or `None` if there is no comparable one."""
        state = lineage_of(self._module).state
        if state is None or self.reference.has_state or _interface(state.graph) != _interface(self._module):
            return None
        return [Reference(on_cpu(state.graph))(call) for call in self.calls]


def draws(
    kind: type[BackendDraw | ShiftedDraw], module: GraphModule, tolerance: Tolerance, calls: Sequence[Inputs]
) -> Iterator[list[Any]]:
    """Yield the results of each draw. A draw starts from the graph's initial state, and makes `calls` in order."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(_DRAWS if len(calls) <= _CALLS else max(_DRAWS // len(calls), _FEWEST_DRAWS)):
        draw = kind(module, tolerance, generator)
        try:
            results = [draw(call) for call in calls]
        except (IndexError, RuntimeError) as error:  # the graph itself runs, so an index was drawn out of its range
            if is_out_of_memory(error):
                raise
            continue
        yield results


def negligible_error(node: Node, tolerance: Tolerance) -> float:
    """Return the share of an output's RMS value by which a program may always differ from its graph."""
    is_8_bit = node.target is DEQUANTIZE and read_encoding(node).format.bits <= 8
    return tolerance.negligible_in_bytes if is_8_bit else tolerance.negligible


class _Output:
    """One output of one call. Its error is judged in *parts*: the whole, and each slice at one index of one axis."""

    def __init__(self, name: str, call: int, node: Node, wanted: Tensor, got: Tensor, tolerance: Tolerance) -> None:
        self.name, self.call, self.node, self.got = name, call, node, got
        self.negligible = negligible_error(node, tolerance)
        self._is_float = wanted.is_floating_point() or wanted.is_complex()
        self._wanted, self._got = _real(wanted), _real(got)
        self._always_finite = torch.ones_like(self._wanted, dtype=torch.bool)  # in all draws so far
        self._never_changed = self._always_finite.clone()
        axes = [None, *(axis for axis, size in enumerate(self._wanted.shape) if size > 1)] if wanted.numel() else []
        unmasked = self._wanted.where(self._wanted.isfinite() & (self._wanted > MASK), 0)
        encoding = read_encoding(node) if node.target is DEQUANTIZE else None
        step_count = 1 if encoding is not None and encoding.format.bits <= 8 else tolerance.wide_steps
        least = float(encoding.scale) * step_count * _SLACK if encoding else _underflow(unmasked, self.negligible)
        share = self.negligible if self._is_float else 0
        self._allowed = {axis: (_rms(unmasked, axis) * share).clamp_min(least) for axis in axes}
        self._sum_of_squares = float(unmasked.square().sum())

    def is_negligible(self) -> bool:
        """Tell whether the whole output differs from the graph's by less than the target always allows."""
        if self._got.shape != self._wanted.shape:
            return False
        allowed = self._sum_of_squares * self.negligible**2 if self._is_float else 0
        return float(_error(self._wanted, self._got).square().sum()) <= allowed

    def allow(self, drawn: Tensor) -> None:
        """Widen the tolerance by what the graph gives under other roundings."""
        if (drawn := _real(drawn)).shape != self._wanted.shape:
            self._always_finite.fill_(False)  # even the shape depends on rounding, so no value can be judged
            return
        error = _error(self._wanted, drawn)
        self._always_finite &= error.isfinite()
        self._never_changed &= error == 0
        for axis, allowed in self._allowed.items():
            margin = _MARGIN + _SMALL_PART_MARGIN / math.sqrt(max(error.numel() // allowed.numel(), 1))
            self._allowed[axis] = allowed.maximum(margin * _rms(error.where(self._always_finite, 0), axis))

    def fault(self) -> str:
        """Say what is wrong beyond the tolerance so far, if anything."""
        wanted, got, subject = self._wanted, self._got, f"the program's output{self.name}"
        when = f" in call {self.call + 1}" if self.call else ""
        if got.shape != wanted.shape:
            if wanted.numel() and not self._always_finite.any():  # a draw has changed the shape too
                return ""
            return f"{subject} has the shape {list(got.shape)}, and the graph's {list(wanted.shape)}"
        error = _error(wanted, got).where(self._always_finite, 0)
        if count := int(error.isinf().sum()):
            return f"{subject} and the graph's differ{when} in {count} value(s) that one has as NaN or infinite"
        for axis, allowed in self._allowed.items():
            excess = _rms(error, axis) - allowed
            if not self._is_float and axis is not None:
                excess *= _parts(error, axis).count_nonzero(1) >= _FEWEST_FLIPS
            if (excess > 0).any():
                index = int(excess.argmax())
                part = "" if axis is None else f" at index {index} of axis {axis}"
                size = self._size(_parts(wanted, axis)[index], _parts(error, axis)[index], float(allowed[index]))
                return f"{subject} departs from the graph's{when}{part}: {size}"
        # Near-ties make the RMS error of indices large even in a draw. So also count the wrong indices at the
        # positions that no draw has changed.
        flips = 0 if self._is_float else int(error[self._never_changed].count_nonzero())
        if flips >= max(_FEWEST_FLIPS, int(self._never_changed.sum()) / 2):
            return f"{subject} departs from the graph's{when}: {flips} values differ that are not near a tie"
        return ""

    def _size(self, wanted: Tensor, error: Tensor, allowed: float) -> str:
        if not self._is_float:
            return f"{int(error.count_nonzero())} of {len(error)} values differ"
        wanted = wanted.where(wanted.isfinite() & (wanted > MASK), 0)
        return (
            f"{sqnr(wanted, wanted + error):.0f} dB, an RMS error of {float(_rms(error, None)):.3g} "
            f"where rounding explains {allowed:.3g}"
        )


def _underflow(values: Tensor, negligible: float) -> float:
    """Return what float16 may flush to zero, unless the whole output is that small."""
    return min(torch.finfo(torch.float16).tiny, negligible * float(_rms(values, None))) if values.numel() else 0.0


def _named(result: Any) -> dict[str, Tensor]:
    """Return each number or tensor, under the subscripts that reach it."""
    return {
        pytree.keystr(path): torch.as_tensor(leaf)
        for path, leaf in pytree.tree_leaves_with_path(result)
        if isinstance(leaf, Tensor | np.ndarray | np.generic | int | float)
    }


def _interface(module: GraphModule) -> list[str]:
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
    # Where the graph has a mask (at most `MASK`), a backend may put any very negative number (at most the threshold).
    same = (wanted == got) | (wanted.isnan() & got.isnan()) | ((wanted <= MASK) & (got <= -MASK_THRESHOLD))
    return (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _parts(values: Tensor, axis: int | None) -> Tensor:
    """Return a matrix with a row for each slice along `axis`, or with one row if that is `None`."""
    return values.reshape(1, -1) if axis is None else values.movedim(axis, 0).reshape(values.shape[axis], -1)


def _rms(values: Tensor, axis: int | None) -> Tensor:
    """Return the root mean square of each part."""
    return _parts(values, axis).square().mean(1).sqrt()
