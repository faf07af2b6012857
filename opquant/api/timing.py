"""Timing a program beside the float model's, and saying which ops are at fault if it is no faster."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.report.data import Speed, TimeShare
from opquant.runtimes import OpTime, in_turns
from opquant.runtimes.child import in_child
from opquant.runtimes.lowered import LoweredProgram, checks_of, with_checks
from opquant.runtimes.program import as_lowering
from opquant.targets import Target

_NAMED_OPS = 3  # in a warning; the report has all
_REMEDY = (
    "Write those ops with others that the backend takes, or leave the layers around them in float with overrides=. "
    "A phone's CPU may gain more from integers than this one, so time it there too"
)


def require_native(target: Target) -> None:
    """Refuse to profile for a target whose programs run here only on a simulator."""
    if not (target.lowering and as_lowering(target.lowering).runs_natively):
        raise QuantizationError(
            f"A program for {target.name} does not run natively on this machine, so its time cannot be measured. "
            "Leave out timed= or --profile; the report gives the compiler's own estimates where it has any."
        )


def with_speed(program: LoweredProgram, in_float: LoweredProgram | None, example: Inputs) -> LoweredProgram:
    """Return `program` with its time on `example` for its report, and with a finding if `in_float` is as fast."""
    profile = program.profile(*example.args, **example.kwargs)
    speed, findings = Speed(profile.cpu, profile.milliseconds, None, _shares(profile.ops)), []
    if in_float is not None:
        both: list[Any] = [program, in_float]
        own, baseline = in_child(functools.partial(in_turns, [timed.timed_call(example) for timed in both]))
        speed = Speed(
            profile.cpu, own, baseline, speed.ops, _shares(in_float.profile(*example.args, **example.kwargs).ops)
        )
        findings = [] if own < baseline else [_slow(speed)]
    return with_checks(program, findings, replace(checks_of(program), speed=speed))


def _shares(ops: Sequence[OpTime]) -> tuple[TimeShare, ...]:
    """Add up the ops by name, and return the sums with the longest first."""
    by_name = collections.defaultdict[tuple[str, str], list[OpTime]](list)
    for op in ops:
        by_name[op.name, op.kernel].append(op)
    shares = (
        TimeShare(*key, len(own), sum(op.milliseconds for op in own), max(own, key=lambda op: op.milliseconds).module)
        for key, own in by_name.items()
    )
    return tuple(sorted(shares, key=lambda share: -share.milliseconds))


def _slow(speed: Speed) -> Diagnostic:
    """Return the finding that names the longest ops, and the longest of those that quantizing has added or slowed."""
    in_float = collections.defaultdict[str, float](float)
    for share in speed.float_ops:
        in_float[share.family] += share.milliseconds
    slowed = max(speed.ops, key=lambda share: share.milliseconds - in_float[share.family], default=None)
    at_fault = dict.fromkeys(filter(None, (*speed.ops[: _NAMED_OPS - 1], slowed)))
    named = "; ".join(f"{share}, against {in_float[share.family]:.3g} ms in float" for share in at_fault)
    reason = (
        f"the program is no faster than the float one on {speed.cpu}: {speed.milliseconds:.3g} ms against "
        f"{speed.float_milliseconds:.3g}. The time goes to {named}"
    )
    return Diagnostic("output", "", reason, _REMEDY, Kind.SLOW)
