"""Compare a method's raw outputs from a device with those that manifest.json expects. It needs only NumPy.

python check.py METHOD FILE...    with the tensors that the method returns, in their order: a file each, or one file
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy


def fault(port: dict[str, Any], expected: bytes, got: bytes) -> str:
    """Return what is wrong with an output, or an empty string."""
    if len(got) != len(expected):
        return f"it has {len(got)} bytes, not {len(expected)}"
    dtype, reference = numpy.dtype(port["dtype"]).newbyteorder("<"), port["reference"]
    wide = numpy.complex128 if dtype.kind == "c" else numpy.float64
    wanted, given = (numpy.frombuffer(data, dtype).astype(wide) for data in (expected, got))
    beyond = int((~numpy.isclose(given, wanted, rtol=0, atol=reference["atol"], equal_nan=True)).sum())
    if beyond <= reference.get("outliers", 0):
        return ""
    return f"{beyond} of {len(wanted)} values are off by more than {reference['atol']:g}"


def main(arguments: list[str]) -> int:
    """Print a line for each output. Return 0 if all are right, 1 if one is wrong, and 2 for a mistake in the call."""
    folder = Path(__file__).parent
    methods = json.loads((folder / "manifest.json").read_bytes())["methods"]
    outputs = {own["name"]: [port for port in own["outputs"] if "reference" in port] for own in methods}
    name, *files = arguments or [""]
    if (
        name not in outputs
        or len(files) not in (1, len(outputs[name]))
        or not all(Path(file).is_file() for file in files)
    ):
        calls = (
            f"  python check.py {own} {' '.join(port['name'] for port in ports)}" for own, ports in outputs.items()
        )
        print("Name a method, and an existing file for each of its outputs:", *calls, sep="\n", file=sys.stderr)
        return 2
    expected = [(folder / port["reference"]["file"]).read_bytes() for port in outputs[name]]
    faults, given = [], [Path(file).read_bytes() for file in files]
    for data in expected[len(files) - 1 : -1]:  # one file holds them all
        given[-1:] = [given[-1][: len(data)], given[-1][len(data) :]]
    for port, wanted, got in zip(outputs[name], expected, given, strict=True):
        faults.append(fault(port, wanted, got))
        print(f"{port['name']}: {f'FAIL, {faults[-1]}' if faults[-1] else 'PASS'}")
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
