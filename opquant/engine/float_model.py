"""A state's float graph, ready to run, with a cache of what has been measured on it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import Tensor
from torch.fx import Node

from opquant.calibration.encodings import Fitted
from opquant.calibration.statistics import Calibration
from opquant.engine.context import Context
from opquant.engine.executor import IN_FLOAT, ChainedHook, Executor, has_fast_bfloat16
from opquant.engine.layers import is_coarse, layers
from opquant.engine.objective import Objective
from opquant.engine.samples import Sample
from opquant.planning.plan import Slot
from opquant.planning.state import State

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class FloatModel:
    """What all simulations of one float graph share, whatever their plans and choices.

    Attributes:
        sizes: the number of elements of each tensor, for the first sample.
        unheld: the statistics of the batches that did not fit in memory, and so were seen only once.
        scales: the weights' default encodings, which are slow to find.
        inherited: the objective of the graph that this one was made from, so that an edit cannot move the goal.
    """

    executor: Executor
    sizes: Mapping[Node, int]
    unheld: Calibration
    scales: Fitted = field(default_factory=dict)
    inherited: Objective | None = None
    cache: dict[Hashable, Any] = field(default_factory=dict)

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value that is stored under `key`. If there is none, compute and store it first."""
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]

    def without_objective(self) -> "FloatModel":
        """Return a copy that measures its objective anew, as it must for other validation samples."""
        return replace(self, inherited=None, cache={key: self.cache[key] for key in self.cache.keys() - {Objective}})


def executor_for(state: State, context: Context) -> Executor:
    """Return an executor of the state's graph, which takes the shortcuts that the context's policy allows."""
    fast = context.policy.is_large and context.device.type == "cpu"
    executor = Executor(state.graph, context.device, context.budget, fast)
    if fast and has_fast_bfloat16(context.device):
        candidates = layers(state.plan, context.device)
        executor.in_bfloat16 = {node for node, layer in candidates.items() if is_coarse(layer, state.plan)}
    return executor


def measure_sizes(executor: Executor, sample: Sample) -> dict[Node, int]:
    """Run `sample`, and return the number of elements of each tensor."""
    sizes = {}

    def record(slot: Slot, value: Any) -> Any:
        if isinstance(slot, Node) and isinstance(value, Tensor):
            sizes[slot] = value.numel()
        return value

    with sample.explained():
        executor.run(sample, ChainedHook(IN_FLOAT, record))
    return sizes
