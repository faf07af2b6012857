"""The operators, arguments and nestings of a graph as JSON. Reading them evaluates no text."""

import math
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.core.torch_private import HigherOrderOperator, OpOverload, OpOverloadPacket, pytree
from opquant.rules import Pattern

_ARITHMETIC = "getitem add sub mul truediv floordiv mod pow neg pos abs and_ or_ not_ lshift rshift eq ne lt le gt ge"
_SYMBOLIC = "sym_int sym_float sym_max sym_min sym_not sym_ite sym_sum sym_sqrt"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in ((operator, _ARITHMETIC), (math, "floor ceil trunc"), (torch, _SYMBOLIC))
    for name in names.split()
} | {"round": round}
_SETTINGS = (torch.dtype, torch.layout, torch.memory_format)


def name_of(target: Any) -> str:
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
    if name in _FUNCTIONS or name in patterns:
        return _FUNCTIONS.get(name) or patterns[name]
    try:
        found = operator.attrgetter(name.removeprefix("torch.ops."))(torch.ops)
    except AttributeError:
        found = None
    if not isinstance(found, OpOverload | OpOverloadPacket | HigherOrderOperator):
        remedy = "Import the package that registers it" if name.startswith("torch.") else "Pass its rule in rules="
        raise QuantizationError(f"The saved graph calls {name}, which is unknown here. {remedy}, and load again.")
    return found


def to_json(argument: Any) -> Any:
    """A device is not kept: a loaded graph lies on the CPU."""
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
    match entry:
        case list():
            return [from_json(each, nodes) for each in entry]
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
        case {"torch": name} if isinstance(getattr(torch, name), _SETTINGS):
            return getattr(torch, name)
        case dict():
            raise ValueError(f"{entry} is no argument")
    return entry


def from_nesting(spec: Any) -> dict[str, Any]:
    """With a plain form beside it, for a process that does not know the model's own classes."""
    classes: list[str] = []

    def plain(spec: Any) -> Any:
        if spec.is_leaf():
            return 0
        children, kind = (
            list(map(plain, spec.children())),
            spec.context if isinstance(spec.context, type) else spec.type,
        )
        classes.extend([] if kind in (tuple, list, dict) else [f"{kind.__module__}.{kind.__qualname__}"])
        keys = spec.context if isinstance(spec.context, list) else None
        keys = keys[0] if keys and isinstance(keys[0], list) else keys  # a dataclass lists its empty fields too
        if keys is not None and len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
            return dict(zip(keys, children, strict=True))
        return children if kind is list else tuple(children)

    fallback = pytree.treespec_dumps(pytree.tree_structure(plain(spec)))
    try:
        exact = pytree.treespec_dumps(spec)
    except (NotImplementedError, TypeError):
        exact = None
    return {"exact": exact, "plain": fallback, "classes": sorted(set(classes))}


def to_nesting(entry: Mapping[str, Any], warns: bool) -> Any:
    try:
        return pytree.treespec_loads(entry["exact"])
    except (NotImplementedError, TypeError):
        remedy = " To get the model's own, import its module before opquant.load." * bool(entry["exact"])
        if warns:
            message = f"The loaded graph has plain dicts and tuples in the place of {', '.join(entry['classes'])}."
            warnings.warn(message + remedy, QuantizationWarning, stacklevel=2)
        return pytree.treespec_loads(entry["plain"])
