"""Describing what a user's functions and classes do, so that an edit to them is noticed.

The description is of their bytecode, and not of their file. So it works in a notebook, and an edit to a comment or to
another part of the script changes nothing.
"""

import dataclasses
import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

# The code of these libraries is not described, since their versions identify it.
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"numpy", "opquant", "torch", "torchao"}
_LITERALS = (bool, int, float, complex, str, bytes, type(None))
_NO_BEHAVIOUR = ("__doc__", "__firstlineno__", "__module__")


def code_of(roots: Iterable[Any]) -> list[str]:
    """Describe each function or class among `roots`, with the helpers and constants that it names.

    Lists, dicts and other things that change while a program runs are left out. So is the code of an installed
    package, unless a root comes from it.
    """
    described = set()
    for root in {id(root): root for root in roots}.values():
        described.add("\n".join(_Walk().of(root)))
    return sorted(described - {""})


class _Walk:
    """A traversal of the code and constants that one root refers to."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._package: str | None = None  # the package of the first function or class

    def of(self, value: Any, has_owner: bool = False) -> Iterator[str]:
        """Yield the lines that describe `value`.

        A literal counts only with `has_owner`, which says that it belongs to a function or class that is described.
        """
        if isinstance(value, _LITERALS):
            if has_owner:
                yield repr(value)
        elif isinstance(value, frozenset):  # whose order differs between processes
            yield from sorted(line for member in value for line in self.of(member, has_owner))
        else:
            yield from self._of_object(value, has_owner)

    def _of_object(self, value: Any, has_owner: bool) -> Iterator[str]:
        parts: Iterable[Any] = ()
        if isinstance(value, tuple):
            parts = value
        elif isinstance(value, functools.partial):
            parts = (value.func, value.args, *value.keywords.items())
        elif isinstance(value, MethodType | staticmethod | classmethod):
            parts = (value.__func__,)
        elif isinstance(value, property):
            parts = (value.fget,)
        elif isinstance(value, CodeType):
            parts, has_owner = (value.co_code, value.co_names, value.co_consts), True
        elif id(value) not in self._seen:
            self._seen[id(value)] = value  # held, so that no other object gets its id
            if isinstance(value, FunctionType | type):
                if self._is_the_users(value):
                    parts, has_owner = _parts_of_class(value) if isinstance(value, type) else _parts_of(value), True
            elif dataclasses.is_dataclass(value):
                parts = (type(value), *(getattr(value, field.name, None) for field in dataclasses.fields(value)))
            elif callable(value):
                parts = (type(value), getattr(value, "__dict__", {}).get("__wrapped__"))
        for part in parts:
            yield from self.of(part, has_owner)

    def _is_the_users(self, value: FunctionType | type) -> bool:
        package = str(value.__module__).partition(".")[0]
        if package in _LIBRARIES:
            return False
        self._package = self._package or package
        file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
        return package == self._package or not ("site-packages" in file or "dist-packages" in file)


def _parts_of_class(kind: type) -> list[Any]:
    return [*kind.__bases__, *(pair for pair in vars(kind).items() if pair[0] not in _NO_BEHAVIOUR)]


def _parts_of(function: FunctionType) -> list[Any]:
    """Return a function's code and defaults, and the outer variables and module members that it reads.

    A variable that the function assigns, such as a counter, is state and is left out.
    """
    instructions = list(_instructions(function.__code__))
    assigned = {step.argval for step in instructions if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    variables = {
        step.argval: function.__globals__.get(step.argval) for step in instructions if step.opname == "LOAD_GLOBAL"
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # it has no value yet
            continue
    named = [value for name, value in variables.items() if name not in assigned]
    attributes = dict.fromkeys(step.argval for step in instructions if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    modules = [module for module in named if isinstance(module, ModuleType)]
    own_modules = [module for module in modules if module.__name__.partition(".")[0] not in _LIBRARIES]
    members = [inspect.getattr_static(module, name, None) for module in own_modules for name in attributes]
    return [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).items(), *named, *members]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
