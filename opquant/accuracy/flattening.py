"""FlatQuant: a Kronecker transform before each 4-bit dynamic input, with its inverse in the weights that read it.

The factors start at the solution for Gaussian values, which gives the tokens and the weights one covariance and then
spreads it evenly. They are then trained block by block, with a scale per channel and a clip ratio.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.accuracy import channels, equalization, learning, rotation
from opquant.accuracy.channels import Site
from opquant.accuracy.layers import Layer, layers
from opquant.accuracy.sensitivity import as_rows
from opquant.accuracy.simulation import Treatment
from opquant.accuracy.streams import Stream, Streams
from opquant.accuracy.workbench import Workbench
from opquant.core import dynamic
from opquant.core import graph as fx
from opquant.core.provenance import inherit
from opquant.observers.dynamic import DynamicObserver
from opquant.ops.kronecker import transform
from opquant.quantizer.plan import Slot
from opquant.training.rounding import rounded

_TRANSFORM = torch.ops.opquant.kronecker_transform.default
_ELEMENTS = 2e9
_WIDEST = 4
_MOST_ROWS = 4096
_ALTERNATIONS = 3
_DAMPING = 0.01
_FIRST_CLIP, _WEIGHT_CLIP = 0.85, 0.85
_FACTOR_TRAVEL, _SCALE_TRAVEL, _CLIP_TRAVEL = 1.25, 1.0, 2.0


def flatten(bench: Workbench, updates: int) -> str | None:
    readers: dict[Node, list[Layer]] = {}
    for layer in layers(bench.draft).values():
        observer = bench.draft.observers.get((layer.input, layer.node))
        if isinstance(observer, DynamicObserver) and observer.format.bits <= _WIDEST:
            readers.setdefault(layer.input, []).append(layer)
    if not readers or bench.quantizer.target.kronecker_sizes is None:
        return None
    sites = {frozenset(layer.node for layer in site.readers): site for site in channels.sites(bench)}
    blocks = [
        block
        for block in learning.blocks(bench, shared_too=True)
        if any(each.input in readers for each in block.layers)
    ]
    streams = Streams(bench, [block.layers[0].node for block in blocks], _ELEMENTS)
    flats: list[_Flat] = []
    for block in bench.progress(blocks, "Flattening", unit="block"):
        streams.advance(block.layers[0].node)
        own = [readers.pop(layer.input) for layer in block.layers if layer.input in readers]
        fresh = [_Flat(bench, calls, sites.get(frozenset(call.node for call in calls)), streams) for calls in own]
        flats += fresh
        position = bench.simulation.position
        active = [flat for flat in flats if position[flat.calls[-1].node] >= position[block.layers[0].node]]
        streams.treat = _train(bench, streams, block, active, fresh, updates)
    for flat in flats:
        flat.fold_scales(bench)
    clips = dict(pair for flat in flats for pair in flat.insert(bench))
    bench.redraft()
    for slot, clip in clips.items():
        observer = bench.draft.observers[slot]
        assert isinstance(observer, DynamicObserver)
        observer.tuned = clip
    return f"{len(flats)} transforms"


class _Flat:
    """The transform of one tensor. Its channels are scaled too if that folds into the op that makes them."""

    def __init__(self, bench: Workbench, calls: list[Layer], site: Site | None, streams: Streams) -> None:
        self.calls, self._site = calls, site
        weights = torch.cat([call.values / call.values.norm() for call in calls])
        tokens = _tokens(streams, calls[0])
        self.log_scales = weights.new_zeros(len(site.free) if site else 0)
        if site is not None:
            own = site.readers[_key(site, calls[0])].to(weights.device)
            powers = [
                self.log_scales.index_add(0, own[own >= 0], x.square().mean(0)[own >= 0]) for x in (tokens, weights)
            ]
            ratios = (powers[0] + _DAMPING * powers[0].mean()).log() - (powers[1] + _DAMPING * powers[1].mean()).log()
            self.log_scales = ((ratios - ratios.mean()) / 4).nan_to_num(0, 0, 0)
        sizes = bench.quantizer.target.kronecker_sizes
        shape = sizes(weights.shape[1]) if sizes else None
        assert shape is not None
        pair = ((tokens / self._scales()).unflatten(1, shape), (weights * self._scales()).unflatten(1, shape))
        self.left, self.right = _balanced(*pair, bench.generator)
        self.clip = torch.logit(weights.new_tensor(_FIRST_CLIP))
        self.travels = {self.log_scales: _SCALE_TRAVEL, self.clip: _CLIP_TRAVEL}
        self.travels |= {each: _FACTOR_TRAVEL * float(each.square().mean().sqrt()) for each in (self.left, self.right)}
        self._format = bench.draft.plan.ops[calls[0].node].formats["input"]

    def rounded_input(self, x: Tensor) -> Tensor:
        assert self._format is not None
        return dynamic.rounded(transform(x / self._scales(), self.left, self.right), self._format, self.clip.sigmoid())

    def rounded_weights(self) -> Iterator[tuple[Slot, Tensor]]:
        inverses = self.left.inverse().T, self.right.inverse().T
        for call in self.calls:
            weight, format = transform(call.values * self._scales(), *inverses), call.weight_observer.format
            scale = (weight.abs().amax(1, keepdim=True) * (_WEIGHT_CLIP / format.qmax)).clamp_min(1e-12)
            yield (call.weight, call.node), rounded(weight, scale, format.qmin, format.qmax, True)

    def fold_scales(self, bench: Workbench) -> None:
        if self._site is not None:
            source = self._site.source
            equalization.rescale(bench, source, layers(bench.draft).get(source), None, self._at_source())

    def insert(self, bench: Workbench) -> Iterator[tuple[Slot, float]]:
        """Yields the clip ratio of each new edge."""
        # Both 16-bit types hold these factors exactly.
        left, right = (factor.detach().bfloat16().half().float() for factor in (self.left, self.right))
        tensor, first, graph = self.calls[0].input, self.calls[0].node, bench.graph
        with graph.graph.inserting_before(first):
            factors = [
                fx.add_constant(graph, f"{first.name}_{side}", x) for side, x in (("left", left), ("right", right))
            ]
            flat = graph.graph.create_node("call_function", _TRANSFORM, (tensor, *factors), name=f"{first.name}_flat")
        flat.meta["val"] = fx.value(tensor)
        inherit(flat, first)
        for call in self.calls:
            weight = fx.stored(fx.arguments(call.node)["weight"]) * self._scales()
            bench.replace_constant(call.node, "weight", transform(weight, left.inverse().T, right.inverse().T))
            call.node.replace_input_with(tensor, flat)
            yield (flat, call.node), float(self.clip.sigmoid())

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


def _tokens(streams: Streams, layer: Layer) -> Tensor:
    """Some of the layer's input vectors. Each has a scale of its own, so only its direction counts."""
    most = -(-_MOST_ROWS // len(streams.samples))

    def rows(stream: Stream) -> Tensor:
        tokens = streams.ahead(stream, layer.node).rounded[layer.input].reshape(-1, layer.values.shape[1])
        return torch.nn.functional.normalize(tokens[:: max(len(tokens) // most, 1)])

    return torch.cat(list(streams.map(rows)))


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


def _train(
    bench: Workbench, streams: Streams, block: learning.Block, flats: list[_Flat], fresh: list[_Flat], updates: int
) -> Treatment:
    """Returns the treatment under which the block computes with `flats`, of which the `fresh` ones are trained."""
    inputs = {(call.input, call.node): flat for flat in flats for call in flat.calls}
    weights: dict[Slot, Tensor] = {}
    latest: dict[_Flat, tuple[Tensor, Tensor]] = {}

    def refresh() -> None:
        latest.clear()
        weights.update(pair for flat in flats for pair in flat.rounded_weights())

    def treat(slot: Slot, value: Any) -> Any:
        if (flat := inputs.get(slot)) is not None:  # type: ignore[arg-type]
            if flat not in latest or latest[flat][0] is not value:
                latest[flat] = (value, flat.rounded_input(value))
            return latest[flat][1]
        return weights[slot] if slot in weights else bench.simulation.quantized(slot, value)

    def cost(stream: Stream, result: Node, errors: Tensor) -> Tensor:
        """Positions count as in the last layer's statistics. Transforms fitted to the full emphasis do worse."""
        last, squares = block.layers[-1], as_rows(errors.square(), -1).sum(1)
        weights = stream.weights(last.node, torch.ones_like(squares))
        fits = len(weights) == len(squares) and errors.shape[-1:] == last.values.shape[:1]
        return squares @ weights if fits else squares.sum()

    travels = {tensor: far for flat in fresh for tensor, far in flat.travels.items() if tensor.numel()}
    if not (updates and travels) or not learning.descend(bench, streams, block, travels, refresh, treat, cost, updates):
        refresh()
    return treat
