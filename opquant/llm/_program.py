"""A compiled language model, fresh from lowering or from its file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError
from opquant.language import SavedDecoder, Session, Sessions
from opquant.llm._generation import Generating
from opquant.report import Report
from opquant.runtimes import Fallback, LoadedFile, Profile
from opquant.runtimes.program import costs_of
from opquant.targets import BUILT_IN_LANGUAGES, Target, get_target, language_of


class LanguageProgram(Generating):
    """A compiled language model, which runs on its backend's runtime or simulator.

    `program` is what `opquant.lower` returned.
    """

    def __init__(
        self, program: Any, sessions: Sessions, context: int, vocabulary: int, end_ids: tuple[int, ...]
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

    def _session(self) -> Session:
        return self._sessions()


class _Loaded(Generating):
    def __init__(self, saved: SavedDecoder) -> None:
        super().__init__(saved.context, saved.vocabulary, saved.end_ids)
        self._sessions = saved.sessions

    def _session(self) -> Session:
        return self._sessions()


def is_program(path: str | os.PathLike[str]) -> bool:
    """Tell whether a path names a `.pte` file that holds a language model, by the method that its runners read."""
    return Path(path).suffix.lower() == ".pte" and "get_vocab_size" in LoadedFile.read(path).names


def load(path: str | os.PathLike[str], *, target: str | Target | None = None) -> Generating:
    """Load a saved language model. It has the `generate`, `logits` and `context` of its program.

    A file of a backend that is not built in needs its `target`.
    """
    for language in BUILT_IN_LANGUAGES if target is None else [language_of(get_target(target))]:
        if (saved := language.load(path)) is not None:
            return _Loaded(saved)
    raise QuantizationError(
        f"{path} holds no language model that {'a built-in' if target is None else 'this'} target can load. "
        "Write one with opquant.llm."
    )
