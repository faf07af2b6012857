"""A quantized generative model, before it is lowered."""

import math
import os
from functools import cached_property
from typing import Any

from opquant.analysis.running import TIME_LIMIT
from opquant.api.lowering import EXAMPLE, compiled, reported
from opquant.api.result import state_of
from opquant.core.devices import on_cpu
from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import require_number
from opquant.core.turns import taking_turns
from opquant.language import QuantizedDecoder, Session, Sessions, Source
from opquant.llm import _saving, _verdict
from opquant.llm._generation import Generating
from opquant.llm._program import LanguageProgram
from opquant.report import Report
from opquant.targets import Target, get_target


class LanguageModel(Generating):
    """A quantized language model. Its `generate` and `logits` run the converted graph with its cache, in torch."""

    _IS_PROGRAM = False

    def __init__(self, parts: _saving.Parts) -> None:
        super().__init__(parts.backend.shape, parts.processor)
        self.report: Report = parts.result.report
        self.diagnostics: list[Diagnostic] = parts.result.diagnostics
        self._parts = parts

    def lower(
        self,
        *,
        target: str | Target | None = None,
        time_limit: float = TIME_LIMIT,
        strict: bool | None = None,
        external_data: bool = False,
        **options: Any,
    ) -> LanguageProgram:
        """Compile and verify the model. The options are those of `opquant.lower`, and of the target's `language`.

        `target` may name another chip of the model's family. `program.report` judges the program against the float
        model, through cached steps on the held-out text, for at most `time_limit` seconds. A loaded model has no such
        text, so its program is only compared with its graph.

        `external_data=True` allows a second file for the weights. No built-in target needs one: even a tied table is
        stored once in the program's own file.
        """
        require_number("time_limit", time_limit, 0, math.inf)
        result, own, backend, _, example, _ = self._parts
        chip = own if target is None else _saving.sibling(own, get_target(target))

        def compile(module: Any, example: Any = None, **settings: Any) -> Any:
            return compiled(module, example, chip, EXAMPLE, **settings)[0]

        with taking_turns():
            size, original = result.report.quantized_bytes, state_of(result).graph
            decoder = QuantizedDecoder(on_cpu(result.module), size, original, example, compile)
            program, sessions, runner = backend.lower(decoder, options)
            program = _verdict.judged(program, sessions, self._parts._replace(target=chip), time_limit)
        program = reported(program, self.report, result.recipe.strict if strict is None else strict)
        return LanguageProgram(program, sessions, self.interface, self.processor, runner)

    @taking_turns()
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its tokenizer to a folder, for `opquant.llm.load`.

        An earlier model there is replaced in one step. The folder holds no calibration sample and no local path.
        """
        _saving.save(folder, self._parts)

    @cached_property
    def _sessions(self) -> Sessions:
        return self._parts.backend.sessions(on_cpu(self._parts.result.module), self._parts.example)

    def _session(self, source: Source = ()) -> Session:
        return self._sessions(source)


def parts_of(model: LanguageModel) -> _saving.Parts:
    """Return what the model is made of."""
    return model._parts
