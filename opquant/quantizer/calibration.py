"""Feeding the user's batches to a prepared model."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from tqdm.auto import tqdm

from opquant.core.errors import QuantizationError, first_line
from opquant.core.graph import is_state_write, stored
from opquant.core.inputs import Inputs

_LOOK_AHEAD = 8


class Batches:
    """The calibration data, read once. The `first` few batches are held, to export with."""

    def __init__(
        self, batches: Iterable[Any], inputs: Callable[[Any], Any] | None, device: torch.device | None
    ) -> None:
        if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
            raise QuantizationError(
                f"batches must be an iterable of batches, not {type(batches).__name__}. Pass one batch as [batch]."
            )
        picked = (Inputs.of(inputs(batch) if inputs else batch) for batch in batches)
        self._rest = (batch.map(lambda tensor: tensor.to(device)) for batch in picked)
        self.first = list(itertools.islice(self._rest, _LOOK_AHEAD))
        if not self.first:
            raise QuantizationError(
                "There is no calibration data: batches is empty, or is an iterator that was used up. "
                "Pass at least one batch of real inputs."
            )
        try:
            self.count = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # a DataLoader over a stream
            self.count = None

    def __iter__(self) -> Iterator[Inputs]:
        return itertools.chain(self.first, self._rest)


def calibrate(prepared: GraphModule, batches: Batches, progress: bool) -> None:
    """Run all batches, then put buffers that the model writes back as they were."""
    written = [write.all_input_nodes[0] for write in prepared.graph.nodes if is_state_write(write)]
    before = {holder: stored(holder).clone() for holder in written if holder.op == "get_attr"}
    writes_inputs = len(before) < len(written)
    with torch.no_grad():
        for index, batch in enumerate(tqdm(batches, "Calibrating", batches.count, disable=not progress, unit="batch")):
            args, kwargs = batch.map(torch.clone) if writes_inputs else batch
            try:
                prepared(*args, **kwargs)
            except QuantizationError as error:
                raise QuantizationError(f"Calibration batch {index}: {error}") from None
            except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
                raise QuantizationError(
                    f"The model cannot take calibration batch {index}, of shape {batch}: {first_line(error)}. "
                    f"The first batch has the shape {batches.first[0]}. Give all batches that shape and type, "
                    "or name the sizes that vary in dynamic_shapes=. A model that reads len(x) instead of x.shape[0] "
                    "fixes its batch size."
                ) from error
        for holder, contents in before.items():
            stored(holder).copy_(contents)
