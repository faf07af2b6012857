"""Describing one method of a file, and writing the tensors of its reference call."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opquant.bundle import manifest
from opquant.bundle.expecting import Expectation, Expected
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding
from opquant.core.inputs import type_name
from opquant.core.torch_private import pytree
from opquant.runtimes import Method, ReferenceCall, Slot, Slots, Stored, Tolerance
from opquant.runtimes.reference import placeholder_values
from opquant.runtimes.shapes import OpenSize
from opquant.runtimes.writes import written_buffers, written_inputs

Renaming = Callable[[str, Method, list[str]], list[str]]  # gives better names to the results of a method

FOLDER = "reference"

_DIGITS = 3  # of a tolerance


class Described(NamedTuple):
    """A method for the manifest, its reference call, and the mistakes that a check of that call would not notice."""

    method: manifest.Method
    call: ReferenceCall
    unnoticed: list[str]


class _Tensor(NamedTuple):
    """One of a graph's tensor inputs or outputs, with its reference values."""

    name: str
    values: Tensor
    encoding: Encoding | None
    open_sizes: Sequence[OpenSize] | None = None
    expected: Expected | None = None
    updates: str | None = None


def described(
    folder: Path,
    name: str,
    method: Method,
    program: Any,
    slots: Slots | None,
    tolerance: Tolerance,
    axes: Mapping[str, Sequence[str]],
    renamed: Renaming | None,
) -> Described:
    """Describe the method `name`, and write its example and the outputs for that below `folder`.

    `slots` are the file's, if it declares any. `axes` names the axes of the ports that it knows, by their names.
    """
    leaves, expectation = _named_leaves(method), Expectation(program, method, tolerance)
    encodings, open_sizes = list(getattr(program, "input_encodings", ())), getattr(program, "open_sizes", ())
    inputs = [
        _Tensor(own, leaf, encodings[place] if encodings else None, [s for s in open_sizes if s.leaf == place])
        for place, (own, leaf) in enumerate(leaves)
        if isinstance(leaf, Tensor)
    ]
    flat_names = _placeholder_names(method, leaves)
    names = renamed(name, method, expectation.names) if renamed else expectation.names
    outputs = _outputs(method, program, expectation, names, flat_names)
    slots = slots or Slots(_own_slots(inputs), _own_slots(outputs))

    (folder / FOLDER / name).mkdir(parents=True)
    ports, stored = [list[manifest.Port](), list[manifest.Port]()], [list[Stored](), list[Stored]()]
    fixed_names = iter([own for own, leaf in leaves if not isinstance(leaf, Tensor)])
    for side, (word, declared, tensors) in enumerate(
        (("input", slots.inputs, inputs), ("output", slots.outputs, outputs))
    ):
        if sorted(slot.index for slot in declared if slot.index is not None) != list(range(len(tensors))):
            raise QuantizationError(_mismatch(name, f"the file has other {word}s than the graph's {len(tensors)}"))
        for place, slot in enumerate(declared):
            if slot.index is None:
                own = slot.name or (None if side else next(fixed_names, None)) or f"{word}[{place}]"
                port, value = (
                    manifest.Port(name=own, dtype=type(slot.value).__name__, value=slot.value),
                    Stored(slot.value),
                )
            else:
                port, value = _port(name, slot, tensors[slot.index], f"{FOLDER}/{name}/{word}_{place}.bin", axes)
                in_memory = value.value.permute(port.dim_order).contiguous()
                (folder / str(value.file)).write_bytes(in_memory.flatten().view(torch.uint8).numpy().tobytes())
            ports[side].append(port)
            stored[side].append(value)
    entry = manifest.Method(
        name=name,
        inputs=ports[0],
        outputs=ports[1],
        keeps_state=slots.keeps_state or bool(written_buffers(method.module)),
        expected_from="program" if expectation.has_run else "graph",
    )
    return Described(entry, ReferenceCall(name, *stored), expectation.unnoticed(flat_names))


def _named_leaves(method: Method) -> list[tuple[str, Any]]:
    """Return the example's leaves in the order in which a lowering takes them, with names such as "keys[2]"."""
    bound = inspect.signature(method.module.forward).bind(*method.example.args, **method.example.kwargs).arguments
    return [
        (name + pytree.keystr(path), leaf)
        for name, argument in bound.items()
        for path, leaf in pytree.tree_leaves_with_path(argument)
    ]


def _placeholder_names(method: Method, leaves: Sequence[tuple[str, Any]]) -> list[str]:
    by_identity = {id(leaf): name for name, leaf in leaves}
    return [by_identity.get(id(leaf), "") for leaf in placeholder_values(method.module, method.example)]


def _outputs(
    method: Method, program: Any, expectation: Expectation, names: Sequence[str], inputs: Sequence[str]
) -> list[_Tensor]:
    own = dict(enumerate(getattr(program, "output_encodings", ())))
    encodings = [own.get(place) for place in expectation.places]
    written = [inputs[place] for place in written_inputs(method.module.graph)]
    updates = [*[None] * len(names), *written]
    return [
        _Tensor(
            name, expected.values, encodings[index] if index < len(encodings) else None, None, expected, updates[index]
        )
        for index, (name, expected) in enumerate(zip([*names, *written], expectation.outputs, strict=True))
    ]


def _own_slots(tensors: Sequence[_Tensor]) -> list[Slot]:
    return [_own_slot(*entry) for entry in enumerate(tensors)]


def _own_slot(index: int, tensor: _Tensor) -> Slot:
    """Return the slot of a file that has the graph's tensors as they are, or their codes."""
    dtype = getattr(torch, str(tensor.encoding.format)) if tensor.encoding else tensor.values.dtype
    dynamic = {size.axis for size in tensor.open_sizes or ()}
    return Slot(index, dtype, tuple(None if axis in dynamic else size for axis, size in enumerate(tensor.values.shape)))


def _port(
    method: str, slot: Slot, tensor: _Tensor, file: str, axes: Mapping[str, Sequence[str]]
) -> tuple[manifest.Port, Stored]:
    encoding, values = tensor.encoding, tensor.values.detach()
    values = encoding.quantize(values) if encoding else values
    fits = len(slot.shape) == values.dim() and all(
        a in (None, b) for a, b in zip(slot.shape, values.shape, strict=True)
    )
    if slot.dtype is None or not fits or slot.dtype.is_floating_point != values.is_floating_point():
        declared, own = f"{slot.dtype} {list(slot.shape)}", f"{values.dtype} {list(values.shape)}"
        raise QuantizationError(_mismatch(method, f"the file has {declared} for {tensor.name!r}, and the graph {own}"))
    order = list(slot.dim_order or range(values.dim()))
    values = torch.empty_permuted(values.shape, order, dtype=slot.dtype).copy_(values.to(slot.dtype))

    shape, smallest = list(slot.shape), None
    if tensor.open_sizes is not None and None in shape:
        least = {size.axis: size.least for size in tensor.open_sizes}
        if slot.largest is not None:  # such a file does not say which of its sizes are dynamic
            shape = [None if axis in least else size for axis, size in enumerate(slot.largest)]
        smallest = [least.get(axis, 1) if size is None else size for axis, size in enumerate(shape)]
    atol = None if tensor.expected is None else _atol(tensor.expected, encoding)
    outliers = tensor.expected and (tensor.expected.outliers or None)
    names = axes.get(tensor.name, ())
    port = manifest.Port(
        name=slot.name or tensor.name,
        dtype=type_name(slot.dtype),
        shape=shape,
        smallest=smallest,
        largest=list(slot.largest) if slot.largest else None,
        axes=list(names) if names and len(names) == len(shape) else None,
        layout="row-major"
        if order == sorted(order)
        else "channels-last"
        if order == [0, *range(2, len(order)), 1]
        else "permuted",
        dim_order=order,
        encoding=_encoding(encoding) if encoding else None,
        updates=tensor.updates,
        reference=manifest.Values(file=file, shape=list(values.shape), atol=atol, outliers=outliers),
    )
    return port, Stored(values, file, atol or 0.0)


def _atol(expected: Expected, encoding: Encoding | None) -> float:
    """Return the tolerance in the file's own units, rounded up to a few digits."""
    if encoding:
        return float(math.floor(expected.atol / float(encoding.scale)) or 1)
    if not expected.atol:
        return 0.0
    digits = _DIGITS - 1 - math.floor(math.log10(expected.atol))
    return round(math.ceil(expected.atol * 10**digits) / 10**digits, digits)


def _encoding(encoding: Encoding) -> manifest.Encoding:
    scale, zero_point, format = float(encoding.scale), int(encoding.zero_point), encoding.format
    return manifest.Encoding(scale=scale, zero_point=zero_point, least=format.qmin, most=format.qmax)


def _mismatch(method: str, cause: str) -> str:
    return f"No manifest can describe the method {method!r}: {cause}. Correct the packaging of the target's lowering."
