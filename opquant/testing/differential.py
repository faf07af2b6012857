"""Compare generated models in float, converted and on a backend: `python -m opquant.testing.differential`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from opquant.core.errors import QuantizationError
from opquant.testing._sweep import sweep


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="htp:SM8650", help="any target")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--graphs", type=int, default=100, help="how many seeds")
    parser.add_argument("--schemes", nargs="+", default=(), help="the seeds take turns among these; by default all")
    parser.add_argument("--shrink", type=int, default=3, help="how many silent failures to shrink")
    parser.add_argument("--together", type=int, default=6, help="models that may share a process and a compile")
    parser.add_argument("--jobs", type=int, default=2, help="processes at a time")
    parser.add_argument("--results", type=Path, default=Path("out/sweep.json"), help="where a run resumes from")
    settings = vars(parser.parse_args(argv))
    first, count = settings.pop("first"), settings.pop("graphs")
    if count < 1:
        parser.error("--graphs must be at least 1")
    try:
        outcome = sweep(seeds=range(first, first + count), progress=True, **settings)
    except QuantizationError as error:
        parser.error(str(error))
    print(outcome, *(f"# {failure}" for failure in outcome.failures if failure.reported), sep="\n")
    return bool(outcome.silent)


if __name__ == "__main__":
    raise SystemExit(main())
