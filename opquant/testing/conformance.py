"""Check a target's rules, and its table against its backend: `python -m opquant.testing.conformance`."""

import argparse
import json
import pkgutil
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tqdm.auto import tqdm

from opquant import api
from opquant.core.errors import QuantizationError
from opquant.core.files import expanded, write_atomically
from opquant.targets import Target, get_target
from opquant.targets.htp import table
from opquant.testing import _cases, _matrix, _review
from opquant.testing._cases import Case, Outcome, Status
from opquant.testing._isolation import Crash, isolated, warm_up

_SOCS = ("SA8295", "SM8450", "SM8550", "SM8650", "SM8750", "SM8850")  # one of each HTP version
_GROUPS = {
    "htp": [f"htp:{soc}" for soc in _SOCS],
    "arm": ["tosa", "ethos-u:u55-128", "ethos-u:u65-256", "ethos-u:u85-256"],
}


def _targets(name: str = "htp") -> list[Target]:
    return [get_target(member) for member in _GROUPS.get(name, [name])]


def _sampled(cases: Sequence[Case]) -> Iterator[Case]:
    """Yield all accepted cases, and the first refused case of each op, width and cause.

    Refused cases that need not fail are left out, such as those that the table refuses only as a precaution.
    """
    taken = set()
    for case in cases:
        kind = (case.refusal, case.bits, case.row.op)
        is_precaution = case.row.source == table.CAUTION and case.target.version < case.row.since
        # A backend that runs float as well may take a refused op that way, which is no fault.
        if not case.refusal or not (case.target.runs_float or is_precaution or kind in taken or _is_avoided(case)):
            yield case
        taken.add(kind)


def _is_avoided(case: Case) -> bool:
    """Tell whether a rewrite replaces an op that breaks a condition, so that the backend never sees it."""
    target = case.target
    if target.version < case.row.since:
        return False
    op_names = {str(op).removeprefix("aten.") for op, rule in target.rules.items() if rule.backend_op == case.row.op}
    report = api.check(case.probe.module, case.probe.inputs, target=target, scheme=target.schemes[0].name)
    # If no row takes the op as it is, then one that is planned all the same has other arguments by now.
    has_no_row = all({*case.row.conditions} <= {*row.conditions} for row in target.rows(case.row.op))
    return op_names.isdisjoint(op.op for op in report.ops) or (has_no_row and not report.fallbacks)


def _batches(cases: Sequence[Case], size: int) -> list[tuple[Case, ...]]:
    """Group the cases into batches of up to `size` that can share a compile. A refused case is alone in its batch."""
    groups: dict[tuple[object, ...], list[Case]] = defaultdict(list)
    seen: Counter[tuple[object, ...]] = Counter()
    for case in cases:
        seen[key := (case.target.name, case.row.ports["input"].format, case.row.op)] += 1
        groups[(case,) if case.refusal else (*key[:2], seen[key])].append(case)
    return [tuple(group[start : start + size]) for group in groups.values() for start in range(0, len(group), size)]


def _outcomes(cases: Sequence[Case], workers: int, together: int) -> Iterator[tuple[Case, Outcome]]:
    """Yield each case with its outcome. A failure counts only once the case has failed alone, in its own process."""
    queue = _batches(cases, together)
    for batch, result in isolated(_cases.run, queue, workers):
        outcomes = [Outcome(Status.FAILED, str(result))] * len(batch) if isinstance(result, Crash) else result
        again = [case for case, outcome in zip(batch, outcomes, strict=True) if outcome.status is Status.FAILED]
        if len(batch) == 1:
            again = []
        size = max(len(again) // 4, 1)
        queue += [tuple(again[start : start + size]) for start in range(0, len(again), size)]
        yield from (pair for pair in zip(batch, outcomes, strict=True) if pair[0] not in again)


def _load(path: Path) -> dict[str, Outcome]:
    saved = json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    return {key: Outcome(Status(status), detail) for key, (status, detail) in saved.items()}


def _is_as_stated(case: Case, outcome: Outcome) -> bool:
    """Tell whether the outcome agrees with the table: a case fails if and only if the table refuses it."""
    return (outcome.status is Status.FAILED) == bool(case.refusal)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--target",
        default="htp",
        help='any target; "htp" is one SoC of each version, and "arm" TOSA and one NPU of each design',
    )
    parser.add_argument("--filter", default="", help='a regular expression on case names, as in "v75 Conv2d"')
    parser.add_argument(
        "--results", type=expanded, default=Path("out/conformance.json"), help="where a run resumes from"
    )
    parser.add_argument(
        "--examples", metavar="MODULE:NAME", help="a dict from operators to their arguments, for custom ops"
    )
    parser.add_argument("--matrix", type=Path, help="write the support matrix here")
    parser.add_argument("--jobs", type=int, default=2, help="processes at a time")
    parser.add_argument("--together", type=int, default=20, help="cases that may share a process and a compile")
    args = parser.parse_args(argv)
    try:
        targets, wanted, known = _targets(args.target), re.compile(args.filter), _load(args.results)
    except QuantizationError as error:
        parser.error(str(error))
    except re.error as error:
        parser.error(f"--filter is no regular expression: {error}")
    except (ValueError, TypeError, AttributeError) as error:
        parser.error(f"{args.results} holds no conformance results ({error}); delete it or name another file")
    try:
        examples = pkgutil.resolve_name(args.examples) if args.examples else {}
    except (ImportError, AttributeError, ValueError) as error:
        parser.error(f"--examples cannot be imported: {error}. Name a dict, as in my_backend:EXAMPLES")
    if not isinstance(examples, Mapping):
        parser.error(f"--examples names a {type(examples).__name__}. Name a dict from operators to their arguments")

    subjects = {rule: _cases.subjects(rule, examples) for rule in dict.fromkeys(targets[0].rules.values())}
    # Where the backend runs, its cases convert each rule anyway.
    alone = targets[0].lowering is None
    faults = [(rule, fault) for rule in subjects for fault in _review.faults(targets[0], rule, subjects[rule], alone)]
    for rule, fault in faults:
        print(f"WRONG {rule.backend_op}: {fault}")
    if faults or alone:
        print(f"{len(subjects)} rules, {len(faults)} faults; nothing ran on the backend")
        return bool(faults)

    warm_up(args.target if len(targets) == 1 else targets[0].name)
    pairs = [(target, rule) for target in targets for rule in subjects if rule in target.rules.values()]
    everything = [case for target, rule in pairs for case in _cases.cases(target, rule, subjects[rule])]
    chosen = list(_sampled([case for case in everything if wanted.search(case.name)]))
    if not chosen:
        parser.error(f"no case matches {args.filter!r}; names look like {everything[0].name!r}")

    pending = [case for case in chosen if case.key not in known or not _is_as_stated(case, known[case.key])]
    outcomes = _outcomes(pending, max(args.jobs, 1), max(args.together, 1))
    for case, outcome in tqdm(outcomes, "Conformance", len(pending), disable=None):
        known[case.key] = outcome
        saved = {key: (result.status, result.detail) for key, result in known.items()}
        write_atomically(args.results, json.dumps(saved, indent=0).encode())

    if args.matrix:
        statuses = {case.name: known[case.key].status for case in everything if case.key in known}
        write_atomically(args.matrix, _matrix.render(targets, subjects, statuses).encode())
    wrong = [case for case in chosen if not _is_as_stated(case, known[case.key])]
    for case in wrong:
        print(f"WRONG {case.name}: {known[case.key].status} {known[case.key].detail}")
    counts = Counter(
        "refused and failed" if case.refusal else known[case.key].status for case in chosen if case not in wrong
    )
    print(
        f"{len(chosen)} cases, {len(pending)} run now:",
        *(f"{n} {kind}," for kind, n in counts.items()),
        f"{len(wrong)} wrong",
    )
    return bool(wrong)


if __name__ == "__main__":
    raise SystemExit(main())
