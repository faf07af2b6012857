"""What a backend tells an app about a program's file: its tensors, what to link, and how to check it on a device."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from opquant.runtimes.saved import Shape

DEVICE_FOLDER = "/data/local/tmp/opquant"  # in which Android lets a shell run programs
CHECKER = "check.py"  # the script in a bundle that compares a runner's raw outputs with the expected ones


@dataclass(frozen=True)
class Slot:
    """One input or output, as a file declares it.

    Attributes:
        index: its place among the graph's tensors. The outputs there are the results, and then the inputs that the
            model writes. It is `None` for a slot that holds no tensor but the fixed `value`.
        shape: has `None` for a size that may be dynamic. `largest` is the shape that the file has room for.
        dim_order: the axes from the outermost in memory to the innermost, or `None` for their own order.
        name: the file's own name for it, if the format has names.
    """

    index: int | None
    dtype: torch.dtype | None = None
    shape: Shape = ()
    largest: tuple[int, ...] | None = None
    dim_order: tuple[int, ...] | None = None
    name: str | None = None
    value: Any = None


class Slots(NamedTuple):
    """A method's inputs and outputs, in the file's order, and whether the file shows that it keeps state."""

    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    keeps_state: bool = False


@dataclass(frozen=True)
class Library:
    """Something that an app must link. `build` says how to get it, and `operators` are those that the file calls."""

    name: str
    kind: Literal["runtime", "backend", "kernels"]
    release: str
    build: str = ""
    operators: tuple[str, ...] = ()


@dataclass(frozen=True)
class Contents:
    """What a file holds and needs.

    Attributes:
        methods: the methods that an app calls with tensors. `None` stands for the graphs' own, in their order.
        constants: what the other methods return, by their names.
        settings: what the app or its firmware must match, such as the chip.
    """

    libraries: Sequence[Library] = ()
    methods: Mapping[str, Slots] | None = None
    constants: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] | None = None


class Stored(NamedTuple):
    """A reference value in its slot's type and layout. A tensor lies in `file`, and an output may be off by `atol`."""

    value: Any
    file: str | None = None
    atol: float = 0.0


class ReferenceCall(NamedTuple):
    """One call of a freshly loaded method, with its inputs and expected outputs in the file's order."""

    method: str
    inputs: Sequence[Stored]
    outputs: Sequence[Stored]

    @property
    def atol(self) -> float:
        """The tolerance for a runner that takes one for all outputs."""
        return max((output.atol for output in self.outputs), default=0.0)

    @property
    def returns_floats(self) -> bool:
        """Whether all outputs are float32. Stock runners compare integers exactly, whatever their tolerance."""
        return all(getattr(output.value, "dtype", None) is torch.float32 for output in self.outputs)


class ReferenceText(NamedTuple):
    """A prompt, and a language model's `answer` of so many `tokens`, each of which is the likeliest."""

    prompt: str
    answer: str
    tokens: int


class DeviceCheck(NamedTuple):
    """Shell `commands` that check the file on a device when run in the bundle's folder, and `notes` on their needs."""

    commands: Sequence[str] = ()
    notes: Sequence[str] = ()


class Packaging:
    """How a lowering's files go into a bundle. `format` names the kind of file, and `suffix` is that of its name.

    With the defaults, a file has the inputs and outputs of its graph, needs no library, and has no check on a device.
    """

    def __init__(self, format: str, suffix: str) -> None:
        self.format, self.suffix = format, suffix

    def contents(self, file: Path) -> Contents:
        """Read the saved program at `file`."""
        return Contents()

    def companions(self, file: Path) -> list[Path]:
        """Return the files and folders that `device_check` may write beside `file`.

        A bundle refuses a file of the user's in such a place before the model is quantized.
        """
        return []

    def device_check(self, file: Path, calls: Sequence[ReferenceCall], text: ReferenceText | None) -> DeviceCheck:
        """Return how to check `file` against the references. Any files that a runner needs are written beside it."""
        return DeviceCheck()


def pushed(*sources: str) -> list[str]:
    """Return the commands that copy files to an emptied `DEVICE_FOLDER`. The shell expands each of the `sources`."""
    emptied = shlex.quote(f"rm -rf {DEVICE_FOLDER} && mkdir -p {DEVICE_FOLDER}")
    return [f"adb shell {emptied}", f"adb push {' '.join(sources)} {DEVICE_FOLDER}"]


def on_device(*words: str) -> str:
    """Return the command that runs these words in `DEVICE_FOLDER`, where they also find their shared libraries."""
    paths = f"LD_LIBRARY_PATH={DEVICE_FOLDER} ADSP_LIBRARY_PATH={DEVICE_FOLDER}"
    return f"adb shell {shlex.quote(f'cd {DEVICE_FOLDER} && {paths} {shlex.join(words)}')}"


def compared(call: ReferenceCall, pattern: str) -> list[str]:
    """Return the commands that fetch and check a call's raw outputs.

    `pattern` has "{}" for an output's place, unless one file holds them all in a row.
    """
    files = list(dict.fromkeys(pattern.format(place) for place, output in enumerate(call.outputs) if output.file))
    fetched = shlex.join(f"{DEVICE_FOLDER}/{file}" for file in files)
    return [f"adb pull {fetched} .", shlex.join(["python", CHECKER, call.method, *files])]
