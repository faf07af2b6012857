"""Reading a file of tensors as a model's inputs."""

import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor
from torch.fx import GraphModule

from opquant.cli.files import nested, require_intact, usual_size
from opquant.cli.notes import tell
from opquant.cli.pretrained import Batch, Pretrained
from opquant.core.errors import QuantizationError, suggest
from opquant.core.graph import is_tensor, value
from opquant.core.inputs import Inputs, type_name
from opquant.core.torch_private import Signature

MOST_DATA_BYTES = 2**34
TENSOR_FILES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_OPEN_BATCH = 8
_CHECKED_AT_ONCE = 2**22  # values; checking a conversion widens them to float64, which must not copy a whole file


def is_file(path: Path) -> bool:
    """Tell whether `path` names a file of tensors, by its suffix."""
    return path.suffix.lower() in TENSOR_FILES and not path.is_dir()


def read_batches(path: Path, model: GraphModule) -> list[Inputs]:
    """Return the file's tensors in the types and the batch size that an exported model takes."""
    placeholders = model.graph.find_nodes(op="placeholder")
    wanted = {node.name: value(node) for node in placeholders if is_tensor(node)}
    names = Signature.of(model).names
    # Export renames an input whose name Python has taken, as in `input_1`.
    keys = names if len(names) == len(placeholders) == len(wanted) else list(wanted)
    fakes = dict(zip(keys, wanted.values(), strict=True))
    tensors = _by_input(path, _read(path), fakes)
    parts = [_split(path, key, _converted(path, key, tensors[key], fake.dtype), fake) for key, fake in fakes.items()]
    if len({len(part) for part in parts}) > 1:
        counts = ", ".join(f"{key!r} has {len(tensors[key])}" for key in fakes)
        raise QuantizationError(f"The tensors in {path} differ in their number of samples: {counts}.")
    batches = (dict(zip(wanted, batch, strict=True)) for batch in zip(*parts, strict=True))
    return [nested(model, [batch.get(node.name, value(node)) for node in placeholders]) for batch in batches]


def read_inputs(path: Path, model: Pretrained) -> Batch:
    """Return the file's tensors by the names of a pretrained model's inputs. A single tensor needs no name."""
    names, held = model.input_names, _read(path)
    entries = held if isinstance(held, Mapping) else {names[0]: held}
    tensors = {name: tensor for name, tensor in entries.items() if isinstance(tensor, Tensor) and name != "labels"}
    if not tensors:
        raise QuantizationError(f"{path} holds no tensor of numbers. Save one for each input, under the input's name.")
    if len(tensors) == 1 and not tensors.keys() & names:
        (only,) = tensors
        tell(f"{only!r} in {path} is taken for the model's input {names[0]!r}")
        tensors = {names[0]: tensors[only]}
    if unknown := sorted(map(str, tensors.keys() - names)):
        raise QuantizationError(
            f"{model.name} has no input {unknown[0]!r}, which the data file holds. Give each tensor the name of an "
            f"input, and leave the others out. {suggest(unknown[0], names)}"
        )
    return {name: _converted(path, name, tensor, _usual_type(name, tensor, model)) for name, tensor in tensors.items()}


def _usual_type(name: str, tensor: Tensor, model: Pretrained) -> torch.dtype:
    """Return the type that a pretrained model takes for an input. It declares none, so the input's name decides."""
    is_signal = name == model.input_names[0] and model.takes != "text"
    if not name.endswith("_ids") and (is_signal or tensor.is_floating_point()):
        return torch.float32
    return tensor.dtype if tensor.dtype in (torch.int32, torch.bool) else torch.int64


def _read(path: Path) -> Any:
    pickled = functools.partial(torch.load, map_location="cpu", weights_only=True)
    readers: dict[str, Callable[[Path], Any]] = {
        ".npy": _read_arrays,
        ".npz": _read_arrays,
        ".safetensors": safetensors.torch.load_file,
        ".pt": pickled,
        ".pth": pickled,
    }
    if path.suffix.lower() not in readers:
        raise QuantizationError(
            f"Data comes as {', '.join(readers)}, and {path} is none of them. Images and text need the preprocessing "
            "of a timm or transformers model, so name one of those."
        )
    require_intact(path, MOST_DATA_BYTES)
    try:
        return readers[path.suffix.lower()](path)
    except Exception as error:
        raise QuantizationError(
            f"{path} is not a whole {path.suffix} file of plain tensors ({type(error).__name__}). If it was cut short, "
            "copy it again; otherwise save one numeric tensor per input, and no other objects."
        ) from error


def _read_arrays(path: Path) -> Tensor | dict[str, Tensor | None]:
    """Return the array of a .npy file, or those of a .npz file, with `None` for one that holds no numbers."""

    def tensor(array: Any) -> Tensor:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))

    def entry(name: str) -> Tensor | None:
        try:
            return tensor(numpy.asarray(loaded[name]))
        except (TypeError, ValueError):  # text, and objects, which stay pickled
            return None

    loaded = numpy.load(path)
    if isinstance(loaded, numpy.ndarray):
        return tensor(loaded)
    with loaded:
        return {name: entry(name) for name in loaded}


def _by_input(path: Path, held: Any, fakes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensor for each input: by its name, by its position if none has a name, or else by its shape."""
    if isinstance(held, Mapping) and "arr_0" in held and not held.keys() >= fakes.keys():
        held = [held[key] for key in itertools.takewhile(held.__contains__, map("arr_{}".format, itertools.count()))]
    if not isinstance(held, Mapping):
        parts = [item for item in (held if isinstance(held, list | tuple) else [held]) if isinstance(item, Tensor)]
        if len(parts) != len(fakes):
            raise QuantizationError(
                f"{path} holds {len(parts)} tensors, and the model takes {', '.join(fakes)}. Stack the samples."
            )
        held = dict(zip(fakes, parts, strict=True))
    if len(fakes) == 1 and not held.keys() & fakes.keys():
        ((name, fake),) = fakes.items()
        keys = [key for key, item in held.items() if isinstance(item, Tensor)]
        fitting = keys if len(keys) == 1 else [key for key in keys if _fits(held[key], fake)]
        if len(fitting) == 1:
            tell(f"{fitting[0]!r} in {path} is taken for the model's input {name!r}")
            held = {name: held[fitting[0]]}
    for name in fakes:
        if name in held and not isinstance(held[name], Tensor):
            raise QuantizationError(f"{name!r} in {path} is no tensor of numbers. Stack its samples into one.")
        if name not in held:
            has = ", ".join(map(repr, held)) or "nothing"
            raise QuantizationError(
                f"{path} has no tensor {name!r}, which the model takes. It holds {has}; rename one."
            )
    return {name: held[name] for name in fakes}


def _converted(path: Path, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the tensor in the model's type. A conversion that would change what the values mean is refused."""
    if tensor.dtype == dtype:
        return tensor
    mismatch = f"{name!r} in {path} is {type_name(tensor.dtype)}, and the model takes {type_name(dtype)}"
    if tensor.is_complex() != dtype.is_complex or tensor.is_quantized:
        raise QuantizationError(f"{mismatch}. Convert it before saving.")
    if dtype.is_complex:
        return tensor.to(dtype)
    converted = tensor.to(dtype)
    is_rounded = tensor.is_floating_point() and dtype.is_floating_point
    for before, after in zip(
        *(version.flatten().split(_CHECKED_AT_ONCE) for version in (tensor, converted)), strict=True
    ):
        lost = after.isinf() & before.isfinite() if is_rounded else after.double() != before.double()
        if lost.any():
            raise QuantizationError(
                f"{mismatch}, which cannot hold its value {before[int(lost.byte().argmax())].item()}. "
                "Check that this is the right tensor, and convert it before saving."
            )
    if dtype.is_floating_point and not is_rounded and converted.numel() and converted.abs().max() > 1:
        if tensor.element_size() <= 2 or tensor.dim() >= 4:  # how pixels and sound are stored
            raise QuantizationError(
                f"{mismatch}. Such integers are often pixels or sound that still need scaling. Apply the model's "
                f"preprocessing, and save the result as {type_name(dtype)}."
            )
        tell(f"{mismatch}: its values are used as they are, without scaling")
    return converted


def _fits(tensor: Tensor, fake: Tensor) -> bool:
    """Return whether the tensor holds samples, or whole batches, of the input's shape."""
    given, taken = tensor.shape[1:], fake.shape if tensor.dim() == fake.dim() + 1 else fake.shape[1:]
    if not tensor.dim() or len(given) != len(taken):
        return False
    return all(not isinstance(size, int) or own == size for own, size in zip(given, taken, strict=True))


def _split(path: Path, name: str, tensor: Tensor, fake: Tensor) -> list[Tensor]:
    is_stacked = tensor.dim() == fake.dim() + 1  # whole batches, one after another
    fixed = fake.shape[0] if not is_stacked and fake.dim() and isinstance(fake.shape[0], int) else None
    if not _fits(tensor, fake) or len(tensor) < (fixed or 1):
        shape = [size if isinstance(size, int) else "any" for size in fake.shape]
        raise QuantizationError(
            f"{name!r} in {path} has the shape {list(tensor.shape)}, and the model takes batches of {shape}. "
            "Save one such batch at least, joined along the first axis."
        )
    if is_stacked:
        return list(tensor)
    if fixed is None:  # export takes a dynamic size to be 2 or more
        return list(tensor.tensor_split(max(len(tensor) // min(_OPEN_BATCH, max(usual_size(fake.shape[0]), 2)), 1)))
    if spare := len(tensor) % fixed:
        tell(f"the last {spare} samples of {name!r} do not fill a batch, and are left out")
    return list(tensor[: len(tensor) - spare].split(fixed))
