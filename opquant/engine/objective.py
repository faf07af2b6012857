"""The objective: how far a model's outputs are from the float model's."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from opquant.analysis.losses import Loss, Reference, SquaredError
from opquant.core.errors import QuantizationError, first_line
from opquant.core.memory import is_out_of_memory
from opquant.core.process_group import ProcessGroup
from opquant.engine.samples import Sample

_NUDGE = 0.05  # a share of an output's RMS value, about as large as its errors will be

Run = Callable[[Sequence[Sample]], Iterable[Sequence[Tensor]]]  # the outputs for each of some samples


@dataclass(frozen=True)
class Term:
    """One weighted term of the objective: a `loss` on the output with the index `output`."""

    output: int
    loss: Loss = field(default_factory=SquaredError)
    weight: float = 1.0


@dataclass(frozen=True)
class Objective:
    """A loss against the float model's outputs on some samples, as noise power over signal power."""

    samples: Sequence[Sample]
    terms: Sequence[Term]
    processes: ProcessGroup
    reference: Sequence[Sequence[Reference]] = ()
    powers: Sequence[float] = ()

    def measured(self, run: Run, keep: int = 0) -> Self:
        """Return a copy whose reference comes from `run`. The first `keep` outputs keep their old reference."""

        def referred(index: int, outputs: Sequence[Tensor]) -> list[Reference]:
            return [
                self.reference[index][place]
                if term.output < keep
                else term.loss.reference(self.samples[index], outputs[term.output])
                for place, term in enumerate(self.terms)
            ]

        reference = self._each(referred, run)
        powers = [
            sum(term.loss.power(references[at]) for references in reference) or 1.0
            for at, term in enumerate(self.terms)
        ]
        return replace(self, reference=reference, powers=powers)

    def loss(self, run: Run) -> float:
        """Return the weighted mean of the terms for the outputs of `run`, or infinity if it is not finite."""
        total = sum(self._each(self._noise, run))
        return total if math.isfinite(total) else math.inf

    def probe(self, sample: Sample, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """Return a random direction for each float output.

        The expected square of an error projected on it is what that error would add to `loss` if all samples were like
        this one. `outputs` may be only the first of the tensors that are compared.
        """
        generator, copies = sample.generator("projection"), sum(other.count for other in self.samples) / sample.count
        directions: list[Tensor | None] = [None] * len(outputs)
        for term, factor in zip(self.terms, self._factors, strict=True):
            if term.output < len(outputs) and (output := outputs[term.output]).is_floating_point():
                direction = term.loss.direction(sample, output, functools.partial(_signs, output, generator))
                direction, before = direction.mul_(math.sqrt(copies * factor)), directions[term.output]
                directions[term.output] = direction if before is None else before.add_(direction)
        return directions

    def backward(self, sample: Sample, outputs: Sequence[Tensor], inputs: Sequence[Tensor] | None = None) -> bool:
        """Backpropagate the directions from `probe`, and tell whether any output has a gradient."""
        directions = zip(outputs, self.probe(sample, outputs), strict=True)
        if pairs := [
            (output, direction) for output, direction in directions if direction is not None and output.requires_grad
        ]:
            torch.autograd.backward(
                [output for output, _ in pairs], [direction for _, direction in pairs], inputs=inputs
            )
        return bool(pairs)

    @property
    def _factors(self) -> list[float]:
        total = sum(term.weight for term in self.terms)
        return [term.weight / total / power for term, power in zip(self.terms, self.powers, strict=True)]

    def _noise(self, index: int, outputs: Sequence[Tensor]) -> float:
        parts = zip(self.terms, self.reference[index], self._factors, strict=True)
        return sum(
            term.loss.noise(expected, self.samples[index], outputs[term.output]) * factor
            for term, expected, factor in parts
        )

    def _each(self, function: Callable[[int, Sequence[Tensor]], Any], run: Run) -> list[Any]:
        """Return `function(index, outputs)` for each sample, with the work shared among the processes."""

        def outcomes(own: Sequence[int]) -> Iterable[Any]:
            return map(function, own, run([self.samples[index] for index in own]))

        return self.processes.spread(outcomes, range(len(self.samples)))


@dataclass(frozen=True, kw_only=True)
class OwnObjective(Objective):
    """The objective for the user's `function` of the float outputs and the quantized outputs.

    The loss is the mean distance of the function's value from its value for equal outputs. If the function has no
    gradient, the sensitivities come from the `terms` instead.
    """

    function: Callable[[Sequence[Tensor], Sequence[Tensor]], Any]
    wanted: Sequence[Sequence[Tensor]] = ()

    def measured(self, run: Run, keep: int = 0) -> Self:
        wanted = self._each(lambda _, outputs: [output.to("cpu", copy=True) for output in outputs], run)
        by_sample = dict(zip(map(id, self.samples), wanted, strict=True))
        return replace(super().measured(lambda own: (by_sample[id(sample)] for sample in own)), wanted=wanted)

    def probe(self, sample: Sample, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """Return a random direction for each float output, scaled by the curvature of the function.

        The gradient after a small random nudge estimates the diagonal of the function's Hessian.
        """
        generator, wanted = sample.generator("projection"), [output.detach().cpu() for output in outputs]
        floats = [index for index, output in enumerate(wanted) if output.is_floating_point()]
        sizes = {at: _NUDGE * float(wanted[at].nan_to_num(0, 0, 0).square().mean().sqrt()) or 1.0 for at in floats}
        with torch.enable_grad():
            nudges = {at: (_signs(wanted[at], generator) * sizes[at]).requires_grad_() for at in floats}
            try:
                loss = self._value(wanted, [x + nudges[at] if at in nudges else x for at, x in enumerate(wanted)])
            except QuantizationError as error:
                if is_out_of_memory(error):
                    raise
                # The function has run on the plain outputs, so it rejects gradients, as NumPy does, or the nudge.
                return super().probe(sample, outputs)
            if not loss.requires_grad:
                return super().probe(sample, outputs)
            gradients = torch.autograd.grad(loss, list(nudges.values()), materialize_grads=True)
        directions = {
            at: (_signs(gradient, generator) * (gradient.abs() / (2 * sizes[at])).sqrt()).to(outputs[at])
            for at, gradient in zip(floats, gradients, strict=True)
        }
        return [directions.get(at) for at in range(len(outputs))]

    def _noise(self, index: int, outputs: Sequence[Tensor]) -> float:
        wanted = self.wanted[index]
        if not (least := self._value(wanted, wanted)).isfinite():
            raise QuantizationError(
                f"The objective is {float(least)} for the float outputs themselves. Make it finite."
            )
        excess = self._value(wanted, [output.cpu() for output in outputs]) - least
        return abs(float(excess)) / len(self.samples)

    def _value(self, wanted: Sequence[Tensor], got: Sequence[Tensor]) -> Tensor:
        try:
            return torch.as_tensor(self.function(*([x.clone() for x in side] for side in (wanted, got)))).reshape(())
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise QuantizationError(
                f"The objective failed: {first_line(error)}. It gets the float model's outputs and then the quantized "
                "model's, each as the model returns them, and must return one number, lower being better."
            ) from error


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator, dtype=torch.int8).mul_(2).sub_(1).to(like)
