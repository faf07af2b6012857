"""Running a saved `.pte` file for XNNPACK on ExecuTorch's runtime."""

import functools
from typing import Any

from opquant.runtimes import LoadedFile, PteFile, Worker, checked_inputs, shapes_of
from opquant.targets.xnnpack.kernels import llm_ops


class XnnpackFile:
    """The `ProgramFile` for XNNPACK. The runtime lives in a child process, since its kernels abort on a bad index."""

    def __init__(self, file: PteFile) -> None:
        llm_ops()
        file.require_kernels()
        self.backend, self.input_shapes = "xnnpack", shapes_of(file.inputs)
        self._file = file
        self._worker = Worker(functools.partial(_loaded, file.buffer), file.origin)

    def run(self, *flat_inputs: Any) -> list[Any]:
        """Return the model's flat outputs."""
        inputs = checked_inputs(flat_inputs, self._file.inputs, self._file.origin)
        return self._file.results(self._worker.call("run", self._file.plan.name, *inputs))


def _loaded(buffer: bytes) -> LoadedFile:
    llm_ops()  # a child that is not forked has no kernels yet
    return LoadedFile(buffer, "it")
