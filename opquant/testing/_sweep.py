"""The differential sweep as a function."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pydantic
from tqdm.auto import tqdm

from opquant.core.errors import QuantizationError, require_number
from opquant.core.files import write_atomically
from opquant.targets import Target, get_target
from opquant.testing import _shrink
from opquant.testing._compare import Fault, Finding, compare
from opquant.testing._generator import generate
from opquant.testing._graphs import BATCHES, Graph
from opquant.testing._isolation import Crash, isolated, warm_up

_SECONDS = 600  # the time limit for one compile of several models on a busy machine; a normal one takes about ten
_KNOWN = pydantic.TypeAdapter(dict[str, list[Finding]])


@dataclass(frozen=True)
class Failure:
    """What went wrong with one model. `source` is a script that builds it, shrunk or not, and quantizes it."""

    seed: int
    scheme: str
    fault: Fault
    detail: str
    reported: bool
    source: str

    def __str__(self) -> str:
        return f"seed {self.seed} at {self.scheme}, {_kind(self.fault, self.reported)}: {self.detail}"


@dataclass(frozen=True)
class Sweep:
    """The outcome of a sweep. `graphs` counts its models. It prints as counts, followed by the `silent` failures."""

    graphs: int
    failures: tuple[Failure, ...]

    @property
    def silent(self) -> list[Failure]:
        """The failures that opquant did not report to its user."""
        return [failure for failure in self.failures if not failure.reported]

    def __str__(self) -> str:
        kinds = Counter(_kind(failure.fault, failure.reported) for failure in self.failures)
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items())) or "no failure"
        return "\n\n".join(
            [f"{self.graphs} graphs: {counts}", *(f"# {failure}\n{failure.source}" for failure in self.silent)]
        )


def sweep(
    target: str | Target,
    seeds: Iterable[int] = range(20),
    *,
    schemes: Sequence[str] = (),
    shrink: int = 3,
    together: int = 6,
    jobs: int = 1,
    results: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Sweep:
    """Generate a small model per seed, and compare it in float, converted and on `target`'s backend.

    Args:
        schemes: the seeds take turns among these; by default, among all of the target's.
        shrink: how many silent failures to shrink, one for each fault and last op. Each takes some ten compiles.
        together: how many models may share a compile. One that fails is run again alone.
        jobs: how many processes run at a time. Each is forked, so a compiler that crashes fails only its model.
        results: a JSON file that keeps the findings. A later call goes on from it, and repeats what was silent.
    """
    target = get_target(target)
    names = [target.scheme(name).name for name in schemes] or [scheme.name for scheme in target.schemes]
    for name, number, least in (("shrink", shrink, 0), ("together", together, 1), ("jobs", jobs, 1)):
        require_number(name, number, least, 1000, whole=True)
    seeds = [int(require_number("A seed", seed, 0, 2**40, whole=True)) for seed in dict.fromkeys(seeds)]
    known = _load(results)

    def key(graph: Graph) -> str:
        return f"{target.name} {graph.scheme} {graph.seed}"

    graphs = [generate(seed, names[seed % len(names)]) for seed in seeds]
    pending = [graph for graph in graphs if key(graph) not in known or not all(f.reported for f in known[key(graph)])]
    if pending:
        warm_up(target)
    for graph, findings in tqdm(
        _findings(target, pending, together, jobs), "Sweep", len(pending), disable=not progress
    ):
        known[key(graph)] = findings
        if results is not None:
            write_atomically(results, _KNOWN.dump_json(known))

    failures, shrunk = [], set[tuple[Fault, str]]()
    for graph, finding in [(member, finding) for member in graphs for finding in known[key(member)]]:
        symptom = (finding.fault, re.sub(r"[-\d.]+", "", graph.ops[-1].member or graph.ops[-1].code))
        if not finding.reported and symptom not in shrunk and len(shrunk) < shrink:
            shrunk.add(symptom)
            graph, finding = _shrunk(target, graph, finding)
        script = _script(target, graph)
        failures.append(Failure(graph.seed, graph.scheme, finding.fault, finding.detail, finding.reported, script))
    return Sweep(len(graphs), tuple(failures))


def _kind(fault: Fault, reported: bool) -> str:
    return f"{fault} ({'reported' if reported else 'silent'})" if fault in (Fault.GRAPH, Fault.BACKEND) else fault


def _load(path: str | os.PathLike[str] | None) -> dict[str, list[Finding]]:
    if path is None or not Path(path).expanduser().exists():
        return {}
    try:
        return _KNOWN.validate_json(Path(path).expanduser().read_bytes())
    except (pydantic.ValidationError, OSError) as error:
        raise QuantizationError(f"{path} holds no results of a sweep. Delete it or name another file.") from error


def _findings(
    target: Target, graphs: Sequence[Graph], together: int, jobs: int
) -> Iterator[tuple[Graph, list[Finding]]]:
    """Yield each graph with its findings. Up to `together` graphs share a compile.

    A graph that fails in a group is run again in a smaller one. If no member of the group fails again, the group's
    finding is still reported.
    """
    # A dynamic batch size makes tracing slower, so models are grouped by their batch size too.
    groups: dict[tuple[str, int], list[Graph]] = defaultdict(list)
    for graph in graphs:
        groups[graph.scheme, len(graph.build()[1][0][0])].append(graph)
    queue = [tuple(group[at : at + together]) for group in groups.values() for at in range(0, len(group), together)]
    queue.sort(key=lambda group: group[0].seed)
    doubts: list[tuple[set[Graph], Finding]] = []  # the suspects of a group that are not yet cleared
    for group, outcome in isolated(functools.partial(compare, target), queue, jobs, _SECONDS):
        by_graph = [[Finding(Fault.CRASH, str(outcome))]] * len(group) if isinstance(outcome, Crash) else outcome
        unsure = [[finding for finding in findings if finding.fault is not Fault.GRAPH] for findings in by_graph]
        suspects = {
            graph: findings[0] for graph, findings in zip(group, unsure, strict=True) if findings and len(group) > 1
        }
        size = (len(group) + 1) // 2 if len(suspects) == len(group) else 1
        queue[:0] = [tuple(suspects)[at : at + size] for at in range(0, len(suspects), size)]
        if any(unsure):
            doubts = [doubt for doubt in doubts if doubt[0].isdisjoint(group)]
        for first in list(suspects.values())[:1]:
            beside = ", ".join(str(graph.seed) for graph in group)
            doubts.append((set(suspects), replace(first, detail=f"{first.detail}; only among the seeds {beside}")))
        for graph, findings in zip(group, by_graph, strict=True):
            if graph not in suspects:
                last = [finding for uncleared, finding in doubts if uncleared == {graph}]
                doubts = [(uncleared - {graph}, finding) for uncleared, finding in doubts if uncleared != {graph}]
                yield graph, findings + last


def _shrunk(target: Target, graph: Graph, finding: Finding) -> tuple[Graph, Finding]:
    """Return the smallest graph that still has a silent fault of the same kind as `finding`, and its finding."""
    alike = {graph: finding}

    def fails(smaller: Graph) -> bool:
        ((_, findings),) = _findings(target, [smaller], 1, 1)
        alike.update((smaller, other) for other in findings if other.fault is finding.fault and not other.reported)
        return smaller in alike

    smallest = _shrink.shrink(graph, fails)
    return smallest, alike[smallest]


def _script(target: Target, graph: Graph) -> str:
    lowering = "" if target.lowering is None else "program = opquant.lower(result.module, batches[0], target=target)\n"
    return (
        f"import opquant\n{graph.source()}\n\n"
        f"target = {target.name!r}\n"
        f"model, batches = Model().eval(), [batch(index) for index in range({BATCHES})]\n"
        f"result = opquant.quantize(model, batches, target=target, scheme={graph.scheme!r}, effort='low')\n"
        f"{lowering}"
    )
