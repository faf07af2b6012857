"""Reading and editing exported FX graphs."""

import abc
import contextlib
import copy
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from opquant.core.constants import HALVES, held, stored, stores_halves, to_store
from opquant.core.torch_private import FakeTensor, FakeTensorMode, OpOverload, enable_python_dispatcher, pytree, schema
from opquant.core.traits import Trait, has

aten = torch.ops.aten

ANNOTATION = "quantization_annotation"  # torchao's key in node.meta
GUARD = "_guards_fn"  # the submodule by which an exported graph checks its inputs
DEVICE_OF = torch.ops.prim.device.default
DROPOUTS = (
    *(aten.dropout.default, aten.feature_dropout.default),
    *(aten.alpha_dropout.default, aten.feature_alpha_dropout.default),
)
CLAMPS = (aten.clamp.default, aten.hardtanh.default)


class Composite(abc.ABC):
    """A node's target that stands for several operators, and so has no schema."""

    @abc.abstractmethod
    def arguments(self, node: Node) -> dict[str, Any]: ...


def arguments(node: Node) -> dict[str, Any]:
    """Return all arguments of an operator by their schema names, with the defaults filled in.

    For a pattern with a conv or linear layer, they are those of that layer.
    """
    if isinstance(node.target, Composite):
        return node.target.arguments(node)
    assert isinstance(node.target, OpOverload)
    return {
        spec.name: node.args[index] if index < len(node.args) else node.kwargs.get(spec.name, spec.default_value)
        for index, spec in enumerate(schema(node.target).arguments)
    }


def set_argument(node: Node, name: str, argument: Argument) -> None:
    """Set an operator's argument by its schema name.

    It is passed by position unless it is a keyword already, since torchao takes no tensor as a keyword.
    """
    named = arguments(node) | {name: argument}
    if name in node.kwargs:
        node.update_kwarg(name, argument)
    else:
        node.args = tuple(named.values())[: max(list(named).index(name) + 1, len(node.args))]


def per_axis(setting: int | Sequence[int], rank: int) -> list[int]:
    """Return a stride, padding or the like with one entry per axis. ATen also takes one entry for all axes."""
    return ([setting] * rank if isinstance(setting, int) else list(setting) * rank)[:rank]


def value(node: Argument) -> Any:
    """Return the fake value that export recorded for `node`: shapes and types, but no data."""
    assert isinstance(node, Node)
    return node.meta.get("val")


def example_shape(node: Node) -> list[int]:
    """Return the shape that `node` had for the example with which its graph was exported."""
    return list(map(example_size, value(node).shape))


def example_size(size: Any) -> int:
    """Return the value that a size had in the example. One that depends on the data is taken as 2."""
    return size if isinstance(size, int) else size.node.hint or 2


def is_tensor(operand: object) -> TypeGuard[Node]:
    """Tell whether `operand` is a node whose value is one tensor."""
    return isinstance(operand, Node) and isinstance(value(operand), Tensor)


def is_float(operand: object) -> TypeGuard[Node]:
    """Tell whether `operand` is a node whose value is one floating-point tensor."""
    return is_tensor(operand) and value(operand).is_floating_point()


def makes_tensors(node: Node) -> bool:
    """Tell whether `node` is an operator with tensor results, as opposed to size arithmetic or a check."""
    if node.op != "call_function" or node.target is operator.getitem or is_state_write(node):
        return False
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(value(node)))


def results(node: Node) -> list[Node]:
    """Return the nodes that hold an operator's results: the node itself, or the items taken from it."""
    if isinstance(value(node), tuple | list):
        return [user for user in node.users if user.target is operator.getitem]
    return [node]


def result_index(result: Node) -> int:
    """Return the position among its operator's results of a node from `results`."""
    index = result.args[1] if result.target is operator.getitem else 0
    assert isinstance(index, int)
    return index


def readers(node: Node) -> list[Node]:
    """Return the users that read a tensor's values, and not only its shape."""
    return [
        user
        for user in node.users
        if user.target
        not in (aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default, DEVICE_OF)
        and not is_guard(user)
        and not (is_state_write(user) and user.args[1] is not node)
    ]


def float_sources(node: Node) -> list[Node]:
    """Return the operands of `node` that are float tensors, or tuples of results."""
    return [source for source in node.all_input_nodes if is_float(source) or isinstance(value(source), tuple | list)]


def is_guard(node: Node) -> bool:
    """Tell whether `node` is the call by which an exported graph checks its inputs."""
    return node.op == "call_module" and node.target == GUARD


def is_idle_dropout(node: Node) -> bool:
    """Tell whether `node` is a dropout that is turned off. Rewrites remove those, so only training leaves one."""
    return node.target in DROPOUTS and not arguments(node)["train"]


def other_float_type(node: Node) -> torch.dtype | None:
    """Return a float type other than float32 among an operator's operands and results, if there is one."""
    tensors = filter(is_float, (*node.all_input_nodes, *results(node)))
    return next((value(tensor).dtype for tensor in tensors if value(tensor).dtype != torch.float32), None)


def is_mutable(node: Node) -> bool:
    """Tell whether `node` calls an operator that writes to an operand."""
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def is_state_write(node: Node) -> bool:
    """Tell whether `node` stores a new value in a buffer or an input."""
    return node.target is aten.copy_.default and node.all_input_nodes[0].op in ("get_attr", "placeholder")


def is_constant(operand: object) -> TypeGuard[Node]:
    """Tell whether `operand` is a stored tensor that the graph never writes."""
    return (
        isinstance(operand, Node)
        and operand.op == "get_attr"
        and isinstance(held(operand), Tensor)
        and not any(is_state_write(user) and user.args[0] is operand for user in operand.users)
    )


def weight_count(node: Node) -> int:
    """Return the number of constant weights of a linear layer or a conv, and 0 for any other node."""
    weight = arguments(node)["weight"] if has(node, Trait.LAYER) else None
    return value(weight).numel() if is_constant(weight) else 0


def owner(node: Node) -> GraphModule:
    module = node.graph.owning_module
    assert module is not None
    return module


def device_of(module: GraphModule) -> torch.device:
    """Return the device of the graph's constants, or else of its inputs, or else the CPU."""
    tensors = (held(node) for node in module.graph.find_nodes(op="get_attr"))
    fakes = map(value, module.graph.find_nodes(op="placeholder"))
    return next((tensor.device for tensor in (*tensors, *fakes) if isinstance(tensor, Tensor)), torch.device("cpu"))


def scalar(operand: object) -> float | None:
    """Return the number that a literal or a one-element constant holds, or `None` for any other operand."""
    if isinstance(operand, bool | int | float):
        return operand
    if is_constant(operand) and held(operand).numel() == 1:
        return stored(operand).item()
    return None


def clamp_bounds(node: Node) -> tuple[float, float]:
    """Return a clamp's low and high bound. One that is not a number is infinite, as are both for any other op."""
    _, low, high = arguments(node).values() if node.target in CLAMPS else (None, None, None)
    return low if isinstance(low, int | float) else -math.inf, high if isinstance(high, int | float) else math.inf


def fake_mode(module: GraphModule) -> FakeTensorMode:
    """Return the mode that the graph's fake values belong to, or a new one if it has none."""
    for node in module.graph.nodes:
        if isinstance(value(node), FakeTensor):
            return value(node).fake_mode
    return FakeTensorMode()


@contextlib.contextmanager
def faking(module: GraphModule) -> Iterator[None]:
    """Enter a context in which operators run on the graph's fake values and leave its dynamic sizes open."""
    with fake_mode(module), enable_python_dispatcher(), torch.no_grad():
        yield


def add_constant(module: GraphModule, name: str, tensor: Tensor, *, as_it_is: bool = False) -> Node:
    """Store a copy of `tensor` under a fresh name, and return a node that reads it at the insertion point.

    A tensor that was computed from parameters becomes a parameter, so that it can still be trained. With `as_it_is`,
    the tensor itself is stored, neither copied nor converted.
    """
    node = module.graph.create_node("get_attr", name)
    node.target = f"_{node.name}"
    while hasattr(module, node.target):
        node.target += "_"
    data = tensor.detach() if as_it_is else to_store(module, tensor)
    if tensor.requires_grad:
        module.register_parameter(node.target, torch.nn.Parameter(data))
    else:
        module.register_buffer(node.target, data)
    mode = fake_mode(module)
    node.meta["val"] = mode.from_tensor(held(node), static_shapes=True)
    if data.dtype in HALVES and stores_halves(module) and (as_it_is or tensor.dtype == torch.float32):
        with mode:
            node.meta["val"] = torch.empty(data.shape, device=data.device)
    return node


def own_tensors(module: GraphModule) -> None:
    """Give `module` copies of its parameters and buffers. Exported ones are the user's, and training writes them."""
    copies: dict[int, Any] = {}
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    for name, tensor in named:
        path, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(path), leaf, copy.deepcopy(tensor, copies))


def replace(old: Node, new: Node) -> None:
    """Make every user read `new`, keeping another quantizer's annotations on them valid."""
    for user in list(old.users):
        replace_operand(user, old, new)


def replace_operand(user: Node, old: Node, new: Node) -> None:
    """Make `user` read `new` in place of `old`, and update its annotation to match."""
    user.replace_input_with(old, new)
    specs = getattr(user.meta.get(ANNOTATION), "input_qspec_map", {})
    if old in specs:
        specs[new] = specs.pop(old)


def replace_with_number(node: Node, number: float) -> None:
    for user in list(node.users):
        user.args, user.kwargs = torch.fx.map_arg(
            (user.args, user.kwargs), lambda operand: number if operand is node else operand
        )


def is_annotated(node: Node) -> bool:
    """Tell whether a quantizer has claimed `node`."""
    annotation = node.meta.get(ANNOTATION)
    return annotation is not None and bool(
        annotation._annotated or annotation.input_qspec_map or annotation.output_qspec
    )


def tidy(module: GraphModule) -> None:
    """Drop dead nodes and the root's tensors that only they read, then recompile."""
    before = {str(node.target) for node in module.graph.find_nodes(op="get_attr")}
    module.graph.eliminate_dead_code()
    for name in before - {str(node.target) for node in module.graph.find_nodes(op="get_attr")}:
        if "." not in name:
            delattr(module, name)
    module.recompile()
