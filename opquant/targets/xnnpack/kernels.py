"""ExecuTorch's own kernels for language models."""

import warnings
from typing import Any

import torch
from torch import Tensor

from opquant.backend import edge
from opquant.language import mixing
from opquant.runtimes import register_kernels

# With this beta, and values that are divided by it, the delta rule removes nothing that float32 could show from its
# state. That makes it Mamba's recurrence, for which ExecuTorch has no kernel.
_VANISHING = 2.0**-48


def llm_ops() -> Any:
    """Register the kernels for fused attention and the cache's update, and return the namespace of those ops."""
    with warnings.catch_warnings(action="ignore"), edge.keeping_logging():
        import executorch.extension.llm.custom_ops.custom_ops
        import executorch.kernels.quantized  # noqa: F401
    return torch.ops.llama


def register_for(buffer: bytes) -> None:
    """Register ExecuTorch's kernels that the file `buffer` may call, which a child lacks unless it is forked."""
    register_kernels()
    if b"llama::" in buffer:
        llm_ops()


def per_token(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize each vector along the last axis to 8 bits, and return the codes, zero points and scales."""
    ops = torch.ops.quantized_decomposed
    scales, zeros = ops.choose_qparams_per_token_asymmetric.default(rows, torch.int8)
    codes = ops.quantize_per_token.default(rows, scales, zeros, -128, 127, torch.int8)
    return codes, zeros.to(torch.int8), scales.float()


def in_float(parts: list[Tensor]) -> Tensor:
    """Return the values of a list of one float tensor, or of the three tensors that `per_token` returns."""
    return parts[0].float() if len(parts) == 1 else (parts[0].float() - parts[1]) * parts[2]


def cached_attention(
    query: list[Tensor], keys: list[Tensor], values: list[Tensor], start: int, mask: Tensor | None, scale: float
) -> Tensor:
    """Compute attention over cached keys and values. It is causal unless there is a `mask`.

    Each operand is a list as `in_float` takes it. Under export this calls the fused op. Otherwise torch computes it, so
    that a program is verified against another kernel.
    """
    operands, is_float = (query, keys, values), len(query) == 1
    if torch.compiler.is_exporting():
        fused = llm_ops().custom_sdpa if is_float else llm_ops().custom_quantized_sdpa
        grids = (part for _, *grid in operands for part in grid)
        return fused.default(query[0], keys[0], values[0], start, mask, 0.0, mask is None, scale, *grids).float()
    q, k, v = (in_float(parts).transpose(1, 2) for parts in operands)
    if mask is None:
        mask = torch.ones(query[0].shape[1], keys[0].shape[1], dtype=torch.bool).tril(start)
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)
    return attended.transpose(1, 2).contiguous()


def scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the results and the last state of `mixing.scan`. Under export this calls the gated delta rule's kernel."""
    if not torch.compiler.is_exporting():
        return mixing.scan(query, key, value, decay, beta, state)[:2]
    if beta is None:
        value, beta = value / _VANISHING, torch.full_like(decay[..., :1], _VANISHING)
    operands = query, key, value, decay.squeeze(3), beta.squeeze(3), state
    return llm_ops().gated_delta_rule.default(*(operand.contiguous() for operand in operands))
