"""Capturing the inputs of some layers beside the outputs, for a model whose outputs are too few to judge by."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from opquant.engine.executor import ChainedHook, Executor, Hook, Values
from opquant.engine.layers import Layer
from opquant.planning.plan import Slot


def listened(
    executor: Executor, layers: Sequence[Layer], hook: Hook, chosen: Sequence[Values], start: int
) -> Iterator[list[Tensor]]:
    """Yield, for each sample, the model's outputs followed by the inputs of `layers`.

    Each input channel is scaled by the norm of the weights that read it.
    """
    head: dict[Slot, Layer] = {(layer.input, layer.node): layer for layer in layers}
    gains = {slot: layer.by_input(layer.values()).square().sum((1, 3)).flatten().sqrt() for slot, layer in head.items()}
    captured: dict[int, list[Tensor]] = {id(sample): [] for sample in chosen}

    def listening(sample: Values) -> Hook:
        def noting(slot: Slot, value: Any) -> Any:
            if slot in head:
                # A pooled input has no tokens, though its channels may be as many as those of the padding.
                scaled = value.movedim(head[slot].channel_axis, -1) * gains[slot]
                captured[id(sample)].append(scaled if scaled.dim() > 2 else scaled.flatten())
            return value

        return ChainedHook(hook, noting) if head else hook

    for sample, end in zip(chosen, executor.run_all(chosen, listening, start=start), strict=True):
        yield executor.outputs(end) + captured.pop(id(sample))
