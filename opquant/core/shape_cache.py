"""Remembering the shapes that an exported program's operators return, for toolchains that trace it many times.

ExecuTorch runs the whole graph on fake tensors after each of its passes, up to 60 times in one lowering. Torch's own
cache takes only ATen's operators, so not the quantize and dequantize nodes that are most of a converted graph.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from opquant.core.graph import fake_mode
from opquant.core.torch_private import FakeTensor, FakeTensorMode, OpOverload, schema, wrap_fake_dispatch

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Layout(NamedTuple):
    """All that a fake tensor of fixed sizes and unknown values consists of."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Opaque(Exception):
    """A value has open sizes or known contents, so its layout does not say what an operator makes of it."""


def cache_shapes(program: ExportedProgram) -> None:
    """Make later traces of `program`, and of the programs derived from it, reuse the shapes of earlier ones."""
    wrap_fake_dispatch(mode := fake_mode(program.graph_module), functools.partial(_dispatch, mode, {}))


def _dispatch(
    mode: FakeTensorMode,
    known: dict[Hashable, _Layout],
    infer: Callable[[], Any],
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    if not isinstance(op, OpOverload) or not _makes_one_new_tensor(op):
        return infer()
    try:
        key = (op, torch.get_default_dtype(), _described(args), _described(tuple(kwargs.items())))
    except _Opaque:
        return infer()
    if (layout := known.get(key)) is not None:
        empty = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
        return FakeTensor(mode, empty, layout.device)
    if _is_only_layout(result := infer()):
        known[key] = _layout(result)
    return result


@functools.cache
def _makes_one_new_tensor(op: OpOverload) -> bool:
    """Tell whether `op` returns one tensor, and neither writes to an argument nor returns a view of one."""
    signature = schema(op)
    aliases = any(entry.alias_info for entry in (*signature.arguments, *signature.returns))
    return not aliases and [str(result.type) for result in signature.returns] == ["Tensor"]


def _described(argument: Any) -> tuple[Any, ...]:
    if isinstance(argument, list | tuple):
        return tuple(map(_described, argument))
    if isinstance(argument, _PLAIN):
        return type(argument), argument  # 1, 1.0 and True are equal, but promote a tensor's type differently
    if _is_only_layout(argument):
        return _layout(argument)
    raise _Opaque


def _is_only_layout(value: Any) -> bool:
    if type(value) is not FakeTensor or value.constant is not None or value.layout is not torch.strided:
        return False
    return all(type(size) is int for size in (*value.shape, *value.stride()))


def _layout(tensor: FakeTensor) -> _Layout:
    return _Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.fake_device)
