"""Reading the time of each op from the trace that onnxruntime's profiler writes."""

import json
import re
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from torch.fx import Node

from opquant.backend import module_path
from opquant.runtimes import OpTime

_KERNEL = "_kernel_time"  # ends the name of the event for a node
# The optimizer names a node after the one that it replaces, or after that one's result, and adds these endings.
_ENDINGS = re.compile(rf"(_nchwc|_token_\d+)*{_KERNEL}$")


def op_times(trace: Path, model: Path, origins: Mapping[str, Node]) -> tuple[OpTime, ...]:
    """Return the median time of each node in `trace`, in the order of running.

    `origins` maps the name of a node in the file `model` to the op that it was made from.
    """
    modules = {
        name: module_path(origins[node.name])
        for node in onnx.load(model, load_external_data=False).graph.node
        if node.name in origins
        for name in (node.name, *node.output)
    }
    calls: dict[tuple[str, str], list[float]] = {}
    for event in _outermost(json.loads(trace.read_bytes())):
        calls.setdefault((event["name"], event["args"]["op_name"]), []).append(event["dur"] / 1000)
    return tuple(
        OpTime(op, statistics.median(times), modules.get(_ENDINGS.sub("", name), ""))
        for (name, op), times in calls.items()
    )


def _outermost(events: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the nodes' events in order, but for those inside a branch or a loop, whose own time includes theirs."""
    end = 0
    kernels = (event for event in events if event["name"].endswith(_KERNEL))
    for event in sorted(kernels, key=lambda event: (event["ts"], -event["dur"])):
        if event["ts"] >= end:
            end = event["ts"] + event["dur"]
            yield event
