"""How an exported graph takes its arguments: as the model did, whatever the order of the keys."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from opquant.core.constants import HALVES
from opquant.core.errors import QuantizationError
from opquant.core.torch_private import PyTreeCodeGen, PyTreeInfo, Signature, exported_as, pytree


class _ByName(PyTreeCodeGen):
    """Takes at most `positional` arguments by position, and sorts those that torch's interpreter is given.

    One that `widens` takes bfloat16 and float16 for float32, as the graph of a model in those types must.
    """

    def __init__(self, info: Any, positional: int | None, widens: bool = False) -> None:
        super().__init__(info)
        self.positional, self.widens = positional, widens

    def process_inputs(self, *given: Any) -> Any:  # type: ignore[override]
        """`torch.export.export` passes a graph the bare values of its keywords, in the caller's order."""
        signature, given = Signature(self.pytree_info), in_float32(given) if self.widens else given
        if len(given) != len(signature.names):
            return super().process_inputs(*given)
        named = {name: value for value in given if (name := exported_as(value)) in signature.names}
        others = [value for value in given if exported_as(value) not in named]
        if len(named) + len(others) == len(given):
            given = tuple(named[name] if name in named else others.pop(0) for name in signature.names)
        args, kwargs = signature.arguments(range(signature.info.in_spec.num_leaves))
        return pytree.tree_leaves(_sorted_like([*args, *kwargs.values()], given))

    def gen_fn_def(self, *args: Any, **kwargs: Any) -> str:
        decorator = "" if self.positional is None else f"@by_position_at_most({self.positional})\n"
        return "@widening\n" * self.widens + decorator + super().gen_fn_def(*args, **kwargs)

    def additional_globals(self) -> list[tuple[str, Any]]:
        limits = [] if self.positional is None else [("by_position_at_most", by_position_at_most)]
        return [*limits, *[("widening", widening)] * self.widens]


def take_arguments_as(model: nn.Module, graph: GraphModule, positional: int, widens: bool = False) -> None:
    """For `model`'s graph, exported with `positional` arguments and then keywords, which may have skipped some."""
    signature, limit = Signature.of(graph), positional_limit(model)
    own = [each for each in inspect.signature(model.forward).parameters.values() if each.kind < each.KEYWORD_ONLY]
    places = zip(signature.names[positional:], own[positional:], strict=False)
    skips = (index for index, (name, parameter) in enumerate(places, positional) if name != parameter.name)
    graph.graph.set_codegen(_ByName(signature.info, next(skips, limit), widens or takes_halves(model)))
    graph.recompile()


def give_signature(
    graph: Graph, names: Sequence[str], inputs: Any, outputs: Any, positional: int | None, widens: bool
) -> None:
    """`inputs` and `outputs` are pytree specs."""
    graph.set_codegen(_ByName(PyTreeInfo(list(names), inputs, outputs), positional, widens))


def positional_limit(module: nn.Module) -> int | None:
    """The place of the first parameter of the model's that its graph has skipped, if later ones follow."""
    codegen = Signature.codegen(module)
    return codegen.positional if isinstance(codegen, _ByName) else None


def takes_halves(module: nn.Module) -> bool:
    return getattr(Signature.codegen(module), "widens", False)


def in_float32(values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda each: each.float() if each.dtype in HALVES else each, values)


def widening(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Any:
        return function(*in_float32(args), **in_float32(kwargs))

    return widened


def require_named(names: Sequence[str], limit: int | None, count: int) -> None:
    """Refuse `count` positional arguments if the model would read one of them as another than the graph does."""
    if limit is not None and limit < min(count, len(names)):
        raise QuantizationError(
            f"The model was exported with keywords that skip one of its parameters, so argument {limit + 1} would be "
            f"taken for {names[limit]!r}. Pass {', '.join(names[limit:])} by name, or quantize with batches that "
            "hold the skipped argument too."
        )


def by_position_at_most(limit: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a graph's `forward`. An export is exempt, since ExecuTorch's lowering for HTP passes no keywords."""

    def decorated(forward: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(forward).parameters)[1:]

        @functools.wraps(forward)
        def checked(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_exporting():
                require_named(names, limit, len(args))
            return forward(self, *args, **kwargs)

        return checked

    return decorated


def guarded(run: Callable[..., Any], graph: GraphModule) -> Callable[..., Any]:
    """`run`, which takes the arguments of `graph`, refusing the positional ones that `graph` refuses."""

    @functools.wraps(run)
    def checked(*args: Any, **kwargs: Any) -> Any:
        require_named(names, limit, len(args))
        return run(*args, **kwargs)

    names, limit = Signature.of(graph).names, positional_limit(graph)
    try:
        inspect.signature(run).bind(*names[:limit], **dict.fromkeys(names[limit:]))
    except (TypeError, ValueError):  # another team's program may take no keywords
        return run
    return checked


def _sorted_like(template: Any, value: Any) -> Any:
    if isinstance(template, dict) and isinstance(value, dict) and template.keys() == value.keys():
        return [_sorted_like(template[key], value[key]) for key in template]
    if isinstance(template, list | tuple) and isinstance(value, list | tuple) and len(template) == len(value):
        return list(map(_sorted_like, template, value))
    return value
