"""Running a `.pte` file on an emulated Cortex-A76, and counting the instructions of one call."""

import re
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy
import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type, scalar_type_enum
from torch import Tensor

from benchmarks.aarch64.toolchain import EmulatorError, set_up
from opquant.runtimes.pte import PteFile


@dataclass(frozen=True)
class Run:
    """The flat outputs of a program's first call, and the instructions of its second, on one thread.

    `dot_products` is the number of those instructions that are SDOT or UDOT, which XNNPACK's int8 kernels use.
    """

    outputs: list[Tensor]
    instructions: int
    dot_products: int


def run(pte: bytes, inputs: Sequence[Tensor]) -> Run:
    """Run the contents of a `.pte` file on flat `inputs`. The first use sets up the toolchain."""
    file = PteFile(bytes(pte), "The program")
    if isinstance(inputs, Tensor) or not all(isinstance(value, Tensor) for value in inputs):
        raise EmulatorError("The inputs must be a flat list of tensors.")
    if len(inputs) != len(file.inputs):
        raise EmulatorError(f"The program takes {len(file.inputs)} inputs, and got {len(inputs)}.")
    orders = [file.plan.values[index].val.dim_order for index in file.plan.inputs]
    command = set_up().command()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program").write_bytes(file.buffer)
        Path(folder, "inputs").write_bytes(b"".join(map(_packed, inputs, orders)))
        arguments = ["program", file.plan.name, "inputs", "outputs"]
        # The environment is empty, since qemu and the guest's loader both take settings from it.
        done = subprocess.run([*command, *arguments], cwd=folder, env={}, capture_output=True, errors="replace")
        counts = re.search(r"^counts (\d+) (\d+) (\d)$", done.stdout, re.MULTILINE)
        if done.returncode or counts is None:
            raise EmulatorError(f"The program failed on aarch64, with status {done.returncode}:\n{done.stderr[-3000:]}")
        outputs = _unpacked(Path(folder, "outputs").read_bytes())
    instructions, dot_products, has_other_thread = map(int, counts.groups())
    if has_other_thread:
        raise EmulatorError("The program ran on more than one thread, so its count would not be repeatable.")
    return Run(file.results(outputs), instructions, dot_products)


def _packed(tensor: Tensor, order: Sequence[int]) -> bytes:
    """Return a tensor as the runner reads it, with its dimensions stored in the `order` that the program expects."""
    if tensor.dim() != len(order):
        raise EmulatorError(f"An input has the shape {tuple(tensor.shape)}, but must have {len(order)} dimensions.")
    stored = torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype).copy_(tensor.detach())
    numbers = [scalar_type_enum(stored.dtype), stored.dim(), *stored.shape, *stored.stride()]
    return struct.pack(f"<{len(numbers)}q", *numbers) + _memory(stored).tobytes()


def _unpacked(contents: bytes) -> list[Tensor]:
    stream, tensors = BytesIO(contents), []

    def numbers(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", stream.read(8 * count))

    while stream.tell() < len(contents):
        kind, rank = numbers(2)
        tensor = torch.empty_strided(numbers(rank), numbers(rank), dtype=get_scalar_type(ScalarType(kind)))
        stream.readinto(_memory(tensor))
        tensors.append(tensor)
    return tensors


def _memory(tensor: Tensor) -> numpy.ndarray:
    """Return a view of a dense tensor's bytes, in the order in which they are stored."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
