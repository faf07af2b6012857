"""A compiled generative model."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from opquant.core.diagnostics import Diagnostic
from opquant.language import Interface, Runner, Session, Sessions, Source
from opquant.llm._generation import Generating
from opquant.report import Report
from opquant.runtimes import Fallback, Profile
from opquant.runtimes.program import costs_of


class LanguageProgram(Generating):
    """A compiled language model, which runs on its backend's runtime or simulator.

    `program` is what `opquant.lower` returned.
    """

    def __init__(self, program: Any, sessions: Sessions, interface: Interface, processor: Any, runner: Runner) -> None:
        super().__init__(interface, processor)
        self.program, self._sessions, self._runner = program, sessions, runner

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
        return costs_of(self.program)

    @property
    def methods(self) -> dict[str, Any]:
        return self.program.methods

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time one call and each of its ops, by default on a short prompt. The arguments are those of the file."""
        return self.program.profile(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program's file, atomically."""
        self.program.save(path)

    def runner_command(
        self, path: str | os.PathLike[str], tokenizer: str | os.PathLike[str] = "tokenizer.json"
    ) -> str | None:
        """Return the shell command with which ExecuTorch's own runner drives the file at `path`, if one can."""
        words = (word.format(file=os.fspath(path), tokenizer=os.fspath(tokenizer)) for word in self._runner.command)
        return shlex.join(words) or None

    @property
    def runner_notes(self) -> list[str]:
        """The limits of the stock runner on this file, or the reason why there is no `runner_command`."""
        return list(self._runner.notes)

    def _session(self, source: Source = ()) -> Session:
        return self._sessions(source)
