"""Checking one family on a target, and judging its program against the float model."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import opquant
from benchmarks.families.family import Family, built
from opquant.analysis.metrics import sqnr
from opquant.core.torch_private import pytree

GOOD, SILENTLY_WRONG = "good", "silently wrong"

_CALIBRATION, _FRESH = 10, 2
_FLOORS = {"8a": 18, "16a": 25}  # in dB, by the activations' bits
_LOST_IN_SILENCE = 6  # dB, or one bit, from the graph to the program


def _must_run_whole(target: str) -> bool:
    return target not in ("xnnpack", "litert")


def checked(family: Family, target: str, scheme: str) -> dict[str, Any]:
    """Return the ops that `check` expects on the CPU."""
    report = opquant.check(built(family), family.inputs(), target=target, scheme=scheme)
    return {"forecast": sorted({fallback.op for fallback in report.fallbacks})}


def lowered(family: Family, target: str, scheme: str) -> dict[str, Any]:
    """Quantize and lower a family's model, and return its standing with the figures that decide it."""
    model, start = built(family), time.process_time()
    batches, fresh = ([family.inputs() for _ in range(count)] for count in (_CALIBRATION, _FRESH))
    result = opquant.quantize(model, batches, target=target, scheme=scheme, progress=False)
    program = opquant.lower(result.module, batches[0], target=target)
    wanted = _outputs(model, fresh)
    graph, running = (min(map(sqnr, wanted, _outputs(run, fresh))) for run in (result.module, program.run))
    if any(finding.kind == "departure" for finding in program.diagnostics):
        standing = "departs"
    elif not running >= graph - _LOST_IN_SILENCE:
        standing = SILENTLY_WRONG
    elif running < _FLOORS[scheme.partition("a")[0] + "a"]:
        standing = "poor"
    else:
        standing = "split" if program.fallbacks and _must_run_whole(target) else GOOD
    on_cpu = sorted({fallback.op for fallback in program.fallbacks}) if _must_run_whole(target) else []
    figures = {"graph": graph, "program": running, "seconds": time.process_time() - start}
    return {"standing": standing, **{name: round(figure, 1) for name, figure in figures.items()}, "on CPU": on_cpu}


@torch.no_grad()
def _outputs(run: Callable[..., Any], samples: list[tuple[Any, ...]]) -> list[Tensor]:
    """Return each output's values over all `samples`, without those of padded positions."""
    rows = []
    for inputs in samples:
        mask = inputs[0].get("attention_mask") if isinstance(inputs[0], dict) else None
        results = pytree.tree_leaves(run(*inputs))
        rows.append([y[mask > 0] if mask is not None and y.shape[:2] == mask.shape else y for y in results])
    return [torch.cat([y.flatten() for y in column]) for column in zip(*rows, strict=True)]
