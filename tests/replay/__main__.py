"""Guard a refactoring: record the converted graphs of small models before it, and replay them after each move.

A recording holds to the last bit, and so only for the machine and the libraries that made it.
"""

import argparse
import fnmatch
import json
import sys
import warnings
from pathlib import Path

import torch

from tests.replay.cases import CASES
from tests.replay.recording import difference, recording


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--cases", default="*", metavar="GLOB", help="run only the cases with such a name")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    is_checking = args.action == "check"
    recorded = json.loads(args.file.read_text()) if is_checking else {}
    changed = []
    for name in fnmatch.filter(CASES, args.cases):
        now = recording(CASES[name])
        if not is_checking:
            recorded[name] = now
        problem = difference(recorded[name], now)
        print(f"{name:<28}{problem or ', '.join(now['steps'])}", flush=True)
        if problem:
            changed.append(name)
    if not is_checking:
        args.file.write_text(json.dumps(recorded, indent=1))
    sys.exit(f"Changed: {', '.join(changed)}" if changed else 0)


main()
