"""A summary of some tensors' float values for each sample, with the work shared among the processes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.engine.executor import IN_FLOAT, ChainedHook, Hook
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.planning.plan import Slot


def summaries(
    sim: Simulation, tensors: Collection[Node], summarize: Callable[[Sample, Node, Tensor], Tensor], share: float
) -> dict[Node, Tensor]:
    """Return, for each of `tensors`, its summaries on a `share` of the samples, stacked on the CPU."""
    if not tensors:
        return {}
    by_sample: dict[int, dict[Node, Tensor]] = {}

    def measuring(sample: Sample) -> Hook:
        def noting(slot: Slot, value: Any) -> Any:
            if isinstance(slot, Node) and slot in tensors:
                by_sample.setdefault(id(sample), {})[slot] = summarize(sample, slot, value).cpu()
            return value

        return ChainedHook(IN_FLOAT, noting)

    def measured(own: Sequence[Sample]) -> Iterator[list[Tensor]]:
        stop = max(map(sim.executor.position.__getitem__, tensors)) + 1
        runs = sim.context.progress.track(sim.executor.run_all(own, measuring, stop=stop), len(own), 0.3)
        return ([by_sample[id(sample)][tensor] for tensor in tensors] for sample, _ in zip(own, runs, strict=True))

    by_tensor = zip(*sim.context.processes.spread(measured, sim.context.fit_subset(share)), strict=True)
    return dict(zip(tensors, map(torch.stack, by_tensor), strict=True))
