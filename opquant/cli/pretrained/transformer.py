"""A model of transformers: the whole, one tower, the encoder, or the encoder with its pooling."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opquant.analysis.compare import tensors_of
from opquant.cli.notes import tell
from opquant.cli.pretrained import sentences, towers
from opquant.cli.pretrained.base import KINDS, Batch, Choice, Pretrained, library, require_no_tower, unknown
from opquant.cli.pretrained.clips import Extracting
from opquant.cli.pretrained.lines import Tokenizing
from opquant.core.errors import QuantizationError
from opquant.llm import _hub
from opquant.llm._source import require_all_weights, tokenizer_of


class Transformer(Pretrained):
    """The part of the model `name` that `choice` picks.

    `whole` is the model of transformers, and `source` the name or folder of its files. `pipeline` is what the files of
    sentence-transformers say, if the model has those.
    """

    def __init__(self, name: str, choice: Choice) -> None:
        self.pipeline = sentences.pipeline_of(name)
        self.source = self.pipeline.encoder if self.pipeline else name
        whole, missing = _loaded(self.source, is_embedder=self.pipeline is not None)
        self.whole = whole
        model, first = whole, [whole.main_input_name]
        if towers.of(whole):
            model = towers.chosen(name, whole, choice)
            first = [names[0] for names in model.inputs.values()]
        else:
            require_no_tower(name, choice)
            if _needs_decoder_inputs(whole):
                tell(f"{name} is an encoder-decoder, so only its encoder is taken. `opquant llm` writes both halves")
                model = whole.get_encoder()
            model.config.use_cache = False
            if self.pipeline and choice.pools:
                self.pipeline.attach(model, self.tokenizing.tokenizer.padding_side == "right")
            model.register_forward_hook(_only_tensors)
        super().__init__(name, model, [KINDS.get(input, input) for input in first])
        if missing and not self._runs_without(missing):
            require_all_weights(self.source, whole, {"missing_keys": missing})

    @torch.no_grad()
    def _runs_without(self, missing: set[str]) -> bool:
        """Tell whether the outputs do not depend on these weights, as on those that only training reads.

        They stay NaN, so that no later use of one can go unnoticed.
        """
        weights = dict(self.whole.named_parameters(remove_duplicate=False))
        if not missing <= weights.keys():
            return False
        for name in missing:
            weights[name].fill_(torch.nan)
        try:
            outputs = self.model(**self.blank())
        except (RuntimeError, ValueError):  # which includes a processor that cannot be loaded
            return False
        return not any(output.isnan().any() for output in tensors_of(outputs))

    @property
    def input_names(self) -> list[str]:
        if isinstance(self.model, towers.Towers):
            return [name for names in self.model.inputs.values() for name in names]
        return super().input_names

    def from_image(self, image: Any) -> Batch:
        return self.accepted(self.image_processor(image, return_tensors="pt"))

    @functools.cached_property
    def tokenizing(self) -> Tokenizing:
        settings = self.pipeline.text_settings if self.pipeline else {}
        return Tokenizing(self.source, tokenizer_of(self.source), self.whole, **settings)

    @functools.cached_property
    def extracting(self) -> Extracting:
        return Extracting(self.source, self._processor("AutoFeatureExtractor", "feature extractor"))

    @functools.cached_property
    def image_processor(self) -> Any:
        """The processor of transformers for the model's images."""
        return self._processor("AutoImageProcessor", "image processor")

    def _processor(self, loader: str, description: str) -> Any:
        try:
            return _from_pretrained(getattr(library("transformers"), loader), self.source)
        except (ImportError, OSError, ValueError) as error:
            reason = _hub.explained(error, "Save it beside the model, or pass the inputs as tensors.")
            raise QuantizationError(f"The {description} of {self.source} cannot be loaded: {reason}") from error


def _from_pretrained(loader: Any, source: str, **options: Any) -> Any:
    name, revision = _hub.place_of(source)
    return loader.from_pretrained(name, revision=revision or "main", trust_remote_code=False, **options)


def _loaded(source: str, is_embedder: bool) -> tuple[Any, set[str]]:
    """Return a model of the class that the config names, and the names of the weights that its checkpoint lacks.

    Of an embedder only the encoder was saved, whatever its config says.
    """
    transformers = library("transformers")
    try:
        config = _from_pretrained(transformers.AutoConfig, source)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        if is_embedder:
            has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
            kind = transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel
        model, loading = _from_pretrained(kind, source, dtype=torch.float32, output_loading_info=True)
    except Exception as error:  # transformers and the readers of its files raise all kinds
        raise unknown(source, error) from error
    missing = set(loading["missing_keys"])
    if is_embedder and (unused := {key for key in missing if key.startswith("pooler.")}):
        model.pooler, missing = None, missing - unused
    return model, missing


def _needs_decoder_inputs(model: Any) -> bool:
    """Tell whether the model is an encoder-decoder that takes its decoder's tokens. A classifier makes its own."""
    takes_them = "decoder_input_ids" in inspect.signature(model.forward).parameters
    return takes_them and (model.can_generate() or model.base_model is model)


def _only_tensors(model: Any, inputs: Any, outputs: Any) -> Any:
    """Reduce a mapping of outputs to a plain dict of its tensors, so that a saved graph opens without transformers."""
    return (
        {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        if isinstance(outputs, Mapping)
        else outputs
    )
