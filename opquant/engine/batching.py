"""Finding out whether the first axis of a model's inputs is a batch, or something else such as time."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from opquant.analysis.calls import batch_size, has_rows, row_digests
from opquant.analysis.outline import Outline
from opquant.engine.executor import Executor, Values
from opquant.engine.samples import Sample

_SAME = 1e-4  # relative; a kernel may sum a row in another order when its neighbour changes


def with_batching(outline: Outline, executor: Executor, samples: Iterable[Sample]) -> Outline:
    """Return the outline, with `is_batched` only if the rows of a batch are independent.

    The first row of a batch is replaced by another. In a batch, that changes no more than one row's share of an output.
    """
    for sample in samples if outline.is_batched else ():
        inputs = list(sample.values())
        digests, rows = row_digests(inputs, outline), batch_size(inputs)
        other = next((row for row, digest in enumerate(digests) if digest != digests[0]), None)
        if other is not None:
            order = torch.tensor([other, *range(1, rows)])
            changed = Values({node: x[order.to(x.device)] if has_rows(x, rows) else x for node, x in sample.items()})
            with sample.explained():
                pairs = zip(outline.outputs, _outputs(executor, sample), _outputs(executor, changed), strict=True)
            shares = [_changed_share(*both) for spec, *both in pairs if not (spec.is_state or spec.is_selection)]
            telling = [share for share in shares if share]
            return replace(outline, is_batched=not telling or min(telling) <= 1 / rows)
    return outline


def _outputs(executor: Executor, sample: Values) -> list[Tensor]:
    with torch.random.fork_rng([]):  # a model that draws random numbers gets the same ones
        return executor.outputs(executor.run(sample))


def _changed_share(before: Tensor, after: Tensor) -> float:
    return int((~before.isclose(after, rtol=_SAME, atol=0, equal_nan=True)).sum()) / max(before.numel(), 1)
