"""The conformance check as a function, for pytest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opquant.core.errors import first_line
from opquant.rules import OpQuantRule, Registry
from opquant.targets import Target, get_target
from opquant.testing import _cases, _review
from opquant.testing._cases import Status


def check(
    target: str | Target,
    rules: Iterable[OpQuantRule] = (),
    *,
    examples: Mapping[Any, Sequence[Any]] | None = None,
    run: bool = True,
) -> int:
    """Check `rules` on `target`, or else all of the target's own rules, and return the number of rows that matched.

    Raise an `AssertionError` that lists the faults, if there are any. `examples` gives an operator's arguments, where
    they cannot be generated. With `run`, each row is also lowered and compared with the converted graph, if the target
    has a lowering.
    """
    target, given = get_target(target), Registry(rules)
    target = replace(target, rules=target.rules.extended(given))
    faults, matched = [], 0
    for rule in dict.fromkeys((given or target.rules).values()):
        subjects = _cases.subjects(rule, examples)
        problems = list(_review.faults(target, rule, subjects))
        for case in _cases.cases(target, rule, subjects) if run and target.lowering and not problems else ():
            if case.refusal:
                continue
            try:
                (outcome,) = _cases.run([case])
            except Exception as error:
                outcome = _cases.Outcome(Status.FAILED, first_line(error))
            matched += outcome.status is Status.MATCHED
            if outcome.status is Status.FAILED:
                problems.append(f"the backend departs from '{case.name}' ({outcome.detail}); narrow or drop that row")
        faults += [f"  - {rule.backend_op}: {problem}" for problem in problems]
    if faults:
        raise AssertionError("\n".join([f"{target.name} has {len(faults)} fault(s):", *faults]))
    return matched
