"""The inputs that a program takes, if some of their sizes are dynamic. Names and messages call such a size *open*."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule

from opquant.core.errors import QuantizationError
from opquant.core.graph import value
from opquant.core.inputs import Inputs
from opquant.core.torch_private import pytree

Shapes = Sequence[Sequence[range] | None]  # for each flat input that is a tensor, the sizes that each axis may have
SIZE_BOUNDS = "opquant_open_sizes"  # rows of a placeholder's name, an axis, and its least and greatest size or None


@dataclass(frozen=True)
class OpenSize:
    """A dynamic size: one axis of one flat input. Sizes with the same `formula` must be equal."""

    leaf: int
    axis: int
    formula: str
    least: int
    most: int


@dataclass(frozen=True)
class SizeBound:
    """The sizes of one axis of one flat input for which a graph computes what its model does. `most` may be unset."""

    leaf: int
    axis: int
    least: int
    most: int | None

    def admits(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` is within the bound. A tensor with too few axes is left to other checks."""
        if self.axis >= tensor.dim():
            return True
        return self.least <= tensor.shape[self.axis] and (self.most is None or tensor.shape[self.axis] <= self.most)


def size_bounds(module: GraphModule) -> list[SizeBound]:
    """Return the bounds on dynamic sizes that were noted in the graph's meta when its model was exported."""
    positions = {node.name: index for index, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    rows = module.meta.get("custom", {}).get(SIZE_BOUNDS, ())
    return [SizeBound(positions[name], *limits) for name, *limits in rows if name in positions]


def open_sizes(program: ExportedProgram) -> list[OpenSize]:
    """Return the dynamic sizes of the program's inputs, with their bounds.

    ExecuTorch plans memory for the greatest size. Where no upper bound is given, the example's size is the greatest.
    """
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    sizes: list[OpenSize] = []
    for leaf, fake in enumerate(value(node) for node, spec in pairs if spec.kind is InputKind.USER_INPUT):
        for axis, size in enumerate(fake.shape if isinstance(fake, Tensor) else ()):
            if isinstance(size, torch.SymInt) and not (formula := size.node.expr).is_number:
                bounds = program.range_constraints.get(formula) or size.node.shape_env.bound_sympy(formula)
                least = int(bounds.lower) if bounds.lower > 2 else 1  # export takes 2 for 1 too
                most = int(bounds.upper) if bounds.upper.is_Integer else size.node.hint
                sizes.append(OpenSize(leaf, axis, str(formula), least, most))
    return sizes


def accepted(example: Sequence[Any], sizes: Sequence[OpenSize]) -> Shapes:
    """Return the shapes that a program takes which was compiled for the flat `example` with these open `sizes`."""
    shapes = [[range(size, size + 1) for size in leaf.shape] if isinstance(leaf, Tensor) else None for leaf in example]
    for size in sizes:
        if (own := shapes[size.leaf]) is not None:
            own[size.axis] = range(size.least, size.most + 1)
    return shapes


def require_within(sizes: Sequence[OpenSize], leaves: Sequence[Any]) -> None:
    """Raise if a dynamic size of the flat inputs `leaves` is out of bounds, or differs from one that it must equal."""
    seen: dict[str, tuple[OpenSize, int]] = {}
    for size in sizes:
        given = leaves[size.leaf].shape[size.axis]
        other, its = seen.setdefault(size.formula, (size, given))
        if not size.least <= given <= size.most or its != given:
            wanted = f"{size.least} to {size.most}" if its == given else f"the {its} of input {other.leaf}"
            raise QuantizationError(
                f"Input {size.leaf} has the size {given} on axis {size.axis}, and the program takes {wanted}. "
                "For other sizes, lower again with other dynamic_shapes, such as Dim(name, max=...)."
            )


def smallest(sizes: Sequence[OpenSize], example: Inputs) -> Inputs | None:
    """Return the positional `example` cut to the least dynamic sizes.

    Return `None` if that changes nothing, or if any size is derived from another.
    """
    leaves, structure = pytree.tree_flatten(example.args)
    if not all(size.formula.isidentifier() for size in sizes):
        return None
    cut = list(leaves)
    for size in (size for size in sizes if leaves[size.leaf].shape[size.axis] > size.least):
        cut[size.leaf] = cut[size.leaf].narrow(size.axis, 0, size.least).contiguous()
    return None if all(a is b for a, b in zip(cut, leaves, strict=True)) else Inputs(structure.unflatten(cut), {})
