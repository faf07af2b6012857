"""Calibrating a prepared model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from opquant.calibration.batches import Batches, explaining
from opquant.calibration.statistics import Calibration
from opquant.core.errors import QuantizationError
from opquant.core.graph import is_state_write, stored
from opquant.core.progress import Progress
from opquant.observers.observer import sessions
from opquant.training.control import Control


@torch.no_grad()
def calibrate(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    inputs: Callable[[Any], Any] | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> None:
    """Run `batches` through a prepared model, in all processes together. Buffers that it writes stay as they were.

    The arguments are those of `quantize`.
    """
    if not isinstance(prepared, GraphModule) or any(isinstance(part, Control) for part in prepared.modules()):
        raise QuantizationError("calibrate takes what prepare_pt2e returns. A model for QAT calibrates as it trains.")
    data = Batches(batches, inputs, prepared, distributed)
    for session in sessions(prepared) if data.processes.rank else ():
        session.load(Calibration())  # or earlier batches would count once per process
    written = [write.all_input_nodes[0] for write in prepared.graph.nodes if is_state_write(write)]
    before = {holder: stored(holder).clone() for holder in written if holder.op == "get_attr"}
    with Progress(progress and not data.processes.rank) as shown:
        shown.stage("calibrate", 1)
        for index, batch in data.numbered(shown):
            with explaining(index, batch, data.first[0]):
                prepared(*batch.args, **batch.kwargs)
    for holder, contents in before.items():
        stored(holder).copy_(contents)
    for session in sessions(prepared):
        session.merge(data.processes)
