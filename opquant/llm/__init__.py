"""From a Hugging Face language model to a compiled program that generates text."""

from opquant.llm._model import LanguageModel, quantize
from opquant.llm._program import LanguageProgram, load

__all__ = ["LanguageModel", "LanguageProgram", "load", "quantize"]
