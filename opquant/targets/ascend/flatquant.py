"""FlatQuant: a Kronecker transform before each 4-bit dynamic input, with its inverse in the weights that read it.

The factors start at the solution for Gaussian values, which gives the tokens and the weights one covariance and then
spreads it evenly. They are then trained block by block, with a scale per channel and a clip ratio.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms import channels, equalization, rotation
from opquant.algorithms.channels import Site
from opquant.algorithms.reconstruction import Descent
from opquant.calibration.blueprint import Dynamic
from opquant.core import dynamic
from opquant.core import graph as fx
from opquant.core.errors import require_number
from opquant.core.fake_quant import rounded
from opquant.core.provenance import inherit
from opquant.engine.blocks import Block, blocks
from opquant.engine.executor import Treatment
from opquant.engine.fisher import Positions
from opquant.engine.layers import Layer, as_rows
from opquant.engine.steps import Step, register
from opquant.engine.workbench import Invalidates, Workbench
from opquant.planning.plan import Edge, Slot
from opquant.planning.points import edge_name
from opquant.targets.ascend.ops.kronecker import transform

_TRANSFORM = torch.ops.opquant.kronecker_transform.default
_WEIGHTS_HELD = 8  # about those of one block
_WIDEST = 4
_MOST_ROWS = 4096
_ALTERNATIONS = 3
_DAMPING = 0.01
_FIRST_CLIP, _WEIGHT_CLIP = 0.85, 0.85
_FACTOR_TRAVEL, _SCALE_TRAVEL, _CLIP_TRAVEL = 1.25, 1.0, 2.0


@register
@dataclass(frozen=True)
class Flatten(Step):
    name, invalidates, rough, cost = "flatten", Invalidates.STATISTICS, True, 40.0
    updates: int = 100

    def __post_init__(self) -> None:
        require_number("updates", self.updates, 0, math.inf, whole=True)

    def apply(self, bench: Workbench) -> str | None:
        readers: dict[Node, list[Layer]] = {}
        for layer in bench.layers.values():
            point = bench.plan.points.get((layer.input, layer.node))
            if isinstance(point, Dynamic) and point.format.bits <= _WIDEST:
                readers.setdefault(layer.input, []).append(layer)
        if not readers or bench.target.kronecker_sizes is None:
            return None
        sites = {frozenset(layer.node for layer in site.readers): site for site in channels.sites(bench)}
        found = [each for each in blocks(bench, bench.layers) if any(layer.input in readers for layer in each.layers)]
        training = _Training(bench, found, self.updates)
        for block in bench.progress.track(found):
            own = [readers.pop(layer.input) for layer in block.layers if layer.input in readers]
            fresh = [_Flat(bench, calls, sites.get(frozenset(call.node for call in calls))) for calls in own]
            learned = bench.remembered(block.layers[0].node.name, functools.partial(training.learned, block, fresh))
            for index, tensor in enumerate(tensor for flat in fresh for tensor in flat.tensors):
                tensor.copy_(learned[str(index)])
            training.done(fresh)
        for flat in training.flats:
            flat.fold_scales(bench)
        bench.choose(dict(pair for flat in training.flats for pair in flat.insert(bench)))
        return f"{len(training.flats)} transforms"


class _Flat:
    """The transform of one tensor. Its channels are scaled too if that folds into the op that makes them."""

    def __init__(self, bench: Workbench, calls: list[Layer], site: Site | None) -> None:
        self.calls, self._site, device = calls, site, bench.device
        sizes = bench.target.kronecker_sizes
        shape = sizes(calls[0].columns) if sizes else None
        assert shape is not None
        self.left, self.right = (torch.eye(size, device=device) for size in shape)
        self.log_scales = torch.zeros(len(site.free) if site else 0, device=device)
        self.clip = torch.logit(torch.tensor(_FIRST_CLIP, device=device))
        self.tensors = (self.log_scales, self.clip, self.left, self.right)
        self._format = bench.plan.ops[calls[0].node].formats["input"]

    def start(self, tokens: Tensor, generator: torch.Generator) -> dict[Tensor, float]:
        """At the solution for Gaussian values. Returns how far each of its tensors may travel from there."""
        weights = torch.cat([(values := call.values()) / values.norm() for call in self.calls])
        if self._site is not None:
            own = self._site.readers[_key(self._site, self.calls[0])].to(weights.device)
            powers = [
                self.log_scales.index_add(0, own[own >= 0], x.square().mean(0)[own >= 0]) for x in (tokens, weights)
            ]
            ratios = (powers[0] + _DAMPING * powers[0].mean()).log() - (powers[1] + _DAMPING * powers[1].mean()).log()
            self.log_scales.copy_(((ratios - ratios.mean()) / 4).nan_to_num(0, 0, 0))
        shape = len(self.left), len(self.right)
        pair = ((tokens / self._scales()).unflatten(1, shape), (weights * self._scales()).unflatten(1, shape))
        for factor, balanced in zip((self.left, self.right), _balanced(*pair, generator), strict=True):
            factor.copy_(balanced)
        travels = {each: _FACTOR_TRAVEL * float(each.square().mean().sqrt()) for each in (self.left, self.right)}
        return travels | {self.clip: _CLIP_TRAVEL} | ({self.log_scales: _SCALE_TRAVEL} if self._site else {})

    def rounded_input(self, x: Tensor) -> Tensor:
        assert self._format is not None
        return dynamic.rounded(transform(x / self._scales(), self.left, self.right), self._format, self.clip.sigmoid())

    def rounded_weights(self) -> Iterator[tuple[Edge, Tensor]]:
        inverses = self.left.inverse().T, self.right.inverse().T
        for call in self.calls:
            weight, format = transform(call.values() * self._scales(), *inverses), call.weight_point.format
            scale = (weight.abs().amax(1, keepdim=True) * (_WEIGHT_CLIP / format.qmax)).clamp_min(1e-12)
            yield (call.weight, call.node), rounded(weight, scale, format.qmin, format.qmax, True)

    def fold_scales(self, bench: Workbench) -> None:
        if self._site is not None:
            source = self._site.source
            equalization.rescale(bench, source, bench.layers.get(source), None, self._at_source())

    def insert(self, bench: Workbench) -> Iterator[tuple[str, float]]:
        """Yields the clip ratio of each new edge."""
        # Both 16-bit types hold these factors exactly.
        left, right = (factor.detach().bfloat16().half().float() for factor in (self.left, self.right))
        tensor, first, graph = self.calls[0].input, self.calls[0].node, bench.graph
        with graph.graph.inserting_before(first):
            factors = [
                fx.add_constant(graph, f"{first.name}_{side}", x.to(fx.value(tensor).device))
                for side, x in (("left", left), ("right", right))
            ]
            flat = graph.graph.create_node("call_function", _TRANSFORM, (tensor, *factors), name=f"{first.name}_flat")
        flat.meta["val"] = fx.value(tensor)
        inherit(flat, first)
        for call in self.calls:
            weight = fx.stored(fx.arguments(call.node)["weight"], device=bench.device) * self._scales()
            bench.replace_constant(call.node, "weight", transform(weight, left.inverse().T, right.inverse().T))
            call.node.replace_input_with(tensor, flat)
            yield edge_name(flat, call.node), float(self.clip.sigmoid())

    def _at_source(self) -> Tensor:
        assert self._site is not None
        return torch.where(self._site.free.to(self.log_scales.device), self.log_scales.exp(), 1)

    def _scales(self) -> Tensor | float:
        if self._site is None:
            return 1.0
        own = self._site.readers[_key(self._site, self.calls[0])].to(self.log_scales.device)
        return torch.where(own >= 0, self._at_source()[own], 1)


def _key(site: Site, layer: Layer) -> Layer:
    return next(reader for reader in site.readers if reader.node is layer.node)


def _balanced(tokens: Tensor, weights: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The factors with the least product of the tokens' and the weights' mean squares, both (count, M, N)."""
    left, right = (torch.eye(size).to(tokens) for size in tokens.shape[1:])
    for _ in range(_ALTERNATIONS):
        right = _root((left @ tokens).flatten(0, 1), (left.inverse() @ weights).flatten(0, 1))
        left = _root((tokens @ right).mT.flatten(0, 1), (weights @ right.inverse()).mT.flatten(0, 1))
    spreads = [rotation.spreading(len(factor), generator).to(tokens) for factor in (left, right)]
    return spreads[0].T @ left, right @ spreads[1]


def _root(data: Tensor, weights: Tensor) -> Tensor:
    """The symmetric P, of determinant 1, for which `data @ P` and `weights @ inverse(P)` have like covariances."""

    def covariance(rows: Tensor) -> Tensor:
        gram = (rows.T @ rows).double()
        return gram + (_DAMPING * gram.diagonal().mean() + 1e-30) * torch.eye(len(gram)).to(gram)

    def power(matrix: Tensor, exponent: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * (values.log() - values.log().mean()).mul(exponent).exp() @ vectors.T

    root, inverse = power(covariance(data), 0.5), power(covariance(data), -0.5)
    return power(inverse @ power(root @ covariance(weights) @ root, 0.5) @ inverse, 0.5).to(data)


class _Training:
    def __init__(self, bench: Workbench, found: list[Block], updates: int) -> None:
        self._bench, self._updates, self._positions = bench, updates, Positions(bench)
        self.flats: list[_Flat] = []
        self._done = _Flattened(bench, [])
        self._descent = Descent(bench, found, lambda: self._done)

    def done(self, fresh: list[_Flat]) -> None:
        self.flats += fresh
        self._done = _Flattened(self._bench, self.flats)

    def learned(self, block: Block, fresh: list[_Flat]) -> dict[str, Tensor]:
        bench, samples, last, travels = self._bench, self._descent.samples, block.layers[-1], dict[Tensor, float]()
        self._positions.prepare()
        for flat in fresh:
            travels |= flat.start(self._tokens(block, flat.calls[0]), bench.generator(flat.calls[0].node.name))

        def cost(index: int, result: Node, errors: Tensor) -> Tensor:
            """Positions count as in the last layer's statistics. Transforms fitted to the full emphasis do worse."""
            squares = as_rows(errors.square(), -1).sum(1)
            if errors.shape[-1:] != last.shape[:1]:
                return squares.sum()
            return squares @ self._positions.of(samples[index], last.node, errors.shape[:-1])

        if self._updates and travels:
            self._descent.descend(block, travels, lambda: _Flattened(bench, self.flats + fresh), cost, self._updates)
        return {str(index): each for index, each in enumerate(each for flat in fresh for each in flat.tensors)}

    def _tokens(self, block: Block, layer: Layer) -> Tensor:
        """Some of the layer's input vectors. Each has a scale of its own, so only its direction counts."""
        inputs, count = self._descent.inputs, len(self._descent.samples)

        def rows(index: int) -> Tensor:
            inputs.at(index, block.start)
            tokens = inputs.ahead(index, self._bench.executor.position[layer.node])[layer.input].reshape(
                -1, layer.columns
            )
            return torch.nn.functional.normalize(tokens[:: max(len(tokens) // -(-_MOST_ROWS // count), 1)])

        return torch.cat(list(self._bench.processes.map(rows, range(count))))


class _Flattened(Treatment):
    """The quantized model with some transforms, as they are now."""

    def __init__(self, bench: Workbench, flats: list[_Flat]) -> None:
        self._quantized = bench.quantized
        self._flats: dict[Slot, _Flat] = {
            (tensor, call.node): flat for flat in flats for call in flat.calls for tensor in (call.input, call.weight)
        }
        self._weights: dict[Edge, Tensor] = {}
        self._latest: tuple[Tensor, Tensor] | None = None

    def __call__(self, slot: Slot, value: Any) -> Any:
        if slot not in self._flats:
            return self._quantized(slot, value)
        if self._latest is None or self._latest[0] is not value:
            self._latest = (value, self._flats[slot].rounded_input(value))
        return self._latest[1]

    def constant(self, edge: Edge) -> Tensor | None:
        if edge not in self._flats:
            return self._quantized.constant(edge)
        if edge not in self._weights:
            recent = dict(list(self._weights.items())[-_WEIGHTS_HELD:])
            self._weights = recent | dict(self._flats[edge].rounded_weights())
        return self._weights[edge]
