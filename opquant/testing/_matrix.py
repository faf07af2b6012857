"""The support matrix, as Markdown."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from opquant.core.schemes import Scheme
from opquant.rules import OpQuantRule
from opquant.targets import Target
from opquant.testing._cases import Status, Subject, row_for, row_name

MARKS = {Status.MATCHED: " ✓", Status.COMPILED: " ○", Status.FAILED: " ✗", None: " ?"}

_INTRODUCTION = """\
# HTP support matrix

`make conformance` writes this page from the constraint table and the compiler's answers; see [HTP](htp.md).
Other ATen operators are rewritten to those listed here.

A cell gives the HTP versions on which the op runs under a scheme. Formats follow where they are not the scheme's.
On a version that a cell leaves out, the op stays on the CPU.
✓ compiled, and the simulator matched the converted graph; ○ compiled, and the simulator cannot run it;
✗ failed; ? not tried. Nothing ran on a device.
"""


def render(
    targets: Sequence[Target], subjects: Mapping[OpQuantRule, Sequence[Subject]], statuses: Mapping[str, Status]
) -> str:
    """Return the Markdown tables that show which ops the `targets` support in which schemes."""
    schemes = targets[0].schemes
    weighted = [
        rule
        for rule, probed in subjects.items()
        if probed and any(op.port == "weight" for op in probed[0].demand.inputs)
    ]
    by_width = {scheme.activation_bits: scheme for scheme in reversed(schemes)}

    def table(title: str, rules: Collection[OpQuantRule], columns: Mapping[str, Scheme]) -> list[str]:
        lines = [f"## {title}", "", f"| QNN op | ATen | {' | '.join(columns)} |", "|---" * (len(columns) + 2) + "|"]
        for rule in rules:
            names = ", ".join(sorted({f"`{op.__name__.partition('.')[0]}`" for op in rule.aten_ops}))
            cells = (_cell(targets, rule, subjects[rule], scheme, statuses) for scheme in columns.values())
            lines.append(f"| {rule.backend_op} | {names} | {' | '.join(cells)} |")
        return [*lines, ""]

    others = [rule for rule, probed in subjects.items() if probed and rule not in weighted]
    widths = {f"{bits} bits" if bits else "fp16": by_width[bits] for bits in (8, 16, None)}
    return "\n".join(
        [
            _INTRODUCTION,
            *table("Layers with weights", weighted, {scheme.name: scheme for scheme in schemes}),
            *table("Other ops, by the activations' width", others, widths),
        ]
    )


def _cell(
    targets: Sequence[Target],
    rule: OpQuantRule,
    subjects: Sequence[Subject],
    scheme: Scheme,
    statuses: Mapping[str, Status],
) -> str:
    """Return the text of one cell: the versions on which the rule's op runs under `scheme`, with their marks."""

    def entry(target: Target) -> tuple[str, str] | None:
        # Take the best row that any probe reaches. Per-block weights, for example, need a 1x1 kernel.
        rows = (row_for(target, rule, subject, scheme) for subject in subjects)
        row, as_asked = max(rows, key=lambda pair: (pair[0] is not None, pair[1]))
        if row is None:
            return None
        name = row_name(target, row)
        return "" if as_asked else f" ({name.split(' ', 2)[2]})", MARKS[statuses.get(name)]

    parts = []
    for text, run in itertools.groupby(targets, entry):
        first, *rest = (target.version for target in run)
        if text is not None:
            parts.append(f"{first}{f'-{rest[-1]}' if rest else ''}{''.join(text)}")
    return "; ".join(parts) or "CPU"
