"""The conditions that an exported graph puts on its inputs' sizes, in a form that a file can hold.

Export generates Python code to check them. A saved result holds each as text, such as `x.size()[1] <= 32`. That text
is parsed into a tree of arithmetic on sizes, and is never run as code.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.torch_private import Signature, guard_conditions, pytree
from opquant.export import values

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# These are the functions that torch's printer of guards can write.
_MATH = "floor ceil trunc sqrt log2 sin cos tan sinh cosh tanh asin acos atan"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
    **{f"torch.{name}": getattr(torch, name) for name in ("sym_float", "sym_int", "sym_max", "sym_min")},
    **{function.__name__: function for function in (abs, max, min, round)},
    **{name: function for name, function in SYMPY_INTERP.items() if callable(function)},
    "torch._sym_sqrt": torch.sym_sqrt,
}
_NUMBERS = {"math.inf": math.inf, "math.nan": math.nan, "inf": math.inf}
_TENSOR_METHODS = ("size", "stride", "storage_offset")


class _Term(NamedTuple):
    """One step of a condition. `detail` is a number, an input's name or a function, as `kind` says."""

    kind: str
    detail: Any = None
    operands: tuple["_Term", ...] = ()


class Guard(nn.Module):
    """A module that checks a loaded graph's inputs as export's generated code did.

    `inputs` maps each placeholder's name to its saved description: a shape, a fixed value, or neither.
    """

    _is_impure = True  # keeps FX from removing the call as dead code

    def __init__(self, inputs: Mapping[str, Any], conditions: Sequence[str]) -> None:
        super().__init__()
        self.inputs = dict(inputs)
        self.conditions = {text: _parsed(text, list(inputs)) for text in conditions}

    def forward(self, *given: Any) -> None:
        named = dict(zip(self.inputs, given, strict=True))
        for name, value in named.items():
            _require_as_described(name, value, self.inputs[name] or {})
        for text, condition in self.conditions.items():
            if not _evaluated(condition, named):
                raise AssertionError(f"Guard failed: {text}")


def conditions_of(module: GraphModule) -> list[str]:
    """Return the conditions on sizes that the graph checks, written in its placeholders' names."""
    conditions: list[str] = []
    for node in filter(fx.is_guard, module.graph.nodes):
        guard = constants.held(node)
        conditions += guard.conditions if isinstance(guard, Guard) else _from_export(module, guard)
    return list(dict.fromkeys(conditions))


def _from_export(module: GraphModule, guard: nn.Module) -> list[str]:
    """Return the conditions of export's guard module, rewritten in the placeholders' names.

    Export names an input by its place in the arguments, as in `batch['ids']`.
    """
    signature, inputs = Signature.of(module), module.graph.find_nodes(op="placeholder")
    args, kwargs = signature.arguments(range(len(inputs)))
    by_place = {
        name + pytree.keystr(path): inputs[index]
        for name, argument in zip(signature.names, (*args, *kwargs.values()), strict=True)
        for path, index in pytree.tree_leaves_with_path(argument)
    }
    fixed = {node.name for node in inputs if isinstance(fx.value(node), int | float | str)}
    renaming, conditions = _Renaming({place: node.name for place, node in by_place.items()}), []
    for original in guard_conditions(guard):
        try:
            tree = renaming.visit(ast.parse(original, mode="eval"))
            if fixed.intersection(part.id for part in ast.walk(tree) if isinstance(part, ast.Name)):
                continue  # `Guard` compares such an argument with its description
            _parsed(text := ast.unparse(tree), [node.name for node in inputs])
        except (SyntaxError, ValueError, RecursionError) as error:
            raise QuantizationError(
                f"The graph holds only for inputs with {original}, and that condition cannot be saved. Fix the sizes "
                "that it names with dynamic_shapes=, or save the recipe."
            ) from error
        conditions.append(text)
    return conditions


class _Renaming(ast.NodeTransformer):
    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and (name := self._names.get(ast.unparse(node))):
            return ast.Name(name)
        return self.generic_visit(node)


def _parsed(text: str, names: Sequence[str]) -> _Term:
    """Parse a condition into a tree of terms.

    Raise `ValueError` or `SyntaxError` for anything but arithmetic on the sizes of the inputs with these `names`.
    """

    def terms(*nodes: ast.expr) -> tuple[_Term, ...]:
        return tuple(map(term, nodes))

    def term(node: ast.expr) -> _Term:
        match node:
            case ast.Constant(value=int() | float() as number):
                return _Term("number", number)
            case ast.Name(id=name) if name in names:
                return _Term("input", name)
            case ast.Name() | ast.Attribute() if ast.unparse(node) in _NUMBERS:
                return _Term("number", _NUMBERS[ast.unparse(node)])
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _Term("call", _OPERATORS[type(op)], terms(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _Term("call", _OPERATORS[type(op)], terms(left, right))
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return _Term("call", _OPERATORS[type(op)], terms(left, right))
            case ast.BoolOp(op=op, values=operands):
                return _Term("and" if isinstance(op, ast.And) else "or", None, terms(*operands))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return _Term("if", None, terms(test, body, orelse))
            case ast.Subscript(value=ast.Call() as sizes, slice=axis):
                return _Term("call", operator.getitem, terms(sizes, axis))
            case ast.Call(func=function, args=operands, keywords=[]) if ast.unparse(function) in _FUNCTIONS:
                return _Term("call", _FUNCTIONS[ast.unparse(function)], terms(*operands))
            case ast.Call(func=ast.Attribute(value=tensor, attr=name), args=[], keywords=[]) if name in _TENSOR_METHODS:
                return _Term("method", name, terms(tensor))
        raise ValueError(f"{text!r} is no condition on the inputs' sizes")

    return term(ast.parse(text, mode="eval").body)


def _evaluated(term: _Term, inputs: Mapping[str, Any]) -> Any:
    if term.kind == "number":
        return term.detail
    if term.kind == "input":
        return inputs[term.detail]
    if term.kind == "if":
        test, body, orelse = term.operands
        return _evaluated(body if _evaluated(test, inputs) else orelse, inputs)
    operands = (_evaluated(operand, inputs) for operand in term.operands)
    if term.kind == "and":
        return all(operands)
    if term.kind == "or":
        return any(operands)
    if term.kind == "method":
        return getattr(next(operands), term.detail)()
    return term.detail(*operands)


def _require_as_described(name: str, value: Any, description: Mapping[str, Any]) -> None:
    if "shape" in description:
        sizes = [size if isinstance(size, int) else "any" for size in description["shape"]]
        pairs = zip(sizes, value.shape, strict=False)
        if len(sizes) != value.dim() or any(wanted != "any" and wanted != size for wanted, size in pairs):
            raise AssertionError(f"The graph takes the shape {sizes} for {name}, not {list(value.shape)}.")
    if "fixed" in description:
        fixed = values.from_json(description["fixed"], {})
        are_both_nan = isinstance(fixed, float) and math.isnan(fixed) and math.isnan(value)
        if value != fixed and not are_both_nan:
            raise AssertionError(f"The graph takes {fixed!r} for {name}, not {value!r}.")
