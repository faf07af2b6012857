"""Choosing each next token from its logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opquant.core.errors import require_number
from opquant.language import Interface, Session


@dataclass(frozen=True)
class Sampling:
    """How to draw a token. A `temperature` of 0 takes the most likely one.

    Any other divides the logits. The draw is then from the `top_k` most likely tokens, and of those from the fewest
    whose probabilities sum to `top_p`.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, 0, 100)
        require_number("top_k", 1 if self.top_k is None else self.top_k, 1, 2**31, whole=True)
        require_number("top_p", self.top_p, 0, 1)

    def draw(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return a token for each row of `logits`, which has two axes."""
        if not self.temperature:
            return logits.argmax(1)
        logits = (logits - logits.amax(1, keepdim=True)).double() / self.temperature
        if self.top_k is None and self.top_p == 1:
            return torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
        logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        shares = logits.softmax(1)
        shares[:, 1:] *= shares.cumsum(1)[:, :-1] < self.top_p
        return tokens.gather(1, torch.multinomial(shares, 1, generator=generator))[:, 0]


def continuation(
    feed: Session,
    interface: Interface,
    ids: Tensor,
    sampling: Sampling,
    generator: torch.Generator | None,
    most: int,
    fewest: int = 0,
) -> Tensor:
    """Return from `fewest` to `most` tokens that follow the prompt `ids`, as (1, m). The context may hold fewer.

    The model's forced tokens follow a prompt that is only its start token.
    """
    tokens, new = interface.tokens, list[int]()
    forced = tokens.forced if ids.tolist() == [[tokens.start_id]] else ()
    never = [*tokens.suppressed, *([interface.images.token_id] if interface.images else [])]
    for step in range(min(most, interface.context - ids.shape[1])):
        logits = feed(ids)[0].clone()
        banned = [*never, *(tokens.suppressed_first if step == len(forced) else ())]
        banned += tokens.end_ids if step < fewest else ()
        logits[:, [id for id in banned if id < interface.vocabulary]] = -math.inf
        token = forced[step] if step < len(forced) else None
        new.append(int(sampling.draw(logits, generator)) if token is None else token)
        if new[-1] in tokens.end_ids and token is None:
            break
        ids = torch.tensor([new[-1:]])
    return torch.tensor([new], dtype=torch.long)
