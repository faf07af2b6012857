"""The objective: how far a model's outputs are from the float model's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.process_group import ProcessGroup
from opquant.core.torch_private import pytree
from opquant.core.traits import Trait, has, passes_values
from opquant.engine.samples import Sample

# Of a larger output, such as a language model's logits, evenly spread values stand for all.
_MOST_VALUES = 2**19
_AT_PADDING = 0.1  # the factor on outputs that are there only to fill the batch
_ALL_STATE = 0.1  # what the outputs that only carry state weigh together; their errors show in the others too

Run = Callable[[Sequence[Sample]], Iterable[Sequence[Tensor]]]  # the outputs for each of some samples


@dataclass(frozen=True)
class Term:
    """One output's part in the objective. It is `poolable` if it comes straight from a norm; see `stressed`."""

    weight: float = 1.0
    poolable: bool = False
    limits: tuple[float, float] = (-math.inf, math.inf)  # values beyond these are masks, and saturate on purpose

    def unmasked(self, output: Tensor) -> Tensor:
        """With infinities in the place of its masks. They do not count."""
        low, high = self.limits
        is_bounded = output.is_floating_point() and (math.isfinite(low) or math.isfinite(high))
        return output.masked_fill((output <= low) | (output >= high), math.inf) if is_bounded else output.detach()


def output_nodes(output: Node) -> list[Node]:
    return [leaf for leaf in pytree.tree_leaves(output.args) if fx.is_tensor(leaf)]


def terms(outputs: Sequence[Node], limits: Callable[[Node], tuple[float, float]]) -> list[Term]:
    """Each output counts alike, however large or loud it is, but for those that only carry state, like a KV cache."""
    state = [_carries_state(output) for output in outputs]
    weight = _ALL_STATE / sum(state) if 0 < sum(state) < len(outputs) else 1.0
    flagged = zip(outputs, state, strict=True)
    return [Term(weight if flag else 1.0, has(each, Trait.NORM), limits(each)) for each, flag in flagged]


@dataclass(frozen=True)
class Objective:
    """The reference is the float model's outputs on some samples, and the loss is noise power over signal power."""

    samples: Sequence[Sample]
    terms: Sequence[Term]
    processes: ProcessGroup
    reference: Sequence[Sequence[Tensor]] = ()
    powers: Sequence[float] = ()

    def measured(self, run: Run, keep: int = 0) -> "Objective":
        """With the reference from `run`, except for the first `keep` outputs, which stay as they are."""

        def scored(own: Sequence[Sample]) -> Iterable[list[Tensor]]:
            return map(self._scored, own, run(own))

        fresh = self.processes.spread(scored, self.samples)
        reference = [
            [*self.reference[index][:keep], *each[keep:]] if keep else each for index, each in enumerate(fresh)
        ]
        powers = [sum(map(_power, each)) or 1.0 for each in zip(*reference, strict=True)]
        return replace(self, reference=reference, powers=powers)

    def loss(self, run: Run) -> float:
        """The weighted mean over the outputs. For indices, the share that differ stands in for the ratio of powers."""

        def noise(index: int, outputs: Sequence[Tensor]) -> float:
            parts = zip(self.reference[index], self._scored(self.samples[index], outputs), self._factors, strict=True)
            return sum(_noise(expected, got) * factor for expected, got, factor in parts)

        def noises(own: Sequence[int]) -> Iterable[float]:
            return map(noise, own, run([self.samples[index] for index in own]))

        total = sum(self.processes.spread(noises, range(len(self.samples))))
        return total if math.isfinite(total) else math.inf

    def probe(self, sample: Sample, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """A random direction for each float output. Along it, an error's expected square is what it adds to `loss`.

        That is, were all samples like this one. `outputs` may be only the first of those that are compared.
        """
        generator, copies = sample.generator("projection"), sum(each.count for each in self.samples) / sample.count

        def direction(output: Tensor, term: Term, factor: float) -> Tensor | None:
            signs = torch.randint(2, output.shape, generator=generator, dtype=torch.int8).mul_(2).sub_(1)
            weight = math.sqrt(copies * factor / _stride(output))
            return (
                stressed(sample, signs.to(output).mul_(weight), term.poolable) if output.is_floating_point() else None
            )

        return list(map(direction, outputs, self.terms, self._factors))

    def backward(self, sample: Sample, outputs: Sequence[Tensor], inputs: Sequence[Tensor] | None = None) -> bool:
        """Along the `probe`. Returns whether any output has a gradient."""
        directions = zip(outputs, self.probe(sample, outputs), strict=True)
        if pairs := [(output, each) for output, each in directions if each is not None and output.requires_grad]:
            torch.autograd.backward([output for output, _ in pairs], [each for _, each in pairs], inputs=inputs)
        return bool(pairs)

    @property
    def _factors(self) -> list[float]:
        total = sum(term.weight for term in self.terms)
        return [term.weight / total / power for term, power in zip(self.terms, self.powers, strict=True)]

    def _scored(self, sample: Sample, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [
            stressed(sample, term.unmasked(output), term.poolable).flatten()[:: _stride(output)].to("cpu", copy=True)
            for output, term in zip(outputs, self.terms, strict=True)
        ]


def stressed(sample: Sample, output: Tensor, poolable: bool) -> Tensor:
    """An output with its padding turned down and, if `poolable`, what all its tokens share turned up.

    An encoder's token vectors are often averaged. That removes most of their own errors, and none of the shared one.
    """
    padding = sample.padding_in(output.shape[:2])
    if padding is None or output.dim() < 2 or not output.is_floating_point():
        return output
    padding = padding.reshape(*padding.shape, *[1] * (output.dim() - 2)).to(output.device)
    if poolable and output.dim() == 3 and sample.padding is not None and sample.padding.shape == output.shape[:2]:
        mean = output.masked_fill(padding, 0).sum(1, keepdim=True) / (~padding).sum(1, keepdim=True).clamp_min(1)
        output = output + mean * ~padding
    return output * torch.where(padding, _AT_PADDING, 1.0) if padding.any() else output


def decibels(loss: float) -> float:
    return -10 * math.log10(loss) if loss else math.inf


def _carries_state(output: Node) -> bool:
    """Whether the graph itself goes on with these values: as keys or values of an attention, or joined to old state."""
    held = {output}
    for node in (pending := [output]):
        for source in fx.float_sources(node) if _passes(node) else ():
            pending += [] if source in held else [source]
            held.add(source)
    inputs = {node for node in held if node.op != "call_function" and not fx.is_constant(node)}
    seen = held - inputs
    for node in (pending := list(seen)):
        for reader in set(fx.readers(node)) - seen:
            is_key = reader.args[0] is not node and has(reader, Trait.ATTENTION | Trait.PRODUCT)
            if _passes(reader):
                pending.append(reader)
                seen.add(reader)
            elif (
                reader.op != "output"
                and not fx.is_state_write(reader)
                and (inputs or (is_key and fx.value(output).dim() > 2))
            ):
                return True
    return False


def _passes(node: Node) -> bool:
    return passes_values(node) or has(node, Trait.CAST)


def _stride(output: Tensor) -> int:
    stride = math.ceil(output.numel() / _MOST_VALUES) or 1
    while math.gcd(stride, output.numel() or 1) > 1:  # or some channels would never be seen
        stride += 1
    return stride


def _power(output: Tensor) -> float:
    return float(output.double().nan_to_num(0, 0, 0).square().sum()) if output.is_floating_point() else output.numel()


def _noise(expected: Tensor, got: Tensor) -> float:
    if expected.shape != got.shape:  # a size that depends on the values
        return _power(expected)
    if not expected.is_floating_point():
        return float((expected != got).sum())
    return float(torch.where(expected.isfinite(), expected.double() - got, 0).square().sum())
