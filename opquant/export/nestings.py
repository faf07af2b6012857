"""How a graph nests its arguments and results, as JSON. Reading a nesting imports nothing."""

import collections
import contextlib
import enum
import json
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from opquant.core.errors import QuantizationWarning
from opquant.core.torch_private import pytree

# A defaultdict calls its factory, so a file may name only these harmless ones.
_FACTORIES = ("bool", "dict", "float", "int", "list", "set", "str", "tuple")


def to_json(spec: Any) -> dict[str, Any]:
    """Describe a pytree spec exactly, and in plain dicts and tuples for a process that lacks the model's classes."""
    classes: set[str] = set()

    def plain(spec: Any) -> Any:
        if spec.is_leaf():
            return 0
        children = list(map(plain, spec.children()))
        kind = spec.context if isinstance(spec.context, type) else spec.type
        keys = spec.context if isinstance(spec.context, list) else None
        if keys and kind is collections.defaultdict:
            keys = keys[1]  # after the factory
        elif keys and isinstance(keys[0], list):
            keys = keys[0]  # a dataclass lists its empty fields too
        for part_type in (kind, *(type(key) for key in keys or () if isinstance(key, enum.Enum))):
            if part_type not in (tuple, list, dict):
                classes.add(f"{part_type.__module__}.{part_type.__qualname__}")
        if keys is not None and len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
            return dict(zip(keys, children, strict=True))
        return children if kind is list else tuple(children)

    fallback = pytree.treespec_dumps(pytree.tree_structure(plain(spec)))
    try:
        exact = pytree.treespec_dumps(spec)
    except (AttributeError, NotImplementedError, TypeError):
        exact = None
    return {"exact": exact, "plain": fallback, "classes": sorted(classes)}


def from_json(entry: Mapping[str, Any], warns: bool) -> Any:
    """Return the exact spec if this process has all its classes already, and otherwise the plain one."""
    if entry["exact"] is not None and (spec := _loaded(entry["exact"])) is not None:
        return spec
    if (spec := _loaded(entry["plain"])) is None:
        raise ValueError("a plain nesting names a class")
    if warns:
        classes = ", ".join(entry["classes"]) or "the model's own containers"
        message = f"The loaded graph has plain dicts and tuples in the place of {classes}."
        if entry["exact"] is not None:
            message += " To get the model's own, import its module before opquant.load."
        warnings.warn(message, QuantizationWarning, stacklevel=2)
    return spec


def _loaded(text: str) -> Any:
    """Return the spec that torch wrote as `text`, or `None` if reading it takes a class that is not here."""
    try:
        _require_known(json.loads(text)[1])
        return pytree.treespec_loads(text)
    except (NotImplementedError, TypeError):
        return None


def _require_known(node: Mapping[str, Any]) -> None:
    """Raise `NotImplementedError` if loading this spec would import a module or take an unsafe factory.

    torch imports the module of a defaultdict's factory and of each enum, and only looks all other classes up.
    """
    context = node["context"]
    if node["type"] == "collections.defaultdict":
        if context["default_factory_module"] != "builtins" or context["default_factory_name"] not in _FACTORIES:
            raise NotImplementedError
    elif isinstance(context, str | bytes) and node["type"] != "collections.namedtuple":
        with contextlib.suppress(json.JSONDecodeError):  # a registered class may have a syntax of its own
            json.loads(context, object_hook=_require_imported_enum)
    for child in node["children_spec"]:
        _require_known(child)


def _require_imported_enum(entry: dict[str, Any]) -> dict[str, Any]:
    if "__enum__" in entry:
        module, _, path = entry["fqn"].partition(":")
        member: Any = sys.modules.get(module)
        for name in path.split("."):
            member = getattr(member, "__dict__", {}).get(name)  # `getattr` would wake a module that imports lazily
        if not isinstance(member, enum.EnumType):
            raise NotImplementedError
    return entry
