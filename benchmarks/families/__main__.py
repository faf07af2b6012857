"""Take shrunk models of many families from `check` to a running program, and print a table of how each ends.

python -m benchmarks.families                             # everything, which takes about three hours of CPU time
python -m benchmarks.families --targets htp --only bert   # one model on one target
"""

import argparse
import json
import logging
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.families import for_audio, for_images, for_text, from_diffusers, from_vision_libraries, judging
from opquant.testing._isolation import Crash, isolated, warm_up

_SOURCES = (for_text, for_images, for_audio, from_vision_libraries, from_diffusers)
FAMILIES = {name: family for source in _SOURCES for name, family in source.FAMILIES.items()}
TARGETS = {"htp": ("htp:SM8650", "16a8w"), "xnnpack": ("xnnpack", "8a8w"), "ethos-u": ("ethos-u:u85-256", "8a8w")}
STAGES = {"check": judging.checked, "lower": judging.lowered}

_SECONDS = 900
Results = dict[tuple[str, str, str], dict[str, Any]]  # by family, target and stage


def _read(path: Path) -> Results:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines()) if path.exists() else ()
    return {tuple(row.pop("job")): row for row in rows}


def _run(job: tuple[str, str, str]) -> dict[str, Any]:
    name, target, stage = job
    return STAGES[stage](FAMILIES[name], *TARGETS[target])


def _cell(checked: dict[str, Any] | None, lowered: dict[str, Any] | None) -> str:
    if lowered:
        figure = f"{lowered['program']:.0f} dB" if "program" in lowered else ""
        return figure if lowered["standing"] == judging.GOOD else f"**{lowered['standing']}** {figure}".strip()
    if not checked:
        return ""
    return "**fails**" if "standing" in checked else "some on the CPU" if checked["forecast"] else "whole"


def table(results: Results) -> str:
    """Return two Markdown tables: how many programs have each standing, and a row for each family."""
    lines = ["| Target | Checked | Lowered | Standings |", "|---|---|---|---|"]
    for target, (name, scheme) in TARGETS.items():
        checked, lowered = ([row for job, row in results.items() if job[1:] == (target, stage)] for stage in STAGES)
        counts = Counter(row["standing"] for row in lowered).most_common()
        standings = ", ".join(f"{count} {standing}" for standing, count in counts)
        lines.append(f"| `{name}` at {scheme} | {len(checked)} | {len(lowered)} | {standings} |")
    lines += ["", "| Task | Family | HTP | XNNPACK | Ethos-U |", "|---|---|---|---|---|"]
    for task, name in sorted({(FAMILIES[name].task, name) for name, *_ in results if name in FAMILIES}):
        cells = (_cell(*(results.get((name, target, stage)) for stage in STAGES)) for target in TARGETS)
        lines.append(f"| {task} | `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", nargs="*", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="FAMILY")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="lower only every Nth family")
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to; what it holds is not run again")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = _read(args.results) if args.results else {}
    for target in args.targets:
        chosen = {"check": args.only, "lower": args.only[:: args.every]}
        jobs = [(name, target, stage) for stage in args.stages for name in chosen[stage]]
        warm_up(TARGETS[target][0])
        for job, result in isolated(_run, [job for job in jobs if job not in results], args.jobs, _SECONDS):
            results[job] = {"standing": "fails", "error": str(result)} if isinstance(result, Crash) else result
            print(line := json.dumps({"job": job, **results[job]}), flush=True)
            if args.results:
                with args.results.open("a", encoding="utf-8") as file:
                    print(line, file=file)
    print(table(results))


if __name__ == "__main__":
    main()
