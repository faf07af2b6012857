"""The operators and arguments of a graph as JSON. Reading them evaluates no text."""

import contextlib
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from opquant.core.errors import QuantizationError
from opquant.core.torch_private import HigherOrderOperator, OpOverload, OpOverloadPacket
from opquant.rules import Pattern

_ARITHMETIC = "getitem add sub mul truediv floordiv mod pow neg pos abs and_ or_ not_ lshift rshift eq ne lt le gt ge"
_SYMBOLIC = "sym_int sym_float sym_max sym_min sym_not sym_ite sym_sum sym_sqrt"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in ((operator, _ARITHMETIC), (math, "floor ceil trunc"), (torch, _SYMBOLIC))
    for name in names.split()
} | {"round": round}
_SETTINGS = (torch.dtype, torch.layout, torch.memory_format)
_OPERATOR = re.compile(r"torch\.ops(\.\w+){2,3}")
_FILE_OPERATORS = ("aten.from_file", "aten.save", "debugprims.load_tensor")  # each opens the file that it is given


def name_of(target: Any) -> str:
    """Return the name under which a node's target is saved."""
    _refuse_file_operator(target)
    if isinstance(target, OpOverload | OpOverloadPacket):
        return f"torch.ops.{target}"
    if isinstance(target, HigherOrderOperator):
        return f"torch.ops.higher_order.{target.name()}"
    name = (
        repr(target) if isinstance(target, Pattern) else next((k for k, f in _FUNCTIONS.items() if f is target), None)
    )
    if name is None:
        raise QuantizationError(
            f"The graph calls {target!r}, which cannot be saved. Make it a torch.library.custom_op."
        )
    return name


def target_of(name: str, patterns: Mapping[str, Pattern]) -> Any:
    """Return the function, pattern or registered operator that `name_of` gave this name. Nothing is imported."""
    if name in _FUNCTIONS or name in patterns:
        return _FUNCTIONS.get(name) or patterns[name]
    target: Any = None
    if _OPERATOR.fullmatch(name):
        with contextlib.suppress(AttributeError):
            target = operator.attrgetter(name.removeprefix("torch.ops."))(torch.ops)
    if not isinstance(target, OpOverload | OpOverloadPacket | HigherOrderOperator):
        remedy = "Import the package that registers it" if name.startswith("torch.") else "Pass its rule in rules="
        raise QuantizationError(f"The saved graph calls {name}, which is unknown here. {remedy}, and load again.")
    _refuse_file_operator(target)
    return target


def _refuse_file_operator(target: Any) -> None:
    packet = target.overloadpacket if isinstance(target, OpOverload) else target
    if isinstance(packet, OpOverloadPacket) and str(packet) in _FILE_OPERATORS:
        raise QuantizationError(
            f"The graph calls {packet}, and a saved result may open no other file. Hold the file's contents in a "
            "buffer of the model, and quantize that."
        )


def to_json(argument: Any) -> Any:
    """Return a node's argument as JSON. A device is not kept, since a loaded graph lies on the CPU."""
    match argument:
        case None | bool() | int() | str():
            return argument
        case float():
            return argument if math.isfinite(argument) else {"float": str(argument)}
        case list():
            return list(map(to_json, argument))
        case tuple():
            return {"tuple": list(map(to_json, argument))}
        case complex():
            return {"complex": [to_json(argument.real), to_json(argument.imag)]}
        case Node():
            return {"node": argument.name}
        case torch.device():
            return {"device": None}
        case OpOverload():
            return {"op": name_of(argument)}
    if isinstance(argument, _SETTINGS):
        return {"torch": str(argument).removeprefix("torch.")}
    raise QuantizationError(f"The graph holds a {type(argument).__name__}, which cannot be saved. Save its recipe.")


def from_json(entry: Any, nodes: Mapping[str, Node]) -> Any:
    """Rebuild a node's argument from its saved form. `nodes` resolves the names of other nodes."""
    match entry:
        case list():
            return [from_json(item, nodes) for item in entry]
        case {"tuple": items}:
            return tuple(from_json(items, nodes))
        case {"complex": parts}:
            return complex(*from_json(parts, nodes))
        case {"float": text}:
            return float(text)
        case {"node": name}:
            return nodes[name]
        case {"device": _}:
            return torch.device("cpu")
        case {"op": name}:
            return target_of(name, {})
        case {"torch": name} if isinstance(vars(torch).get(name), _SETTINGS):  # `getattr` imports some submodules
            return vars(torch)[name]
        case dict():
            raise ValueError(f"{entry} is no argument")
    return entry
