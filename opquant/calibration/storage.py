"""Choices, encodings and statistics as flat mappings of tensors, for safetensors files."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from opquant.calibration.encodings import Choice, Choices, Rounded
from opquant.calibration.masks import Peaks
from opquant.calibration.statistics import Calibration, Statistics
from opquant.core.formats import Encoding, Format, Granularity

Tensors = dict[str, Tensor]

_GRANULARITIES = list(Granularity)
_ESCAPED = "\0"  # stands for a "#" in a name; no graph's names hold this character


def flat(nested: Mapping[str, Mapping[str, Tensor]]) -> Tensors:
    """Return a two-level mapping as a flat one, with the two names joined by a "#"."""
    escaped = {name.replace("#", _ESCAPED): parts for name, parts in nested.items()}
    return {f"{name}#{key}": tensor for name, parts in escaped.items() for key, tensor in parts.items()}


def nested(tensors: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """Split each key at its first "#", which undoes `flat`. An inner key may have come from `flat` too."""
    groups: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        name, _, part = key.partition("#")
        groups.setdefault(name.replace(_ESCAPED, "#"), {})[part] = tensor
    return groups


def from_choices(choices: Choices) -> Tensors:
    """Flatten `choices` into named tensors, for saving."""
    return flat({name: _parts(choice) for name, choice in choices.items()})


def to_choices(tensors: Mapping[str, Tensor]) -> dict[str, Choice]:
    """Read back what `from_choices` gave."""
    return {name: _choice(parts) for name, parts in nested(tensors).items()}


def from_calibration(calibration: Calibration) -> Tensors:
    """Flatten `calibration` into named tensors, for saving."""

    def parts(value: Statistics | Peaks) -> Tensors:
        entries = {field.name: getattr(value, field.name) for field in fields(value)}
        return {name: _tensor(entry) for name, entry in entries.items() if entry is not None}

    return flat(
        {
            "tensors": flat({key: parts(seen) for key, seen in calibration.tensors.items()}),
            "peaks": flat({key: parts(peaks) for key, peaks in calibration.peaks.items()}),
            "foreign": {tie: _tensor(pair) for tie, pair in calibration.foreign.items()},
        }
    )


def to_calibration(tensors: Mapping[str, Tensor]) -> Calibration:
    """Read back what `from_calibration` gave."""

    def entries(parts: Tensors) -> dict[str, Any]:
        return {name: tensor if name == "counts" else _plain(tensor) for name, tensor in parts.items()}

    kinds = nested(tensors)
    return Calibration(
        {key: Statistics(**entries(parts)) for key, parts in nested(kinds.get("tensors", {})).items()},
        {key: Peaks(**entries(parts)) for key, parts in nested(kinds.get("peaks", {})).items()},
        {tie: (float(pair[0]), int(pair[1])) for tie, pair in kinds.get("foreign", {}).items()},
    )


def _parts(choice: Choice) -> Tensors:
    match choice:
        case Rounded():
            return {**_parts(choice.encoding), "codes": choice.codes}
        case Encoding():
            entries = vars(choice.format) | {"granularity": _GRANULARITIES.index(choice.format.granularity)}
            format = {f"format.{name}": _tensor(entry) for name, entry in entries.items() if _is_set(entry)}
            return {"scale": choice.scale, "zero_point": torch.as_tensor(choice.zero_point), **format}
        case Tensor():
            return {"offset": choice}
    return {"number": _tensor(choice)}


def _choice(parts: Tensors) -> Choice:
    if "scale" not in parts:
        return parts["offset"] if "offset" in parts else _plain(parts["number"])
    entries = {key.removeprefix("format."): _plain(part) for key, part in parts.items() if key.startswith("format.")}
    format, zero = Format(**entries | {"granularity": _GRANULARITIES[entries["granularity"]]}), parts["zero_point"]
    encoding = Encoding(format, parts["scale"], zero if zero.dim() else int(zero))
    return Rounded(encoding, parts["codes"]) if "codes" in parts else encoding


def _is_set(entry: Any) -> bool:
    return entry is not None and entry is not False


def _tensor(entry: Any) -> Tensor:
    first = entry[0] if isinstance(entry, tuple) else entry
    return torch.as_tensor(entry, dtype=torch.float64 if isinstance(first, float) else None)


def _plain(tensor: Tensor) -> Any:
    return tuple(tensor.tolist()) if tensor.dim() else tensor.item()
