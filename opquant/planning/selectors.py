"""Which scheme the user asked for at each node."""

import enum
import fnmatch
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from opquant.core.errors import QuantizationError, suggest
from opquant.core.formats import Granularity
from opquant.core.provenance import modules, origin
from opquant.core.schemes import AUTO, Scheme
from opquant.core.torch_private import OpOverload, OpOverloadPacket


class Precedence(enum.IntEnum):
    """The kinds of selector. Where several match a node, the kind listed last wins."""

    OP = enum.auto()
    MODULE_TYPE = enum.auto()
    MODULE_NAME = enum.auto()
    NODE = enum.auto()


@dataclass(frozen=True)
class Selector:
    """A setting that gives `scheme`, or float for `None`, to some nodes.

    `match` returns a rank for those nodes, and `None` for the others. Among selectors of one precedence the highest
    rank wins, then the latest. `choices` lists the keys of this kind that would match a node, for the message when
    nothing matches.
    """

    call: str
    key: str
    precedence: Precedence
    scheme: Scheme | None
    match: Callable[[Node], int | None]
    choices: Callable[[Node], Iterable[str]]

    def __str__(self) -> str:
        return f"{self.call}({self.key!r})"


def by_node(pattern: str, scheme: Scheme | None) -> Selector:
    """Select the nodes whose names in the exported graph match the glob `pattern`."""
    _expect(pattern, str, "set_node takes a node's name")

    def match(node: Node) -> int | None:
        return 0 if fnmatch.fnmatchcase(origin(node).name, pattern) else None

    return Selector("set_node", pattern, Precedence.NODE, scheme, match, lambda node: [origin(node).name])


def by_module_name(pattern: str, scheme: Scheme | None) -> Selector:
    """Select the nodes inside any module whose path matches the glob `pattern`."""
    _expect(pattern, str, "set_module_name takes a module's path")

    def paths(node: Node) -> list[str]:
        # A container such as ModuleList is never called, so only its children stand in the stack.
        parts = [path.split(".") for path, _ in modules(node)]
        return [".".join(part[:end]) for part in parts for end in range(1, len(part) + 1)]

    def match(node: Node) -> int | None:
        # "head.*" also takes what `head` computes itself.
        return 0 if any(fnmatch.fnmatchcase(path + dot, pattern) for path in paths(node) for dot in ("", ".")) else None

    return Selector("set_module_name", pattern, Precedence.MODULE_NAME, scheme, match, paths)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def by_module_type(kind: type[nn.Module] | str, scheme: Scheme | None) -> Selector:
    """Select the nodes inside modules of a class or its subclasses, or of a class with the name `kind`."""
    _expect(kind, type | str, "set_module_type takes a module's class")
    family = [] if isinstance(kind, str) else [kind]
    for member in family:
        family += member.__subclasses__()
    names = set(map(class_name, family)) or {str(kind)}

    def match(node: Node) -> int | None:
        around = enumerate(modules(node))
        return max((depth for depth, (_, name) in around if names & {name, name.rpartition(".")[2]}), default=None)

    def choices(node: Node) -> list[str]:
        return [name.rpartition(".")[2] for _, name in modules(node)]

    return Selector(
        "set_module_type",
        kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__,
        Precedence.MODULE_TYPE,
        scheme,
        match,
        choices,
    )


def by_op(op: OpOverload | OpOverloadPacket, scheme: Scheme | None) -> Selector:
    """Select the calls of an operator, including its in-place form."""
    _expect(op, OpOverload | OpOverloadPacket, "set_op takes an operator such as torch.ops.aten.add.Tensor")

    def family(target: Any) -> tuple[str, ...]:
        # The in-place form is the same op.
        name, overload = (*str(target).split(".")[1:], "", "")[:2]
        return (
            str(target).partition(".")[0],
            name.removesuffix("_"),
            *([overload] if isinstance(op, OpOverload) else []),
        )

    def match(node: Node) -> int | None:
        return 0 if family(origin(node).target) == family(op) else None

    return Selector("set_op", str(op), Precedence.OP, scheme, match, lambda node: [str(origin(node).target)])


def _expect(key: object, kind: Any, usage: str) -> None:
    if not isinstance(key, kind):
        raise QuantizationError(f"{usage}, not {key!r}.")


@dataclass(frozen=True)
class Request:
    """The scheme for one node, or `None` for float.

    `setting` names the selector that chose the scheme, for messages. It is `None` if the default scheme applies.
    `reason` says why the target chose the scheme, where that was left to it.
    """

    scheme: Scheme | None
    setting: str | None = None
    reason: str = ""


class Selection:
    """A default scheme and the selectors that override it."""

    def __init__(self, default: Scheme | None) -> None:
        self.default = default
        self.selectors: list[Selector] = []

    def request(self, node: Node) -> Request:
        matches = [
            (selector.precedence, rank, order)
            for order, selector in enumerate(self.selectors)
            if (rank := selector.match(node)) is not None
        ]
        if not matches:
            return Request(self._default_for(node))
        winner = self.selectors[max(matches)[-1]]
        return Request(winner.scheme, str(winner))

    def _default_for(self, node: Node) -> Scheme | None:
        """Return the default scheme for `node`.

        An embedding table has as many bits as the activations, unless a selector or an algorithm gives it fewer.
        """
        if self.default is None or self.default == AUTO or node.target is not torch.ops.aten.embedding.default:
            return self.default
        bits = self.default.activation_bits
        return replace(self.default, weight_bits=bits, granularity=Granularity.CHANNEL, block_size=None)

    def require_matches(self, graph: torch.fx.Graph) -> None:
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        for selector in self.selectors:
            if all(selector.match(node) is None for node in nodes):
                known = dict.fromkeys(choice for node in nodes for choice in selector.choices(node) if choice)
                raise QuantizationError(
                    f"{selector} matches nothing in the graph. {suggest(selector.key, known)} "
                    "A folded batch norm is part of the layer before it."
                )
