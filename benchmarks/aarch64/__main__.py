"""Count the instructions of a `.pte` file on an emulated Cortex-A76, and compare its outputs with this machine's."""

import argparse
import pickle
import sys
from pathlib import Path

import torch

from benchmarks.aarch64 import emulator
from benchmarks.aarch64.toolchain import CPU, EmulatorError
from opquant import QuantizationError
from opquant.analysis.metrics import sqnr
from opquant.runtimes import register_kernels
from opquant.runtimes.pte import LoadedFile, PteFile


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.aarch64", description=__doc__)
    parser.add_argument("file", type=Path, help="an XNNPACK .pte file")
    parser.add_argument("inputs", type=Path, help="a tensor or a list of tensors, from torch.save")
    arguments = parser.parse_args()
    try:
        show(arguments.file, read_inputs(arguments.inputs))
    except (EmulatorError, OSError, QuantizationError) as error:
        sys.exit(f"error: {error}")


def read_inputs(path: Path) -> list[torch.Tensor]:
    try:
        saved = torch.load(path, weights_only=True)
    except (EOFError, LookupError, RuntimeError, pickle.UnpicklingError) as error:
        raise EmulatorError(f"{path} does not hold tensors from torch.save.") from error
    return list(saved) if isinstance(saved, list | tuple) else [saved]


def show(path: Path, inputs: list[torch.Tensor]) -> None:
    file = PteFile(path.read_bytes(), str(path))
    run = emulator.run(file.buffer, inputs)
    print(f"{run.instructions:,} instructions on a {CPU}, of which {run.dot_products:,} are dot products")
    register_kernels()
    native = file.results(LoadedFile(file.buffer, file.origin).run(file.plan.name, *inputs))
    for index, (wanted, output) in enumerate(zip(native, run.outputs, strict=True)):
        match = "equal to" if torch.equal(wanted, output) else f"{sqnr(wanted.double(), output.double()):.1f} dB from"
        print(f"output {index}: {output.dtype} {tuple(output.shape)}, {match} this machine's")


if __name__ == "__main__":
    main()
