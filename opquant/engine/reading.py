"""From a user's test data to the calls that a comparison takes."""

import contextlib
from collections.abc import Iterator

from torch.fx import GraphModule

from opquant.analysis.calls import Call, first_sightings, row_digests
from opquant.analysis.outline import Outline
from opquant.calibration.batches import Batches
from opquant.core.progress import Progress
from opquant.engine import samples
from opquant.engine.executor import IN_FLOAT, Executor, Then, Values
from opquant.engine.padding import PaddingFinder


def calls_of(
    graph: GraphModule, outline: Outline, batches: Batches, progress: Progress | None = None
) -> Iterator[Call]:
    """Yield a call for each batch. The float `graph` runs as far as it takes to find the batch's padding."""
    executor, state, seen = Executor(graph), samples.state(graph), set[int]()
    finder = PaddingFinder(executor.nodes)
    for _, batch in batches.numbered(progress):
        given = samples.arguments(graph, batch)
        if finder.stop:
            # A size that export has fixed fails an assertion here, though the models may take it.
            with contextlib.suppress(AssertionError):
                executor.run(Values(given | state), Then(IN_FLOAT, finder), stop=finder.stop)
        inputs = list(given.values())
        yield Call(inputs, first_sightings(row_digests(inputs, outline), seen), finder.take())
