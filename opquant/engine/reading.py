"""From a user's test data to the calls that a comparison takes."""

import contextlib
from collections.abc import Iterator, Set

from torch.fx import GraphModule

from opquant.analysis.calls import Call, first_sightings, row_digests
from opquant.analysis.outline import Outline
from opquant.calibration.batches import Batches
from opquant.core.progress import Progress
from opquant.engine import samples
from opquant.engine.batching import with_batching
from opquant.engine.executor import IN_FLOAT, ChainedHook, Executor, Values
from opquant.engine.padding import PaddingFinder
from opquant.report.data import Source


def outline_for(graph: GraphModule, batches: Batches) -> Outline:
    """Return the outline of a float graph, with what its first batches show about their first axis."""
    first = [samples.Sample(samples.arguments(graph, batch) | samples.state(graph)) for batch in batches.first]
    for index, sample in enumerate(first):
        sample.origin = index, batches.first[index], batches.first[0]
    return with_batching(Outline.of(graph), Executor(graph), first)


def source_of(graph: GraphModule, outline: Outline, batches: Batches, spent: Set[int]) -> Source:
    """Tell test data from calibration data that is passed again, by the digests of the rows that were `spent`."""
    first = (list(samples.arguments(graph, batch).values()) for batch in batches.first if spent)
    are_spent = [digest in spent for inputs in first for digest in row_digests(inputs, outline)]
    return Source.CALIBRATION if 2 * sum(are_spent) > len(are_spent) else Source.GIVEN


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
                executor.run(Values(given | state), ChainedHook(IN_FLOAT, finder), stop=finder.stop)
        inputs = list(given.values())
        yield Call(inputs, first_sightings(row_digests(inputs, outline), seen), finder.take())
