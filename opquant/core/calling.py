"""Making an exported graph take its arguments as the model did, whatever the order of the keywords."""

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
    """A code generator whose `forward` takes at most `positional` arguments by position.

    It also puts the arguments that torch's interpreter is given into the graph's order. With `widens`, it converts
    bfloat16 and float16 inputs to float32, as the graph of a model in those types must.
    """

    def __init__(self, info: Any, positional: int | None, widens: bool = False) -> None:
        super().__init__(info)
        self.positional, self.widens = positional, widens

    def process_inputs(self, *given: Any) -> Any:  # type: ignore[override]
        """Return the flat inputs in the order of the graph's placeholders.

        `torch.export.export` passes a graph the bare values of its keywords, in the caller's order.
        """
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
        return ("@widening\n" if self.widens else "") + decorator + super().gen_fn_def(*args, **kwargs)

    def additional_globals(self) -> list[tuple[str, Any]]:
        limits = [] if self.positional is None else [("by_position_at_most", by_position_at_most)]
        return [*limits, ("widening", widening)] if self.widens else limits


def take_arguments_as(model: nn.Module, graph: GraphModule, positional: int, widens: bool = False) -> None:
    """Make `graph` take its arguments as `model` does.

    The graph was exported with `positional` positional arguments and then keywords, which may have skipped some
    parameters. With `widens`, it converts 16-bit float inputs to float32.
    """
    signature, limit = Signature.of(graph), positional_limit(model)
    parameters = [
        parameter
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind < parameter.KEYWORD_ONLY
    ]
    places = zip(signature.names[positional:], parameters[positional:], strict=False)
    skips = (index for index, (name, parameter) in enumerate(places, positional) if name != parameter.name)
    graph.graph.set_codegen(_ByName(signature.info, next(skips, limit), widens or takes_halves(model)))
    graph.recompile()


def give_signature(
    graph: Graph, names: Sequence[str], inputs: Any, outputs: Any, positional: int | None, widens: bool
) -> None:
    """Set the parameter names of `graph`, and the pytree specs of its `inputs` and `outputs`.

    It will take at most `positional` arguments by position. With `widens`, it converts 16-bit floats to float32.
    """
    graph.set_codegen(_ByName(PyTreeInfo(list(names), inputs, outputs), positional, widens))


def positional_limit(module: nn.Module) -> int | None:
    """Return how many arguments a graph takes by position, or `None` if there is no limit.

    The limit is the position of the first parameter of the model that export has skipped, if later ones follow.
    """
    codegen = Signature.codegen(module)
    return codegen.positional if isinstance(codegen, _ByName) else None


def takes_halves(module: nn.Module) -> bool:
    """Tell whether `module` is a graph that converts bfloat16 and float16 inputs to float32."""
    return getattr(Signature.codegen(module), "widens", False)


def in_float32(values: Any) -> Any:
    """Return `values` with each bfloat16 or float16 tensor cast to float32."""
    return pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor, values
    )


def widening(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that its bfloat16 and float16 arguments are converted to float32."""

    @functools.wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Any:
        return function(*in_float32(args), **in_float32(kwargs))

    return widened


def require_named(names: Sequence[str], limit: int | None, count: int) -> None:
    """Refuse `count` positional arguments if the model and the graph would bind one to different parameters."""
    if limit is not None and limit < min(count, len(names)):
        raise QuantizationError(
            f"The model was exported with keywords that skip one of its parameters, so argument {limit + 1} would be "
            f"taken for {names[limit]!r}. Pass {', '.join(names[limit:])} by name, or quantize with batches that "
            "hold the skipped argument too."
        )


def by_position_at_most(limit: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that makes a graph's `forward` refuse more than `limit` positional arguments.

    Calls during an export are exempt, since ExecuTorch's lowering for HTP passes no keywords.
    """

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
    """Wrap `run`, which takes the arguments of `graph`, to refuse the positional ones that `graph` refuses."""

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
    """Return `value` with each dict replaced by a list of its values, in the key order of `template`."""
    if isinstance(template, dict) and isinstance(value, dict) and template.keys() == value.keys():
        return [_sorted_like(template[key], value[key]) for key in template]
    if isinstance(template, list | tuple) and isinstance(value, list | tuple) and len(template) == len(value):
        return list(map(_sorted_like, template, value))
    return value
