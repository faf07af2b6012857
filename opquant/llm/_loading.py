"""Opening a saved generative model: a folder, or a program's file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opquant.api import result as results
from opquant.core.errors import QuantizationError
from opquant.core.files import expanded
from opquant.core.turns import taking_turns
from opquant.export import folder as folders
from opquant.language import Interface, SavedDecoder, Session, Source
from opquant.llm import _interface, _saving, _source
from opquant.llm._generation import FloatModel, Generating
from opquant.llm._model import LanguageModel
from opquant.llm._reference import Reference
from opquant.rules import OpQuantRule
from opquant.runtimes import LoadedFile
from opquant.targets import BUILT_IN_LANGUAGES, Target, get_target, language_of


class _Loaded(Generating):
    def __init__(self, saved: SavedDecoder) -> None:
        super().__init__(saved.interface)
        self._sessions = saved.sessions

    def _session(self, source: Source = ()) -> Session:
        return self._sessions(source)


def is_saved(path: str | os.PathLike[str]) -> bool:
    """Tell whether a path names what `load` takes. A `.pte` file is known by a method that its runners read."""
    if (expanded(path) / folders.MANIFEST).is_file():
        return results.LANGUAGE in folders.read(path, with_tensors=False)[0]
    if _source.is_gguf(path):
        return True
    return Path(path).suffix.lower() == ".pte" and "get_vocab_size" in LoadedFile.read(path).names


@taking_turns()
def load(path: str | os.PathLike[str], *, target: str | Target | None = None, rules: Iterable[OpQuantRule] = ()) -> Any:
    """Load the `LanguageModel` in a folder that its `save` wrote, or a program's file.

    A file has the `generate`, `logits` and `context` of its program. A backend that is not built in must be named as
    the `target`, and `rules` of your own must be passed again. For a folder, `target` may be a related chip. A
    `.gguf` file is unpacked and run by transformers, which knows fewer architectures than llama.cpp.
    """
    chip = None if target is None else get_target(target)
    if expanded(path).is_dir():
        return LanguageModel(_saving.load(path, chip, rules))
    if _source.is_gguf(path):
        model = _source.model_of(path)
        context, tokens = _interface.context_of(model.config, None), _interface.tokens_of(model, None)
        return FloatModel(Reference(model, Interface(context, _interface.vocabulary_of(model), tokens)), None)
    for language in BUILT_IN_LANGUAGES if chip is None else [language_of(chip)]:
        if (saved := language.load(path)) is not None:
            return _Loaded(saved)
    raise QuantizationError(
        f"{path} holds no language model that {'a built-in' if target is None else 'this'} target can load. "
        "Write one with opquant.llm."
    )
