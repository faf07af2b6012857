"""What a command's model argument names: a .pt2 file, a saved result, or a pretrained model."""

from argparse import Namespace
from pathlib import Path

import torch
from torch import nn
from torch.fx import GraphModule

from opquant.api.program_files import open_program
from opquant.api.result import Result, load, samples_of
from opquant.cli import files, pretrained, samples, tensors
from opquant.cli.pretrained.base import AUDIO
from opquant.core.errors import QuantizationError
from opquant.core.files import expanded
from opquant.core.inputs import Inputs
from opquant.export.folder import MANIFEST

_FOR_NAMES = ("samples", "batch_size", "length", "seconds", "pairs", "column", "revision", "tower", "no_pooling")


def is_result(name: str | Path) -> bool:
    """Tell whether `name` is a folder that `Result.save` wrote."""
    return (expanded(name) / MANIFEST).is_file()


class Exported:
    """A graph, which takes a file of tensors and has its own shapes."""

    def __init__(self, name: str, model: GraphModule) -> None:
        self.name, self.model = name, model

    def batches(self, data: Path) -> list[Inputs]:
        return tensors.read_batches(data, self.model)

    def example(self, batch: Inputs | None = None) -> Inputs:
        """Return an input of the shapes that a program gets, with the values of `batch` if there is one."""
        zeros = files.example_of(self.model)
        return zeros if batch is None else files.shaped_like(zeros, batch)


class Named:
    """A model of timm or transformers, which also takes images, text or audio."""

    def __init__(self, loaded: pretrained.Pretrained, sampling: samples.Sampling) -> None:
        self.pretrained, self.sampling, self.name = loaded, sampling, loaded.name
        self.model: nn.Module = loaded.model

    def batches(self, data: Path) -> list[Inputs]:
        return samples.batches_of(data, self.pretrained, self.sampling)

    def example(self, batch: Inputs | None = None) -> Inputs:
        return samples.blank(self.pretrained, self.sampling) if batch is None else batch


def quantized_model(path: Path) -> tuple[Result | GraphModule | Path, Inputs | None]:
    """Return what `evaluate` takes for a saved result, a graph or a program, and an input of the shapes that it has."""
    if path.is_dir():
        result = load(path)
        return result, samples_of(result).example
    if path.suffix.lower() == ".pt2":
        graph = files.read_model(path)
        return graph, files.example_of(graph)
    shape = next(filter(None, open_program(path).input_shapes), None)
    if shape is None or shape[-1] is None:
        return path, None
    return path, Inputs.of(torch.empty([size or 1 for size in shape], device="meta"))


def float_model(
    name: str, args: Namespace, data: Path | None, seed: int = 0, like: Inputs | None = None
) -> Exported | Named:
    """Load the float model that `name` names, for `data`. The options for samples default to the shapes of `like`."""
    path = expanded(name)
    if is_result(path):
        raise QuantizationError(f"{name} is a saved result. Name the float model, or run opquant lower or diagnose.")
    if path.is_file() and (path.parent / "config.json").is_file() and path.suffix.lower() != ".pt2":
        raise QuantizationError(f"{name} is one file of a pretrained model. Name its folder, {path.parent}.")
    if path.suffix.lower() == ".pt2" or path.is_file():
        for option in _FOR_NAMES:
            if getattr(args, option, None) is not None:
                raise QuantizationError(
                    f"--{option.replace('_', '-')} is for a model by name. A .pt2 file has its own shapes, and takes "
                    "all samples. Leave it out."
                )
        return Exported(path.name, files.read_model(path, args.imports))
    files.import_all(args.imports)
    first = like.tensors()[0] if like else None
    usual = {"samples": 128, "batch_size": 1 if first is None else len(first)}
    count, size = (usual[key] if getattr(args, key, None) is None else getattr(args, key) for key in usual)
    length = first.shape[-1] if first is not None and args.length is None else args.length
    pairs, columns = bool(getattr(args, "pairs", None)), tuple(getattr(args, "column", None) or ())
    seconds, shape = getattr(args, "seconds", None), None if first is None else tuple(first.shape)
    inputs, has_tensors = list(like.kwargs) if like else [], data is not None and tensors.is_file(data)
    loaded = pretrained.load(
        name, args.revision, pretrained.Choice(args.tower, inputs, data, has_tensors, not args.no_pooling)
    )
    if seconds is not None and AUDIO not in loaded.kinds:
        raise QuantizationError(f"--seconds is for a model that takes audio, and {name} does not. Leave it out.")
    if args.length is not None and loaded.kinds == (AUDIO,):
        raise QuantizationError(f"--length counts tokens, and {name} takes audio. Pass --seconds instead.")
    return Named(loaded, samples.Sampling(count, size, length, seed, pairs, columns, seconds, shape))
