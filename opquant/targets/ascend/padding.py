"""Padding a checkpoint with dead channels, where vllm-ascend has no usable Kronecker factors for a width.

The loader splits 4864 inputs as 64 x 76, and the operator needs a multiple of 8 columns. So the checkpoint says 5120,
which splits as 64 x 80, and the last four columns of each token hold zeros. The outputs stay the same.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opquant.backend import QuantizationError
from opquant.targets.ascend.ops import kronecker

_PER_OUTPUT = ("weight_scale", "weight_offset", "deq_scale", "quant_bias")
_ALIGNMENT = 64  # the padded width is a multiple of this, so that the attention heads still divide it


@dataclass(frozen=True)
class Layout:
    """The place of a token's channels within a padded token.

    The channels form a matrix of `sizes`, perhaps `transposed`, in the corner of a matrix of `padded` sizes.
    """

    sizes: tuple[int, int]
    padded: tuple[int, int]
    transposed: bool

    @classmethod
    def of(cls, width: int) -> "Layout":
        """Return the smallest layout for `width` channels that both the loader and the operator take."""
        sizes, end = kronecker.factor_sizes(width), kronecker.LARGEST_FACTOR + 1
        assert sizes is not None
        layouts = [
            cls(sizes, (rows, columns), transposed)
            for transposed in (False, True)
            for rows in range(sizes[transposed], end)
            for columns in range(8, end, 8)
            if columns >= sizes[not transposed] and rows * columns % _ALIGNMENT == 0
        ]
        smallest_first = sorted(layouts, key=lambda layout: layout.width)
        return next(
            candidate for candidate in smallest_first if kronecker.loader_sizes(candidate.width) == candidate.padded
        )

    @property
    def width(self) -> int:
        return math.prod(self.padded)

    def spread(self, tensor: Tensor, axis: int) -> Tensor:
        """Pad one axis of `tensor` with zeros, as this layout says.

        The axis may hold the channels several times, as it does in a fused gate and up projection.
        """
        matrices = tensor.movedim(axis, -1).unflatten(-1, (-1, *self.sizes))
        return _grown(matrices.mT if self.transposed else matrices, *self.padded).flatten(-3).movedim(-1, axis)

    def factors(self, left: Tensor, right: Tensor) -> list[Tensor]:
        """Return both Kronecker factors, padded with zeros.

        A checkpoint holds the left factor transposed, so transposing the token only swaps the two.
        """
        pair = (right, left) if self.transposed else (left, right)
        return [_grown(factor, size, size) for factor, size in zip(pair, self.padded, strict=True)]


def _grown(matrices: Tensor, rows: int, columns: int) -> Tensor:
    return functional.pad(matrices, (0, columns - matrices.shape[-1], 0, rows - matrices.shape[-2]))


def pad(model: Any, config: Any, tensors: dict[str, Tensor], setting: str, width: int) -> None:
    """Enlarge an entry of `config`, and the checkpoint's `tensors` whose shapes follow from it."""
    text, layout, before = config.get_text_config(), Layout.of(width), _shapes(model, config)
    if getattr(text, setting, None) != width:
        raise QuantizationError(
            f"vllm-ascend has no 4-bit form for {width} inputs, and they cannot be padded since the model's {setting} "
            "is another number. Give the layers of that width '8a8w_dynamic' with overrides=."
        )
    setattr(text, setting, layout.width)
    # Zeros lower a root mean square by this factor.
    dilution = math.sqrt(width / layout.width)
    if setting == "hidden_size":
        text.rms_norm_eps *= dilution**2
    for name, shape in _shapes(model, config).items():
        path, _, leaf = name.rpartition(".")
        for axis in (axis for axis, size in enumerate(shape) if size != before[name][axis]):
            tensor = _compensated(model, path, tensors[name], dilution) if leaf == "weight" else tensors[name]
            tensors[name] = layout.spread(tensor, axis)
            if leaf == "weight" and axis == 0:
                beside = tensors.keys() & {f"{path}.{suffix}" for suffix in _PER_OUTPUT}
                tensors |= {key: layout.spread(tensors[key], 0) for key in beside}
            elif leaf == "weight" and f"{path}.left_trans" in tensors:
                pair = (f"{path}.left_trans", f"{path}.right_trans")
                tensors.update(zip(pair, layout.factors(*map(tensors.__getitem__, pair)), strict=True))


def _shapes(model: Any, config: Any) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in type(model)(copy.deepcopy(config)).state_dict().items()}


def _compensated(model: Any, path: str, weight: Tensor, dilution: float) -> Tensor:
    """Return the weight with which a module gives the same values over the padded width."""
    module = model.get_submodule(path)
    if module in (model.get_input_embeddings(), model.get_output_embeddings()):
        return weight.float() * dilution  # Gemma multiplies the rows by the root of the width
    if weight.dim() > 1 or module is model.get_decoder().norm:  # the last norm makes up for the smaller table
        return weight
    ones = torch.ones(1, len(weight))
    implied = torch.func.functional_call(module, {"weight": torch.zeros(len(weight))}, ones).round()[0]
    return (weight.float() + implied) * dilution - implied  # some norms add 1 to what they store
