"""A language model for llama.cpp, which builds the model and keeps its cache by itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from opquant.backend import QuantizationError
from opquant.language import ExplicitCache, LoweredDecoder, QuantizedDecoder, Runner
from opquant.targets.gguf import blocks
from opquant.targets.gguf.matching import Matrix
from opquant.targets.gguf.template import Template

_NEEDS_TEMPLATE = (
    "The target gguf needs template=, the model's float GGUF file. Make it with llama.cpp's convert_hf_to_gguf.py."
)


@dataclass(frozen=True)
class GgufLanguage(ExplicitCache):
    """The language-model part for GGUF.

    Attributes:
        template: the path of the model's float GGUF file. A model that was saved and loaded takes it in `lower`.
        rearranged: the layers whose weights the template holds with no block whole, and which so stay in float.
    """

    SCHEME, OPTIONS, TIED_BITS = "q4_0", ("template",), tuple(blocks.TYPES)
    SPARE_BITS, TIED_SPARE_BITS = 0.25, 0.0  # for about the size of llama.cpp's Q4_0, which widens only the head

    template: Any = None
    rearranged: tuple[str, ...] = ()

    @classmethod
    def check_options(cls, config: Any, options: Mapping[str, Any]) -> None:
        if config.is_encoder_decoder:
            raise QuantizationError("The target gguf takes decoders of text only. Choose 'xnnpack' for this model.")
        if options.get("template") is None:
            raise QuantizationError(_NEEDS_TEMPLATE)

    def with_options(self, modules: Mapping[str, nn.Module], options: Mapping[str, Any]) -> Self:
        from transformers.pytorch_utils import Conv1D  # a linear layer that holds its weight transposed

        weights, vectors, seen = dict[str, Matrix](), dict[str, Tensor](), set[int]()
        for path, module in modules.items():
            own = dict(module.named_parameters(recurse=False))
            weight = own.get("weight")
            if weight is not None and weight.dim() == 2 and id(weight) not in seen:
                seen.add(id(weight))
                rows = weight.detach().T if isinstance(module, Conv1D) else weight.detach()
                if not rows.shape[1] % blocks.SIZE:
                    weights[path] = Matrix(len(rows), rows.shape[1], lambda at, rows=rows: rows[at].float().cpu())  # type: ignore[misc]
            if weight is not None and weight.dim() <= 2:
                vectors |= {f"{path}.{name}": vector for name, vector in own.items() if vector.dim() == 1}
        single = [path for path, weight in weights.items() if weight.height == 1]  # a template has those as vectors
        others = {path: weight for path, weight in weights.items() if path not in single}
        rearranged = single + Template(options["template"]).rearranged(others, vectors)
        return replace(self, template=options["template"], rearranged=tuple(rearranged))

    def overrides(self) -> Mapping[Any, str | None]:
        return dict.fromkeys(self.rearranged)

    def lower(self, decoder: QuantizedDecoder, options: dict[str, Any]) -> LoweredDecoder:
        if (template := options.pop("template", self.template)) is None:
            raise QuantizationError(_NEEDS_TEMPLATE)
        example = self.batch(decoder.example)
        program = decoder.compile(decoder.module, example, template=template, original=decoder.original, **options)
        note = "The verdict is from the file's weights in torch. llama.cpp also rounds the activations, to 8 bits."
        runner = Runner(("llama-cli", "--model", "{file}"), (note,))
        return LoweredDecoder(program, self.sessions(program.graph, decoder.example), runner)
