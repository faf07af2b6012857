"""From a generative model of Hugging Face to a compiled program that writes text: from a prompt, an image or speech."""

from opquant.llm._generation import Generating
from opquant.llm._loading import load
from opquant.llm._model import LanguageModel
from opquant.llm._program import LanguageProgram
from opquant.llm._quantizing import quantize

__all__ = ["Generating", "LanguageModel", "LanguageProgram", "load", "quantize"]
