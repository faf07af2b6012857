"""The bit allocator. It ranks changes of format by the loss that they save per unit of cost, and takes the best."""

import bisect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch.fx import Node

from opquant.core.schemes import Scheme
from opquant.engine.thresholds import SHORTLIST

Tensors = TypeVar("Tensors", bound=Hashable)


class Option(NamedTuple):
    """A format that some tensors could have: the `schemes` that give it, its size, and what it adds to the loss."""

    schemes: Mapping[Node, Scheme]
    cost: float
    loss: float


class Move(NamedTuple):
    """Wider schemes for some nodes. `worth` is the loss that they save per unit of cost, and `gain` all of it."""

    schemes: Mapping[Node, Any]  # each a `Scheme`, or `None` for float
    worth: float
    gain: float = 0.0


def ranked(options: Mapping[Tensors, Sequence[Option]], room: float) -> Iterator[Move]:
    """Yield the moves of a greedy knapsack, the best first, until none fits into what is left of `room`.

    Each entry of `options` starts at its first option, and may move several times.
    """
    present = {key: offered[0] for key, offered in options.items()}

    def upgrades() -> Iterator[tuple[float, Tensors, Option]]:
        for key, now in present.items():
            for option in options[key]:
                if option.loss < now.loss and option.cost - now.cost <= room:
                    yield (now.loss - option.loss) / max(option.cost - now.cost, 1), key, option

    while best := max(upgrades(), key=lambda upgrade: upgrade[0], default=None):
        worth, key, option = best
        room -= option.cost - present[key].cost
        present[key] = option
        yield Move(option.schemes, worth)


def within(moves: Sequence[Move], fits: Callable[[Sequence[Move]], bool]) -> list[Move]:
    """Return as many of the first `moves` as `fits` accepts together, and then those of the next few that still fit.

    `fits` plans the whole graph, so it is called as rarely as can be.
    """
    if fits(moves):
        return list(moves)
    count = bisect.bisect_left(range(1, len(moves)), True, key=lambda count: not fits(moves[:count]))
    chosen = list(moves[:count])
    for move in moves[count + 1 : count + 1 + SHORTLIST]:
        if fits([*chosen, move]):
            chosen.append(move)
    return chosen


def schemes_after(moves: Sequence[Move]) -> dict[Node, Scheme]:
    """Return the scheme that each node has after `moves`."""
    return {node: scheme for move in moves for node, scheme in move.schemes.items()}
