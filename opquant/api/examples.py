"""Saving and loading a result's example input. The file keeps its shapes and types, and none of its values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pydantic
import torch
from torch import Tensor

from opquant.api.tuned import Tuned, sketches_of
from opquant.core import graph as fx
from opquant.core.inputs import Inputs
from opquant.core.torch_private import Signature
from opquant.export import made_up, values
from opquant.export.made_up import Sketch
from opquant.runtimes.reference import placeholder_values

_STORED = "example-"  # format 1 holds a batch, and names each of its tensors by this prefix and an index


class _Tensor(pydantic.BaseModel, extra="forbid", ser_json_inf_nan="strings"):
    shape: list[pydantic.NonNegativeInt]
    dtype: dict[str, str]
    sketch: Sketch


class _Other(pydantic.BaseModel, extra="forbid"):
    """An argument that is no tensor. Export has fixed its value in the graph, or takes it for a size."""

    value: Any


Input = _Tensor | _Other


def described(tuned: Tuned) -> list[Input] | None:
    """Describe the example's value for each placeholder, or return `None` if there is no example."""
    if tuned.example is None:
        return None
    inputs: list[Input] = []
    leaves = placeholder_values(tuned.graph, tuned.example)
    for node, leaf in zip(tuned.graph.graph.find_nodes(op="placeholder"), leaves, strict=True):
        if isinstance(leaf, Tensor):
            sketch = tuned.sketches[node.name]
            inputs.append(_Tensor(shape=list(leaf.shape), dtype=values.to_json(leaf.dtype), sketch=sketch))
        else:
            inputs.append(_Other(value=values.to_json(leaf)))
    return inputs


def with_made_up_batch(tuned: Tuned, inputs: Sequence[Input]) -> Tuned:
    """Return `tuned` with an example that is made from what `described` gave. It is the same at each load."""
    leaves, sketches = [], {}
    for seed, (node, entry) in enumerate(zip(tuned.graph.graph.find_nodes(op="placeholder"), inputs, strict=True)):
        if isinstance(entry, _Other):
            leaves.append(values.from_json(entry.value, {}))
            continue
        sketch = sketches[node.name] = entry.sketch
        if sketch.kind == "real" and node.name in tuned.encodings:  # calibration may have clipped the extremes
            low, high = (min(max(end, sketch.low), sketch.high) for end in tuned.encodings[node.name].bounds)
            sketch = replace(sketch, low=low, high=high)
        leaves.append(made_up.tensor_from(sketch, entry.shape, values.from_json(entry.dtype, {}), seed))
    example = Inputs(*Signature.of(tuned.graph).arguments(leaves))
    return replace(tuned, example=example, example_is_made_up=True, sketches=sketches)


def with_stored_batch(tuned: Tuned, tensors: Mapping[str, Tensor]) -> Tuned:
    """Return `tuned` with the batch that a result of format 1 holds, if any. Saving it again keeps only a sketch."""
    if not any(name.startswith(_STORED) for name in tensors):
        return tuned
    batch = {}
    for index, node in enumerate(tuned.graph.graph.find_nodes(op="placeholder")):
        leaf = tensors.get(f"{_STORED}{index}", fx.value(node))
        batch[node] = leaf.node.hint if isinstance(leaf, torch.SymInt) else leaf
    example = Inputs(*Signature.of(tuned.graph).arguments(list(batch.values())))
    sketches, calibration = sketches_of(tuned.graph, [batch]), tuned.handover.calibration
    for name, sketch in sketches.items():
        # The extremes of all batches say less about this one than its own do.
        if sketch.kind == "real" and calibration and (seen := calibration.tensors.get(name)) and seen.total:
            sketches[name] = made_up.of_range(seen.low, seen.high)
    return replace(tuned, example=example, sketches=sketches)
