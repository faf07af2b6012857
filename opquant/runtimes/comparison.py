"""Judging a program's outputs against the graph's, with a tolerance that the graph's own rounding sets."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core.inputs import Inputs
from opquant.core.metrics import sqnr
from opquant.core.qdq import DEQUANTIZE, read_encoding
from opquant.core.torch_private import pytree
from opquant.runtimes.reference import MASK, Reference

_CALLS = 2  # of a graph with state: the second shows what the first has stored
_DRAWS = 32  # before an alarm. A near-tie that flips on a backend has by then all but surely flipped in a draw
# A draw has three times the power of two independent roundings, so this leaves a large part 8 dB above those.
_MARGIN = 1.5
_SMALL_PART_MARGIN = 3.0  # more, over the root of the part's size, since few values say little about their noise
_NEGLIGIBLE = 0.01  # of a part's own level: the 40 dB that conformance asks of a 16-bit op
_NEGLIGIBLE_IN_BYTES = 0.03  # for an 8-bit output: HTP's softmax errs by 1.5%, which on a fine grid is several steps
_WIDE_STEPS = 8  # of a 16-bit output: HTP is that far off even where a layer reads only zeros
_LOWEST = -1e4  # what stands for a mask in float16 is below this
_FEWEST_FLIPS = 4  # in a slice of integers; fewer may be near-ties that no draw met


@dataclass(frozen=True)
class Departure:
    """`node` gives the output concerned, or is the graph's output node."""

    node: Node
    reason: str


class Expectation:
    """What `module` returns for `example`. `calls` are the inputs to give a program, in a row from its first state."""

    def __init__(self, module: GraphModule, example: Inputs) -> None:
        self._module, self.reference = module, Reference(module)
        self._results = [self.reference(example)]
        with contextlib.suppress(IndexError, RuntimeError):  # one call may fill a cache
            while self.reference.has_state and len(self._results) < _CALLS:
                self._results.append(self.reference(example))
        self.calls = [example] * len(self._results)

    def departures(self, results: Sequence[Any]) -> list[Departure]:
        """At most one for each output, given what a program returned for `calls`."""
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
                outputs.append(_Output(name, call, node if isinstance(node, Node) else end, tensor, got[name]))
        # The tolerance only grows with each draw, so a sound program needs few.
        draws = self._draws()
        while (outputs := [each for each in outputs if each.fault()]) and (drawn := next(draws, None)):
            for output in outputs:
                output.allow(drawn[output.call][output.name])
        first = {output.name: output for output in reversed(outputs)}
        return [Departure(each.node, each.fault()) for each in outputs if first[each.name] is each]

    def _draws(self) -> Iterator[list[dict[str, Tensor]]]:
        generator = torch.Generator().manual_seed(0)
        for _ in range(_DRAWS):
            life = Reference(self._module, generator)
            with contextlib.suppress(IndexError, RuntimeError):  # an index may be drawn out of its range
                yield [_named(life(call)) for call in self.calls]


class _Output:
    """One output of one call. Its parts are the whole, and each slice at one index of one axis."""

    def __init__(self, name: str, call: int, node: Node, wanted: Tensor, got: Tensor) -> None:
        self.name, self.call, self.node = name, call, node
        self._is_float = wanted.is_floating_point() or wanted.is_complex()
        self._wanted, self._got = _real(wanted), _real(got)
        self._settled = torch.ones_like(self._wanted, dtype=torch.bool)  # no draw has made these NaN or infinite
        self._steady = self._settled.clone()  # and none has changed these
        axes = [None, *(axis for axis, size in enumerate(self._wanted.shape) if size > 1)] if wanted.numel() else []
        plain = self._wanted.where(self._wanted.isfinite() & (self._wanted > MASK), 0)
        encoding = read_encoding(node) if node.target is DEQUANTIZE else None
        in_bytes = encoding is not None and encoding.format.bits <= 8
        share, steps = (_NEGLIGIBLE_IN_BYTES, 1) if in_bytes else (_NEGLIGIBLE, _WIDE_STEPS)
        least = float(encoding.scale) * steps * (1 + _NEGLIGIBLE) if encoding else _underflow(plain)
        self._allowed = {axis: (_level(plain, axis) * share * self._is_float).clamp_min(least) for axis in axes}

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
        """What is wrong beyond the tolerance so far, if anything."""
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


def _underflow(values: Tensor) -> float:
    """What float16 may flush to zero, unless the whole output is that small."""
    return min(torch.finfo(torch.float16).tiny, _NEGLIGIBLE * float(_level(values, None))) if values.numel() else 0.0


def _named(result: Any) -> dict[str, Tensor]:
    """Each number or tensor, under the subscripts that reach it."""
    return {
        pytree.keystr(path): torch.as_tensor(leaf)
        for path, leaf in pytree.tree_leaves_with_path(result)
        if isinstance(leaf, Tensor | np.ndarray | np.generic | int | float)
    }


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _error(wanted: Tensor, got: Tensor) -> Tensor:
    """Of each value. It is infinite where only one of the two is finite."""
    same = (wanted == got) | (wanted.isnan() & got.isnan()) | ((wanted <= MASK) & (got <= _LOWEST))
    return (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _rows(values: Tensor, axis: int | None) -> Tensor:
    return values.reshape(1, -1) if axis is None else values.movedim(axis, 0).reshape(values.shape[axis], -1)


def _level(values: Tensor, axis: int | None) -> Tensor:
    """The root mean square of each part."""
    return _rows(values, axis).square().mean(1).sqrt()
