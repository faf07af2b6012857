"""Rotary embeddings as tables, also those whose frequencies depend on the length of the text."""

import bisect
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.torch_private import pytree

_SHORT = 2  # tokens. Position 0 has no angle, so this is the shortest text that shows the frequencies
_SAME = 1e-6  # relative. Two kernels for a sine differ by a few units in float32's last place


class RotaryTable(nn.Module):
    """A rotary embedding as a lookup. That is faster, and at 16 bits a late position's angle would be coarse.

    A long rope or a dynamic NTK rope changes all its frequencies once a text exceeds an `original_length`. The table
    has the short text's rows up to there. Each later row is the one that a cached step at its position gets.

    A rope with several axes (M-RoPE) takes each channel from the position on one of them. If it `reads_axes`, the table
    is read once for each. Otherwise the text has no image, and all axes are equal.
    """

    def __init__(self, rotary: nn.Module, context: int, reads_axes: bool) -> None:
        super().__init__()
        self._rotary, self._context, self._reads_axes = (rotary,), context, reads_axes
        self._names: dict[str, Any] = {}
        self.original_length = context

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (kind := repr((args, kwargs))) not in self._names:
            self._names[kind] = self._add_tables(x.float(), position_ids, args, kwargs)
        axes = position_ids[:, 0] if position_ids.dim() == 3 else position_ids

        def rows(name: str) -> Tensor:
            table = getattr(self, name)
            if not self._reads_axes:
                return table.index_select(0, axes[0] if position_ids.dim() == 3 else axes.reshape(-1))[None].to(x.dtype)
            parts = [table.index_select(0, axes[axis]) * self.axis_channels[axis] for axis in range(len(axes))]
            return sum(parts[1:], parts[0])[None].to(x.dtype)

        return pytree.tree_map(rows, self._names[kind])

    def _add_tables(self, x: Tensor, position_ids: Tensor, args: Any, kwargs: Any) -> Any:
        """Store the tables for one kind of call, and return their names, nested as the embedding's results are."""
        rotary = copy.deepcopy(self._rotary[0]).float()

        def rows(start: int, stop: int) -> Any:
            places = torch.arange(start, stop, device=x.device)
            return rotary(x, places.expand(*position_ids.shape[:-1], -1), *args, **kwargs)

        def whole_text(length: int) -> list[Tensor]:
            rows(0, _SHORT)  # a dynamic rope keeps the frequencies of its longest text until it sees a short one
            return pytree.tree_leaves(rows(0, length))

        if self._reads_axes:  # a channel's sine is zero unless the position on its own axis is not
            one_axis_each = torch.eye(len(position_ids), dtype=torch.long, device=x.device)[:, None]
            self.axis_channels = nn.Buffer((rotary(x, one_axis_each, *args, **kwargs)[1][0] != 0).float())
        nesting = pytree.tree_structure(rows(0, _SHORT))
        length = _original_length(whole_text, self._context)
        self.original_length = min(self.original_length, length)
        parts = [whole_text(length)]
        parts += [pytree.tree_leaves(rows(position, position + 1)) for position in range(length, self._context)]
        names = [f"table_{len(self._names)}_{index}" for index in range(nesting.num_leaves)]
        for name, pieces in zip(names, zip(*parts, strict=True), strict=True):
            self.register_buffer(name, torch.cat([piece[0] for piece in pieces]))
        return nesting.unflatten(names)


def _original_length(whole_text: Callable[[int], list[Tensor]], context: int) -> int:
    """Return the length of the longest text within `context` whose first rows are those of a short text."""
    short = whole_text(_SHORT)

    def has_switched(length: int) -> bool:
        pairs = zip(whole_text(length), short, strict=True)
        return not all(torch.allclose(table[:, :_SHORT], start, rtol=_SAME, atol=0) for table, start in pairs)

    return bisect.bisect_left(range(context + 1), True, lo=_SHORT, key=has_switched) - 1


def tabulate(decoder: nn.Module, context: int, reads_axes: bool) -> None:
    """Replace each rotary embedding of `decoder` by a table, which is filled in the first call."""
    for path, module in list(decoder.named_modules()):
        if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
            decoder.set_submodule(path, RotaryTable(module, context, reads_axes).eval())


def original_length(model: nn.Module, context: int) -> int:
    """Return the length beyond which one of the model's filled tables changes its frequencies, or else `context`."""
    return min([context, *(table.original_length for table in model.modules() if isinstance(table, RotaryTable))])


def stretch(config: Any) -> float:
    """Return the factor by which a dynamic NTK rope lets a text exceed `max_position_embeddings`, or else 1."""
    parameters = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict)]  # or one per layer type
    return max([1, *(rope.get("factor") or 1 for rope in ropes if rope.get("rope_type") == "dynamic")])


def notes(original_length: int, context: int) -> list[Diagnostic]:
    """Return a note about the positions beyond a rope's original length, if the context has any."""
    if original_length == context:
        return []
    reason = (
        f"the rope changes its frequencies for a text beyond its original length of {original_length} tokens, and keys "
        f"that are already cached cannot follow. So positions {original_length} to {context - 1} give other logits "
        "than transformers computes for the whole text"
    )
    remedy = f"Keep a prompt and its answer within {original_length} tokens, or pass context={original_length}"
    return [Diagnostic("input_pos", "", reason, remedy, Kind.NOTE)]
