"""Writing a converted graph's codes into a copy of the template, and running what that file then holds."""

import functools
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import (
    Inputs,
    OwnProgram,
    QuantizationError,
    arguments,
    copy_of,
    held,
    holds_constant,
    is_constant,
    is_dequantize,
    module_path,
    read_encoding,
    rebind,
    replacing,
    stored,
    suggest,
)
from opquant.runtimes import Fallback, Lowering, Packaging
from opquant.targets.gguf import blocks, matching
from opquant.targets.gguf.matching import Matrix, Part
from opquant.targets.gguf.packaging import GgufPackaging
from opquant.targets.gguf.template import Template


class _Weight(NamedTuple):
    """The node that dequantizes a weight, and the layer or lookup that reads it."""

    values: Node
    reader: Node

    @property
    def bits(self) -> int:
        return read_encoding(self.values).format.bits

    @property
    def constants(self) -> list[Node]:
        """The nodes of its codes and of its scales."""
        return self.values.all_input_nodes[:2]


class GgufProgram(OwnProgram):
    """A GGUF file. It runs in torch, as the model's graph with the codes and scales that were read back from it."""

    delegates = 1

    def __init__(self, folder: tempfile.TemporaryDirectory[str], file: Path, graph: GraphModule) -> None:
        self.diagnostics, self.fallbacks = [], list[Fallback]()
        self._folder, self._file, self.graph = folder, file, graph

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.gguf` file, atomically."""
        with replacing(path) as draft:
            shutil.copyfile(self._file, draft)

    @torch.no_grad()
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the file's weights on the graph's inputs, with float activations."""
        return self.graph(*args, **kwargs)

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        return [self.run(*args, **kwargs) for args, kwargs in calls]


class GgufLowering(Lowering):
    """The lowering for GGUF. Its options are the `template`, and the float graph `original` to find the weights by."""

    def packaging(self, options: Mapping[str, Any]) -> Packaging:
        return GgufPackaging()

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> GgufProgram:
        for name in options.keys() - {"template", "original"}:
            raise QuantizationError(f"The lowering for gguf has no option {name!r}. {suggest(name, ['template'])}")
        if "original" not in options:
            raise QuantizationError("A GGUF file holds a language model. Make it with opquant.llm.quantize.")
        template, weights = Template(options["template"]), _weights(graph := copy_of(module))
        if not weights:
            raise QuantizationError("No weight is quantized, so the file would be the template. Use that one.")
        originals = {node.name: node for node in options["original"].graph.nodes}
        floats = {name: _matrix(arguments(originals[own.reader.name])["weight"]) for name, own in weights.items()}
        found = template.placed(floats)
        for name in matching.missing(floats, found):
            template.refuse(f"the weight {name!r}")
        bits = {name: _bits_of(parts, weights) for name, parts in found.items()}

        def packed(name: str) -> Tensor:
            return _assembled(found[name], weights, template.matrices[name].size // blocks.SIZE)

        folder = tempfile.TemporaryDirectory(prefix="opquant-")
        template.write(file := Path(folder.name, "model.gguf"), bits, packed)
        _read_back(Template(file), found, weights)
        return GgufProgram(folder, file, graph)


def _weights(graph: GraphModule) -> dict[str, _Weight]:
    """Return each quantized weight by the path of its first reader."""
    by_codes: dict[Node, _Weight] = {}
    for node in graph.graph.nodes:
        if is_dequantize(node) and holds_constant(node) and node.users:
            by_codes.setdefault(node.all_input_nodes[0], _Weight(node, min(node.users)))
    paths = [module_path(weight.reader) for weight in by_codes.values()]
    pairs = zip(paths, by_codes.values(), strict=True)
    return {path if paths.count(path) == 1 else f"{path}:{weight.reader.name}": weight for path, weight in pairs}


def _matrix(weight: Node) -> Matrix:
    assert is_constant(weight)
    height, width = held(weight).shape
    return Matrix(height, width, functools.partial(_rows, weight))


def _rows(weight: Node, rows: Tensor) -> Tensor:
    return stored(weight, rows.to(held(weight).device)).detach().cpu()


def _bits_of(parts: Sequence[Part], weights: Mapping[str, _Weight]) -> int:
    """Return the bits of the widest weight in a tensor. That format holds the codes of the others too."""
    return max(weights[part.weight].bits for part in parts)


def _assembled(parts: Sequence[Part], weights: Mapping[str, _Weight], count: int) -> Tensor:
    """Return the bytes of a tensor's `count` blocks. Those that no part names are zeros."""
    codes, scales = torch.zeros(count, blocks.SIZE, dtype=torch.int8), torch.zeros(count)
    for part in parts:
        for whole, own in zip((codes, scales), weights[part.weight].constants, strict=True):
            _in_pieces(whole, count, part)[part.places] = _in_pieces(stored(own), _count(weights, part), part)[
                part.origins
            ]
    return blocks.packed(codes, scales, _bits_of(parts, weights))


def _read_back(file: Template, found: Mapping[str, Sequence[Part]], weights: Mapping[str, _Weight]) -> None:
    """Give the graph the codes and scales that the written `file` holds, wherever they differ from its own."""
    for name, parts in found.items():
        data = file.blocks_of(name)
        read = blocks.unpacked(data, _bits_of(parts, weights))
        for part in parts:
            for whole, own in zip(read, weights[part.weight].constants, strict=True):
                theirs, mine = _in_pieces(whole, len(data), part)[part.places], stored(own)
                if not torch.equal(_in_pieces(mine, _count(weights, part), part)[part.origins], theirs):
                    rebind(own, mine := mine.clone())
                    _in_pieces(mine, _count(weights, part), part)[part.origins] = theirs


def _count(weights: Mapping[str, _Weight], part: Part) -> int:
    return held(weights[part.weight].constants[1]).numel()


def _in_pieces(values: Tensor, count: int, part: Part) -> Tensor:
    """View the codes or the scales of `count` blocks with one row for each piece."""
    return values.view(count * blocks.SIZE // part.length, -1)
