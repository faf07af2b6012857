"""A compiled language model, fresh from lowering or from its file."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError
from opquant.core.files import read_bytes
from opquant.llm import _xnnpack
from opquant.llm._backend import Session
from opquant.llm._generation import Generating
from opquant.report import Report
from opquant.runtimes import Fallback
from opquant.targets.xnnpack.kernels import SavedProgram

_MOST_BYTES = 2**36
_NEEDED = {"forward", "get_max_seq_len", "get_max_context_len", "get_vocab_size", "enable_dynamic_shape"}


class LanguageProgram(Generating):
    """A compiled language model, which runs on ExecuTorch's runtime or, for HTP, on the simulator.

    `program` is what `opquant.lower` returned.
    """

    def __init__(
        self, program: Any, sessions: Callable[[], Session], context: int, vocabulary: int, end_ids: tuple[int, ...]
    ) -> None:
        super().__init__(context, vocabulary, end_ids)
        self.program, self._sessions = program, sessions

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return self.program.diagnostics

    @property
    def report(self) -> Report:
        """The model's report, with the program's figures against the float model."""
        return self.program.report

    @property
    def fallbacks(self) -> list[Fallback]:
        return self.program.fallbacks

    @property
    def delegates(self) -> int:
        return self.program.delegates

    @property
    def costs(self) -> Mapping[str, int]:
        return getattr(self.program, "costs", {})

    @property
    def methods(self) -> dict[str, Any]:
        return self.program.methods

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.pte` file, atomically."""
        self.program.save(path)

    def _session(self) -> Session:
        return self._sessions()


class _Loaded(Generating):
    def __init__(self, program: SavedProgram) -> None:
        def constant(name: str) -> Any:
            return program.run(name)[0]

        ends = tuple(program.run("get_eos_ids")) if "get_eos_ids" in program.names else ()
        super().__init__(constant("get_max_context_len"), constant("get_vocab_size"), ends)
        self._run, self._longest = functools.partial(program.run, "forward"), constant("get_max_seq_len")

    def _session(self) -> Session:
        return _xnnpack.session(lambda *inputs: self._run(*inputs)[0].view(1, 1, -1), self._longest)


def is_program(path: str | os.PathLike[str]) -> bool:
    """Tell whether a path names a `.pte` file that holds a language model, for either backend."""
    if Path(path).suffix.lower() != ".pte":
        return False
    return "get_vocab_size" in SavedProgram(read_bytes(path, _MOST_BYTES), str(path)).names


def load(path: str | os.PathLike[str]) -> Generating:
    """Load a saved language model for XNNPACK. It has the `generate`, `logits` and `context` of its program."""
    program = SavedProgram(read_bytes(path, _MOST_BYTES), str(path))
    if not program.names >= _NEEDED:
        is_htp = "kv_forward" in program.names
        raise QuantizationError(
            f"{path} is for HTP, and the simulator cannot load weights that methods share. Run it on a device, or "
            "generate from the program that lower returns."
            if is_htp
            else f"{path} holds no language model: it lacks {', '.join(sorted(_NEEDED - program.names))}. "
            "Write one with opquant.llm."
        )
    return _Loaded(program)
