"""Turning lines of text into tokens of one length."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from opquant.core.errors import QuantizationError

Lines = Sequence[str] | Sequence[tuple[str, ...]]

_USUAL_LENGTH = 128  # tokens


class Tokenizing:
    """The `tokenizer` of the `model` called `name`, which pads with `pad_id`.

    A sentence-transformers model may take fewer tokens than its encoder, which is its `limit`. It may also put a
    `prompt` before each text, and turn that into lower case.
    """

    def __init__(
        self, name: str, tokenizer: Any, model: Any, limit: int | None = None, prompt: str = "", lowers: bool = False
    ) -> None:
        self._name, self.tokenizer, self.prompt, self.lowers = name, tokenizer, prompt, lowers
        config = model.config.get_text_config()
        # RoBERTa's positions begin after its padding id.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        unused = getattr(table, "padding_idx", None)
        positions = (getattr(config, "max_position_embeddings", None) or 2**31) - (0 if unused is None else unused + 1)
        self._most: int = min(limit or tokenizer.model_max_length, positions)
        self.pad_id = _pad_id(tokenizer, config)
        self._own_pad_token = tokenizer.pad_token
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(self.pad_id)
        if getattr(config, "pad_token_id", None) is None:  # a classifier on a causal model finds the last token by it
            config.pad_token_id = self.pad_id

    def __call__(self, lines: Lines, length: int | None) -> Mapping[str, Any]:
        """Return the tensors for texts or pairs. A longer text becomes several rows, and a longer pair is cut."""
        are_pairs = not isinstance(lines[0], str)
        least = self.tokenizer.num_special_tokens_to_add(are_pairs) + 1 + are_pairs
        if length is not None and not least <= length <= self._most:
            raise QuantizationError(
                f"{self._name} takes {least} to {self._most} tokens, not {length}. Change --length."
            )
        return self.tokenizer(
            [self._prepared(line) for line in lines],
            max_length=length or min(self._most, _USUAL_LENGTH),
            padding="max_length",
            truncation=True,
            return_overflowing_tokens=not are_pairs and self.tokenizer.is_fast,  # the others return no further rows
            return_tensors="pt",
        )

    def for_an_app(self, length: int) -> Any:
        """Return a copy of the tokenizer whose tokenizer.json pads and cuts to `length` by itself."""
        own = copy.deepcopy(self.tokenizer)
        if own.is_fast:
            padding = {"pad_id": self.pad_id, "pad_type_id": own.pad_token_type_id, "pad_token": own.pad_token}
            own.backend_tokenizer.enable_padding(direction=own.padding_side, length=length, **padding)
            own.backend_tokenizer.enable_truncation(length, direction=own.truncation_side)
        own.pad_token = self._own_pad_token  # a plain token that was saved as a special one would split words
        return own

    def _prepared(self, line: str | tuple[str, ...]) -> str | tuple[str, ...]:
        first, *rest = (line,) if isinstance(line, str) else line
        texts = tuple(text.lower() if self.lowers else text for text in (self.prompt + first, *rest))
        return texts if rest else texts[0]


def _pad_id(tokenizer: Any, config: Any) -> int:
    """Return the id to pad with. The mask hides it, so without a special token the vocabulary's last one will do."""
    known = min(len(tokenizer), getattr(config, "vocab_size", None) or len(tokenizer))
    own = getattr(config, "pad_token_id", None), tokenizer.eos_token_id, tokenizer.unk_token_id
    if tokenizer.pad_token_id is not None:
        return int(tokenizer.pad_token_id)
    return next((id for id in own if isinstance(id, int) and 0 <= id < known), known - 1)
