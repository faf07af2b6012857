"""The ways in which a decoder's layers mix tokens, computed over a whole text.

Those that ATen has no operator for are operators of the `opquant` namespace. So each stays one node through
quantization, and a backend can then give it a cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

__all__ = [
    "bias_at",
    "distances",
    "empty_state",
    "general_attention",
    "grouped_product",
    "preceded",
    "recurrence",
    "scan",
    "visible",
    "weights_of",
]


def visible(queries: Tensor, keys: Tensor, window: int | None, ahead: Tensor | None = None) -> Tensor:
    """Return a mask of the `keys` that each of the `queries` attends to. Both arguments hold positions.

    `ahead` has the number of later tokens that each query sees.
    """
    # Only booleans have the size of the mask, which a program plans for a prompt as long as the context.
    is_past = keys[None, :] <= (queries if ahead is None else queries + ahead)[:, None]
    return is_past if window is None else is_past & (keys[None, :] > queries[:, None] - window)


def distances(queries: Tensor, keys: Tensor, most: int) -> Tensor:
    """Return how far each of the `keys` lies before each of the `queries`, from 0 to `most`."""
    return (queries[:, None] - keys[None, :]).clamp(0, most)


def bias_at(table: Tensor, distances: Tensor) -> Tensor:
    """Return the position bias as (1, heads, queries, keys), from a `table` with a row for each distance."""
    return nn.functional.embedding(distances, table).permute(2, 0, 1)[None]


def grouped_product(rows: Tensor, cache: Tensor) -> Tensor:
    """Multiply each head of `rows` with the head of `cache` that it shares with its neighbours.

    The heads that share one form the rows of one matrix, so the cache is not repeated.
    """
    grouped = rows.reshape(1, cache.shape[1], -1, rows.shape[3])
    return (grouped @ cache).reshape(1, rows.shape[1], rows.shape[2], cache.shape[3])


def weights_of(scores: Tensor, mask: Tensor | None, cap: float | None, sinks: Tensor | None) -> Tensor:
    """Return the attention weights for `scores` of the shape (1, heads, queries, keys). The `mask` is added."""
    scores = scores if cap is None else (scores / cap).tanh() * cap
    scores = scores if mask is None else scores + mask
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype).view(1, -1, 1, 1).expand(1, -1, scores.shape[2], 1)
    return torch.cat([scores, column], 3).softmax(-1)[..., :-1]


def scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run a linear recurrence, and return its results, its last state, and each state element's greatest magnitude.

    The operands have the shape (1, heads, length, width), and `decay` and `beta` may have a width of 1. Each token
    multiplies the state by its `decay`, adds the outer product of its key and value, and reads the state with its
    query. That is Mamba. With `beta` it is the gated delta rule, in which a value replaces that share of what the
    state holds for its key.
    """
    results, reach = [], state.detach().abs()
    for place in range(query.shape[2]):
        own_query, own_key, own_value, own_decay = (
            part[:, :, place, None].float() for part in (query, key, value, decay)
        )
        state = state * own_decay.mT
        if beta is not None:
            own_value = (own_value - own_key @ state) * beta[:, :, place, None]
        state = state.addcmul(own_key.mT, own_value)
        results.append(own_query @ state)
        reach = reach.maximum(state.detach().abs())
    return torch.cat(results, 2).to(value.dtype), state, reach


def empty_state(key: Tensor, value: Tensor) -> Tensor:
    """Return the state of a recurrence before its first token."""
    return torch.zeros(1, key.shape[1], key.shape[3], value.shape[3], device=value.device)


def _operator(fake: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Return a decorator that registers a function as an operator, whose gradient comes from running it again."""

    def register(function: Callable[..., Tensor]) -> Any:
        def keep(ctx: Any, inputs: Any, output: Tensor) -> None:
            ctx.inputs = inputs

        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            given = list(zip(ctx.inputs, ctx.needs_input_grad, strict=True))
            inputs = [operand.detach().requires_grad_() if is_needed else operand for operand, is_needed in given]
            wanted = [operand for operand, (_, is_needed) in zip(inputs, given, strict=True) if is_needed]
            with torch.enable_grad():
                gradients = iter(torch.autograd.grad(function(*inputs), wanted, gradient))
            return tuple(next(gradients) if is_needed else None for _, is_needed in given)

        operator = torch.library.custom_op(f"opquant::{function.__name__}", function, mutates_args=())
        operator.register_fake(fake)
        operator.register_autograd(backward, setup_context=keep)
        return getattr(torch.ops.opquant, function.__name__).default

    return register


def _like_values(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(*query.shape[:3], value.shape[3])


@_operator(_like_values)
def general_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_seen: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
    biases: Tensor | None,
) -> Tensor:
    """Compute self-attention with capped scores, sinks or a table of position `biases`, as `Attention` describes."""
    mask, places = torch.where(is_seen, 0.0, -torch.inf), torch.arange(query.shape[2], device=query.device)
    mask = mask if biases is None else mask + bias_at(biases, distances(places, places, len(biases) - 1))
    weights = weights_of(grouped_product(query * scale, key.mT).float(), mask, cap, sinks)
    return grouped_product(weights.to(value.dtype), value)


@_operator(lambda rows, count: rows.new_empty(1, count + rows.shape[1], rows.shape[2]))
def preceded(rows: Tensor, count: int) -> Tensor:
    """Put the `count` rows that came before `rows` in front of them. At the start of a text, those are zeros."""
    return nn.functional.pad(rows, (0, 0, count, 0)).contiguous()


@_operator(_like_values)
def recurrence(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
    """Return the results of `scan` from the start of a text."""
    return scan(query, key, value, decay, beta, empty_state(key, value))[0]
