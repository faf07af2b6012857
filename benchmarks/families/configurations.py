"""Shrinking a configuration of `transformers`, and drawing inputs for its model."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.families.family import Called, Family, noise

Draw = Callable[[], dict[str, Tensor]]

_VOCABULARY, _TOKENS = 200, 16
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "projection_dim", "output_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff"), 64),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), 2),
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": _VOCABULARY,
    "num_queries": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "conv_dim": (16, 16),
    "conv_kernel": (10, 3),
    "conv_stride": (5, 2),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}


def small(kind: str, **changes: Any) -> Any:
    """Return a configuration with one narrow layer. A change that is a function stands for its result."""
    cls = transformers.CONFIG_MAPPING[kind]
    fields = cls.__dataclass_fields__
    settings = {name: value for name, value in _SMALL.items() if name in fields} | changes
    return cls(**{name: value() if callable(value) else value for name, value in settings.items()})


def part(kind: str, **changes: Any) -> Callable[[], Any]:
    """Return a function that makes the small configuration of a backbone or a tower."""
    return lambda: small(kind, **changes)


def shrunk(name: str, changes: dict[str, Any]) -> nn.Module:
    """Build the model class `name` from its small configuration."""
    cls = getattr(transformers, name)
    return cls(small(cls.config_class.model_type, **changes))


def whole(task: str, name: str, outputs: str, *draws: Draw, **changes: Any) -> Family:
    """Return the family of the class `name`, called with keywords. `outputs` lists the entries that it returns."""

    def call(model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        results = model(**inputs, **({"use_cache": False} if hasattr(model.config, "use_cache") else {}))
        return tuple(results[key] for key in outputs.split())

    def inputs() -> tuple[dict[str, Tensor]]:
        return ({key: tensor for draw in draws for key, tensor in draw().items()},)

    return Family(task, lambda: Called(shrunk(name, changes), call), inputs)


def partly(task: str, name: str, call: Callable[..., Any], *shapes: tuple[int, ...], **changes: Any) -> Family:
    """Return the family of that part of a model which goes on a device, where the rest has data-dependent shapes."""
    return Family(task, lambda: Called(shrunk(name, changes), call), noise(*shapes))


def words() -> dict[str, Tensor]:
    """Draw token ids that end in the end token and then in padding."""
    positions, length = torch.arange(_TOKENS)[None], torch.randint(_TOKENS // 2, _TOKENS + 1, ())
    ids = torch.where(positions == length - 1, 2, torch.randint(3, _VOCABULARY, (1, _TOKENS)))
    return {"input_ids": ids * (positions < length), "attention_mask": (positions < length).long()}


def answer() -> dict[str, Tensor]:
    return {"decoder_input_ids": torch.randint(3, _VOCABULARY, (1, 6))}


def boxes() -> dict[str, Tensor]:
    return {"bbox": torch.randint(100, (1, _TOKENS, 2, 2)).sort(2).values.flatten(2)}


def normal(name: str, *shape: int) -> Draw:
    return lambda: {name: torch.randn(1, *shape)}


def pixels(height: int, width: int | None = None, channels: int = 3) -> Draw:
    return normal("pixel_values", channels, height, width or height)
