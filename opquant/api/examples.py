"""What a result keeps of its calibration samples. A saved result has their shapes and types, and no values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pydantic
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.analysis.calls import SampleSet
from opquant.core import graph as fx
from opquant.core.formats import Encoding
from opquant.core.inputs import Inputs
from opquant.core.torch_private import Signature
from opquant.export import made_up, values
from opquant.export.made_up import Sketch
from opquant.planning.state import State
from opquant.runtimes.reference import placeholder_values

_STORED = "example-"  # format 1 holds a batch, and names each of its tensors by this prefix and an index


@dataclass(frozen=True)
class Samples:
    """What a result keeps of its calibration data.

    Attributes:
        example: an input to lower with, which is the first calibration batch unless `example_is_made_up`.
        sketches: a description of each input's values. A saved result holds no batch, so loading makes one up by them.
        judged: the samples of the verdict, which no file holds.
        spent: the digests of the rows that were calibrated or tuned on.
    """

    example: Inputs | None = None
    example_is_made_up: bool = False
    sketches: Mapping[str, Sketch] = field(default_factory=dict)
    judged: SampleSet | None = None
    spent: frozenset[int] = frozenset()


def sketches_of(graph: GraphModule, samples: Sequence[Mapping[Node, Any]]) -> dict[str, Sketch]:
    """Describe each of the graph's tensor inputs over all `samples`, by its placeholder's name."""
    names = [node.name for node in graph.graph.find_nodes(op="placeholder") if fx.is_tensor(node)]
    by_name = [{node.name: value for node, value in sample.items()} for sample in samples]
    sizes_vary = len({tuple(sample[name].shape for name in names) for sample in by_name}) > 1
    return {name: made_up.sketch_of([sample[name] for sample in by_name], sizes_vary) for name in names}


class _Tensor(pydantic.BaseModel, extra="forbid", ser_json_inf_nan="strings"):
    shape: list[pydantic.NonNegativeInt]
    dtype: dict[str, str]
    sketch: Sketch


class _Other(pydantic.BaseModel, extra="forbid"):
    """An argument that is no tensor. Export has fixed its value in the graph, or takes it for a size."""

    value: Any


Input = _Tensor | _Other


def described(graph: GraphModule, samples: Samples) -> list[Input] | None:
    """Describe the example's value for each placeholder, or return `None` if there is no example."""
    if samples.example is None:
        return None
    inputs: list[Input] = []
    leaves = placeholder_values(graph, samples.example)
    for node, leaf in zip(graph.graph.find_nodes(op="placeholder"), leaves, strict=True):
        if isinstance(leaf, Tensor):
            sketch = samples.sketches[node.name]
            inputs.append(_Tensor(shape=list(leaf.shape), dtype=values.to_json(leaf.dtype), sketch=sketch))
        else:
            inputs.append(_Other(value=values.to_json(leaf)))
    return inputs


def from_description(graph: GraphModule, encodings: Mapping[str, Encoding], inputs: Sequence[Input]) -> Samples:
    """Make up an example from what `described` gave. It is the same at each load."""
    leaves, sketches = [], {}
    for seed, (node, entry) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)):
        if isinstance(entry, _Other):
            leaves.append(values.from_json(entry.value, {}))
            continue
        sketch = sketches[node.name] = entry.sketch
        if sketch.kind == "real" and node.name in encodings:  # calibration may have clipped the extremes
            low, high = (min(max(end, sketch.low), sketch.high) for end in encodings[node.name].bounds)
            sketch = replace(sketch, low=low, high=high)
        leaves.append(made_up.tensor_from(sketch, entry.shape, values.from_json(entry.dtype, {}), seed))
    example = Inputs(*Signature.of(graph).arguments(leaves))
    return Samples(example, True, sketches)


def from_stored_batch(state: State, tensors: Mapping[str, Tensor]) -> Samples:
    """Return the batch that a result of format 1 holds, if any. Saving it again keeps only a sketch."""
    if not any(name.startswith(_STORED) for name in tensors):
        return Samples()
    graph, batch = state.graph, {}
    for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        leaf = tensors.get(f"{_STORED}{index}", fx.value(node))
        batch[node] = leaf.node.hint if isinstance(leaf, torch.SymInt) else leaf
    example = Inputs(*Signature.of(graph).arguments(list(batch.values())))
    sketches = sketches_of(graph, [batch])
    for name, sketch in sketches.items():
        # The extremes of all batches say less about this one than its own do.
        if sketch.kind == "real" and (seen := state.calibration.tensors.get(name)) and seen.total:
            sketches[name] = made_up.of_range(seen.low, seen.high)
    return Samples(example, False, sketches)
