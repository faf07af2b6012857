"""Fixing a converted graph to the shapes of one example, for backends that compile static shapes."""

import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from opquant.core import graph as fx
from opquant.core import size_conditions
from opquant.core.constants import copy_of
from opquant.core.errors import QuantizationError, first_line
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip
from opquant.core.qdq import is_quantize, quantized_constant, read_encoding
from opquant.core.scales import range_encoding
from opquant.core.schemes import Scheme
from opquant.core.shape_cache import cache_shapes
from opquant.core.torch_private import FakeTensorMode, OpOverload, UserError, UserErrorType, flat_arguments
from opquant.core.traits import Trait, has
from opquant.rewrites import cleanup, decompose, engine, portable
from opquant.rewrites.engine import Rewrite
from opquant.rewrites.splice import Call

aten = torch.ops.aten

_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


class Specialized(NamedTuple):
    """An exported program, with its example as positional inputs and the names of those inputs."""

    program: ExportedProgram
    inputs: Inputs
    names: list[str]


def specialized(
    module: GraphModule,
    example: Inputs,
    kept_whole: Container[object] | None,
    dynamic_shapes: Any = None,
    edit: Callable[[GraphModule], None] = lambda _: None,
) -> Specialized:
    """Export `module` with the sizes of `example`, except for those that `dynamic_shapes` leaves dynamic.

    `edit` is called on a copy of the module just before the export.

    Operators that stay in float are decomposed, since lowering would lose track of their parts. That includes the
    operators in `kept_whole`, which lowering itself would keep. If `kept_whole` is `None`, the only operators replaced
    are those that ExecuTorch's runtime has no kernel for.
    """
    try:
        named = inspect.signature(module.forward).bind(*example.args, **example.kwargs).arguments
        inputs = Inputs(tuple(named.values()), {}).map(torch.clone)
        fixes = dynamic_shapes is None
        dynamic = fixes and any(isinstance(fx.value(node), torch.SymInt) for node in module.graph.nodes)
        # Copying also drops the hook with which a loaded graph requires its keyword arguments.
        module = copy_of(module)
        module.meta.clear()  # export would hand it on to the program
        lacks_kernels = any(node.target in portable.SUBSTITUTES for node in module.graph.nodes)
        if dynamic or (fixes and lacks_kernels):
            fix_sizes(module, inputs)
        if dynamic or lacks_kernels or (kept_whole is not None and any(map(is_off_chip, module.graph.nodes))):
            engine.walk(module, lambda node: _float_parts(node, kept_whole))
        edit(module)
        cache_shapes(program := _exported(module, inputs, dynamic_shapes))
        return Specialized(program, inputs, list(named))
    except Exception as error:
        raise QuantizationError(
            f"The model cannot be exported for the example {example}"
            f"{'' if dynamic_shapes is None else ' with these dynamic_shapes'}: {first_line(error)}. Pass an example "
            "like the calibration batches, or name the sizes that differ in dynamic_shapes= when quantizing."
        ) from error


def _exported(module: GraphModule, inputs: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    """Export `module`, and accept conditions on its dynamic sizes that always hold although export cannot prove it.

    A pool with `ceil_mode` has such a condition: `2 * ((height - 1) // 2) < height`.
    """
    try:
        return torch.export.export(module, inputs.args, dynamic_shapes=dynamic_shapes)
    except UserError as error:
        if error.error_type is not UserErrorType.CONSTRAINT_VIOLATION:
            raise
    program = torch.export.export(
        module, inputs.args, dynamic_shapes=dynamic_shapes, prefer_deferred_runtime_asserts_over_guards=True
    )
    size_conditions.discharge(program)
    return program


def reduced_to(
    module: GraphModule,
    has_op: Callable[[Node], bool],
    rewrites: Sequence[Rewrite],
    leaves: Sequence[Any] | None = None,
) -> GraphModule:
    """Return a copy of `module` with fixed sizes, for a backend that writes its file from the graph itself.

    Each op that `has_op` refuses goes through `rewrites`, or else is decomposed, whether it is quantized or not. An op
    that neither can replace stays. `leaves` are the values for the placeholders, and default to the sizes of the
    example with which the graph was exported.
    """
    module, placeholders = copy_of(module), module.graph.find_nodes(op="placeholder")
    if any(
        isinstance(size, torch.SymInt) for node in filter(fx.is_tensor, placeholders) for size in fx.value(node).shape
    ):
        _fix_flat_sizes(module, list(map(_as_exported, placeholders)) if leaves is None else leaves)
    for device in module.graph.find_nodes(op="call_function", target=fx.DEVICE_OF):
        fx.replace_with_number(device, fx.value(device.args[0]).device)
    in_float, offered = Scheme("float", None, None), (*cleanup.REWRITES, *rewrites)

    def visit(node: Node) -> Iterable[Call | Node | None]:
        if isinstance(node.target, OpOverload) and fx.makes_tensors(node) and not has_op(node):
            yield from (own.match(node, in_float) for own in offered if not own.ops or node.target in own.ops)
            yield portable.SUBSTITUTES[node.target](node) if node.target in portable.SUBSTITUTES else None
            if not has(node, Trait.CONV | Trait.TRANSPOSED_CONV):  # which only decompose into their general overload
                yield decompose.call(node, core_too=True)

    engine.walk(module, visit)
    return module


def _as_exported(placeholder: Node) -> Any:
    fake = fx.value(placeholder)
    if not fx.is_tensor(placeholder):
        return fake
    return torch.empty(fx.example_shape(placeholder), dtype=fake.dtype, device=fake.device)


def fix_sizes(module: GraphModule, inputs: Inputs) -> None:
    """Replace each symbolic size in `module` by its value for `inputs`."""
    _fix_flat_sizes(module, flat_arguments(module, list(inputs.args)) if hasattr(module, "_in_spec") else inputs.args)


def _fix_flat_sizes(module: GraphModule, leaves: Sequence[Any]) -> None:
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    flat = [mode.from_tensor(leaf, static_shapes=True) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    for node in module.graph.nodes:
        node.meta.pop("unbacked_bindings", None)  # these name the symbols of the earlier export
    FakeTensorProp(module, mode).propagate_dont_convert_inputs(*flat)
    for node in list(module.graph.nodes):
        node.meta.pop(fx.ANNOTATION, None)
        if node.op == "call_function" and isinstance(number := fx.value(node), int | float):
            fx.replace_with_number(node, number)
    for node in list(module.graph.nodes):
        if node.target in _ARITHMETIC and isinstance(node.args[1], int | float):
            _quantize_size_operand(module, node, node.args[1])


def _quantize_size_operand(module: GraphModule, node: Node, number: float) -> None:
    """Turn a size that is an operand, as in `x / x.shape[1]`, into a quantized constant.

    The chip needs an encoding for the operand, whose value is known only once the sizes are fixed.
    """
    for quantizer in filter(is_quantize, list(node.users)[:1]):
        encoding = range_encoding(read_encoding(quantizer).format, number, number)
        with module.graph.inserting_before(node):
            values = torch.full([1] * fx.value(node).dim(), float(number), device=fx.value(node).device)
            node.update_arg(1, quantized_constant(module, node, encoding.quantize(values), encoding))


def _float_parts(node: Node, kept_whole: Container[object] | None) -> Iterable[Call | None]:
    if node.target in portable.SUBSTITUTES and (kept_whole is None or is_off_chip(node)):
        yield portable.SUBSTITUTES[node.target](node)
    if kept_whole is not None and is_off_chip(node) and isinstance(node.target, OpOverload) and fx.makes_tensors(node):
        yield decompose.call(node, core_too=node.target in kept_whole)


def lowered_ops(node: Node) -> set[str]:
    """Return the names of the operators that `node` becomes in ExecuTorch's edge dialect."""
    module = GraphModule({}, Graph())
    sources = {source: module.graph.placeholder(source.name) for source in node.all_input_nodes}
    for source, placeholder in sources.items():
        placeholder.meta["val"] = fx.value(source)
    alone = module.graph.node_copy(node, sources.__getitem__)
    items = [module.graph.node_copy(item, lambda _: alone) for item in fx.results(node) if item is not node]
    module.graph.output(items or [alone])
    ops: set[Any] = {part.target for part in lowered_parts(module, folds=True)}
    # Edge has no views, only copies.
    return {f"{op.overloadpacket}_copy.{op.__name__.partition('.')[2]}" if op.is_view else str(op) for op in ops}


def lowered_parts(
    module: GraphModule, stays_whole: Callable[[Node], bool] = lambda _: False, folds: bool = False
) -> list[Node]:
    """Decompose the operators of `module` in place as lowering would, and return those that are then left.

    Lowering itself `folds` no constants.
    """

    def is_operator(node: Node) -> bool:
        return isinstance(node.target, OpOverload) and fx.makes_tensors(node)

    engine.walk(
        module, lambda part: [decompose.call(part)] if is_operator(part) and not stays_whole(part) else [], folds
    )
    return list(filter(is_operator, module.graph.nodes))
