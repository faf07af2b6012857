"""Routing everything that mixes tokens in a copy of a model to the decoder that is running.

transformers lets a configuration name its attention function. For causal convs and linear recurrences it calls a few
functions with fixed names and signatures, which stand in for the kernels of `causal_conv1d`, `fla` and `mamba_ssm`.
The copy's layers get methods that see other functions under those names. transformers itself is not changed.
"""

import functools
import inspect
import math
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from opquant.language.decoder import Calls, Heads
from opquant.llm._source import transformers

_NAME = "opquant"  # of the attention function, among those of transformers
_L2_EPSILON = 1e-6  # as in fla's kernels


def reroute(decoder: Any) -> None:
    """Make the attention, the causal convs and the recurrences of `decoder` call `Calls.current`."""
    transformers().AttentionInterface.register(_NAME, _attention)
    for module in decoder.modules():
        if isinstance(getattr(module, "config", None), transformers().PreTrainedConfig):
            module.config._attn_implementation_internal = _NAME
        for name, method in vars(type(module)).items():
            if inspect.isfunction(method) and (rerouted := _rerouted(inspect.unwrap(method))):
                setattr(module, name, types.MethodType(rerouted, module))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float | None = None, **settings: Any
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    heads = Heads(query, key, value, scale, *map(settings.get, ("softcap", "s_aux", "position_bias")))
    return Calls.current().attend(heads).transpose(1, 2).contiguous(), None


def _causal_conv(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Compute a depthwise causal conv on (1, channels, length) as a sum over its few taps."""
    taps, length = weight.shape[1], hidden_states.shape[2]
    rows = hidden_states.transpose(1, 2)
    rows = Calls.current().precede(rows, (taps - 1) * dilation) if taps > 1 else rows
    terms = [rows[:, tap * dilation : tap * dilation + length] * weight[:, tap] for tap in range(taps)]
    result = functools.reduce(Tensor.add, terms if bias is None else [*terms, bias])
    return (transformers().activations.ACT2FN[activation](result) if activation else result).transpose(1, 2)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    """Compute the gated delta rule on (1, length, heads, width). `g` is the logarithm of the decay."""
    width = key.shape[3]
    if use_qk_l2norm_in_kernel:
        query, key = (
            functional.rms_norm(rows, [width], eps=_L2_EPSILON / width) * width**-0.5 for rows in (query, key)
        )
    decay = g.exp() if g.dim() == 4 else g.exp()[..., None]
    return _recurrence(query * width**-0.5, key, value, decay, beta[..., None]), None


def _mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    """Compute Mamba-2's scan on (1, length, heads, width). The decay has one value for each head."""
    dt = _time_steps(dt, dt_bias, dt_softplus)
    dt = dt if dt_softplus and tuple(dt_limit) == (0, math.inf) else dt.clamp(*dt_limit)
    result = _recurrence(C, B, hidden_states * dt[..., None], (dt * A).exp()[..., None], None)
    return result if D is None else result + D[..., None] * hidden_states


def _mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Compute Mamba's selective scan on (1, channels, length). Each channel is a head whose values have one element."""
    rows, dt = hidden_states.transpose(1, 2), _time_steps(dt.transpose(1, 2), delta_bias, delta_softplus)
    query, key = (shared.transpose(1, 2)[:, :, None] for shared in (C, B))
    result = _recurrence(query, key, (rows * dt)[..., None], (dt[..., None] * A).exp(), None).squeeze(3)
    result = (result if D is None else result + rows * D).transpose(1, 2)
    return result if z is None else result * functional.silu(z)


def _time_steps(dt: Tensor, bias: Tensor | None, has_softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if has_softplus else dt


def _recurrence(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
    """Run a recurrence on operands that have the tokens before the heads. Heads may share queries and keys."""
    if (group := value.shape[2] // key.shape[2]) > 1:
        query, key = (rows[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for rows in (query, key))
    query, key, value, decay = (rows.transpose(1, 2) for rows in (query, key, value, decay))
    result = Calls.current().recur(query, key, value, decay, None if beta is None else beta.transpose(1, 2))
    return result.transpose(1, 2)


_KERNELS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba_selective_scan": _mamba_scan,
}


@functools.cache
def _rerouted(function: Any) -> Any:
    """Return a twin of `function` that reaches `_KERNELS`, or `None` if neither it nor its helpers call one.

    Its helpers are the functions of its own Python module that it names.
    """
    names = vars(sys.modules[function.__module__]) if function.__module__ in sys.modules else {}
    if not inspect.isfunction(function) or _KERNELS.keys().isdisjoint(names):
        return None
    changed = {}
    for name in names.keys() & function.__code__.co_names:
        helper = _function_in(names[name])
        is_helper = helper not in (None, function) and helper.__module__ == function.__module__
        if replacement := _KERNELS.get(name) or (is_helper and _rerouted(helper)):
            changed[name] = replacement
    if not changed:
        return None
    twin = types.FunctionType(function.__code__, names | changed, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _function_in(named: Any) -> Any:
    """Return the undecorated function behind a name, or `None`. The package `kernels` wraps some in a module."""
    if isinstance(named, nn.Module):
        named = inspect.getclosurevars(type(named).forward).nonlocals.get("func")
    return inspect.unwrap(named) if inspect.isfunction(named) else None
