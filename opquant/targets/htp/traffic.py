"""Reading the compiler's estimate of the memory traffic from its log."""

import itertools
import re
from collections import Counter

_UNITS = {"read_total": "bytes read", "write_total": "bytes written", "spill": "bytes spilled", "fill": "bytes filled"}
_GRAPH = re.compile(r"QnnGraph_create started for graph (\S+)")
_COUNT = re.compile(rf"\b({'|'.join(_UNITS)})_bytes=(\d+)")
_NEXT_GRAPH = "QnnGraph_finalize started"
_CHATTER = re.compile(r"^(\[(INFO|WARNING)\] \[Qnn ExecuTorch\].*|=+ .* =+|)\n", re.MULTILINE)


def by_method(log: str) -> dict[str, dict[str, int]]:
    """Return the bytes that one call of each method moves, summed over its delegates.

    Each delegate is a graph with its method's name. The graphs are finalized in the order in which they were created.
    """
    totals: dict[str, Counter[str]] = {}
    for name, part in zip(_GRAPH.findall(log), itertools.islice(log.split(_NEXT_GRAPH), 1, None), strict=False):
        for key, count in _COUNT.findall(part):
            totals.setdefault(name, Counter())[key] += int(count)
    return {name: {unit: counts[key] for key, unit in _UNITS.items()} for name, counts in totals.items()}


def without_chatter(log: str) -> str:
    """Return the log without the many lines that the compiler prints beside its byte counts."""
    return _CHATTER.sub("", log)
