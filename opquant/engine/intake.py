"""Taking in the user's batches: which are held for the steps, and how many of them run as one."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch.fx import GraphModule, Node

from opquant.calibration.batches import Batches
from opquant.calibration.blueprint import Dynamic, Point
from opquant.calibration.statistics import Calibration
from opquant.core.formats import Granularity
from opquant.core.memory import is_out_of_memory
from opquant.core.progress import Progress
from opquant.engine import packs, samples
from opquant.engine.budget import Budget
from opquant.engine.calibrating import Collector
from opquant.engine.executor import Executor
from opquant.engine.layers import Layer
from opquant.engine.samples import Sample
from opquant.planning.plan import Plan, Slot

_USUAL_PACK = 4  # samples, which is enough to hide Python's share of each op
# How a guard, a runtime assertion or an op says that a size does not suit it; torch has no class for this error.
_REFUSED_SIZE = re.compile("Guard failed|Runtime assertion|size|shape|dim|numel|out of range")


class Intake(NamedTuple):
    """The samples that are `held`, the statistics of those that were `dropped`, and the size of every batch."""

    held: list[Sample]
    dropped: Calibration
    batch_sizes: list[int]


def taken_in(
    graph: GraphModule, plan: Plan, executor: Executor, batches: Batches, seed: int, most_bytes: int, progress: Progress
) -> Intake:
    """Read the batches of all processes, and hold as many as fit in `most_bytes`.

    All processes must call this together. Each holds the same samples afterwards.
    """
    processes, sizes = batches.processes, list[int]()
    collector = functools.cache(lambda: Collector(plan, Calibration()))

    def counted(sample: Sample) -> Sample:
        sizes.append(sample.rows)
        return sample

    def drop(sample: Sample) -> None:
        collector().collect(executor, [sample])

    own = samples.drawn(map(counted, samples.read(graph, executor, batches, seed, progress)), most_bytes, drop)
    pooled = samples.pooled(own, graph, processes)
    held = samples.drawn(pooled, most_bytes, lambda sample: None if processes.rank else drop(sample))
    has_dropped = any(processes.gather(bool(collector.cache_info().currsize)))
    dropped = collector().total(processes)[0] if has_dropped else Calibration()
    return Intake(held, dropped, [size for member in processes.gather(sizes) for size in member])


def runs(executor: Executor, sample: Sample) -> bool:
    """Tell whether the graph takes the sizes of `sample`, since export may have put conditions on an open size."""
    try:
        executor.run(sample)
    except (AssertionError, RuntimeError) as error:
        if is_out_of_memory(error) or not _REFUSED_SIZE.search(str(error)):
            raise
        return False
    return True


def pack_size(
    executor: Executor,
    layers: Collection[Layer],
    points: Mapping[Slot, Point],
    sizes: Mapping[Node, int],
    budget: Budget,
) -> int:
    """Return how many samples should run as one. `sizes` holds the elements of each tensor, for one sample."""
    weights = max(sum(layer.shape.numel() for layer in layers), 1)
    rows = sum(sizes[layer.node] * layer.columns for layer in layers) / weights
    # One range for the whole batch would differ in a pack.
    mixes = any(
        isinstance(point, Dynamic) and point.format.granularity is Granularity.TENSOR for point in points.values()
    )
    count = round(budget.rows / rows) if rows and not mixes and packs.can_pack(executor.nodes) else 1
    # Once the activations outweigh the weights, larger packs only spill the cache.
    return min(count, max(_USUAL_PACK * weights // max(sum(sizes.values()), 1), _USUAL_PACK))
