"""Every private name of torch that opquant uses, each with its reason."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch

# Export removes most decompositions from its public table, among them those of LSTM and GRU.
from torch._decomp import decomposition_table

# Without the Python dispatcher, some C++ shape functions fix every dynamic size that they meet.
from torch._dispatch.python import enable_python_dispatcher

# Export raises this when a dynamic size cannot take all values of its range.
from torch._dynamo.exc import UserError, UserErrorType

# Export notes where each input came from as one of Dynamo's sources.
from torch._dynamo.source import get_local_source_name

# The types of an FX node's target have no public alias.
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

# Nodes carry fake tensors, and new nodes need theirs from the same mode. The exception says that a value was needed.
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode

# This module's functions generate the check of an exported graph's inputs, which `module()` does not always add.
from torch.export import _unlift

# An exported module orders the leaves of its arguments with this.
from torch.fx._pytree import tree_flatten_spec

# This code generator writes an exported graph's `forward`, and flattens the arguments for the interpreter.
from torch.fx.graph import _PyTreeCodeGen as PyTreeCodeGen
from torch.fx.graph import _PyTreeInfo as PyTreeInfo

# Export flattens inputs and outputs with this module; there is no public twin.
from torch.utils import _pytree as pytree

# Export traces through dispatch modes, and only this suspends them all. Only such a mode sees each read of a value.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "EXPORTED_MODE",
    "DataDependentOutputException",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "PyTreeCodeGen",
    "PyTreeInfo",
    "Signature",
    "TorchDispatchMode",
    "UserError",
    "UserErrorType",
    "adopt_contents",
    "after_deepcopy",
    "copy_names",
    "decomposition_table",
    "enable_python_dispatcher",
    "exported_as",
    "flat_arguments",
    "guard_conditions",
    "guard_for",
    "outside_tracing",
    "pytree",
    "same_storage",
    "schema",
    "shallow_copy",
    "without_overrides",
    "wrap_fake_dispatch",
]

# The attribute in which torchao's `move_exported_model_to_eval` notes the mode.
EXPORTED_MODE = "_exported_training"


class Signature(NamedTuple):
    """How an exported graph nests its arguments and results. Only its code generator knows."""

    info: Any

    @classmethod
    def of(cls, module: torch.fx.GraphModule) -> "Signature":
        return cls(module.graph._codegen.pytree_info)  # type: ignore[attr-defined]

    @staticmethod
    def codegen(module: torch.nn.Module) -> PyTreeCodeGen | None:
        """Return the code generator of an exported graph, or `None` for a module that export has not made."""
        generator = module.graph._codegen if isinstance(module, torch.fx.GraphModule) else None
        return generator if isinstance(generator, PyTreeCodeGen) else None

    @property
    def names(self) -> list[str]:
        return list(self.info.orig_args)

    def arguments(self, flat: Any) -> Any:
        """Return the values of the placeholders, nested as positional arguments and keywords."""
        return pytree.tree_unflatten(flat, self.info.in_spec)

    def results(self, flat: Any) -> Any:
        return pytree.tree_unflatten(flat, self.info.out_spec)

    def write(self, module: torch.fx.GraphModule, results: Any, dropped: Container[torch.fx.Node]) -> None:
        """Nest the results as `results` does, and take no argument for the `dropped` placeholders."""
        args, kwargs = self.arguments(module.graph.find_nodes(op="placeholder"))

        def kept(entry: Any) -> Any:
            if isinstance(entry, dict):
                return {key: kept(inner) for key, inner in entry.items() if stays(inner)}
            return type(entry)(map(kept, filter(stays, entry))) if type(entry) in (tuple, list) else entry

        def stays(entry: Any) -> bool:
            leaves = pytree.tree_leaves(entry)
            return not leaves or any(leaf not in dropped for leaf in leaves)

        names = [
            name for name, entry in zip(self.info.orig_args, (*args, *kwargs.values()), strict=True) if stays(entry)
        ]
        specs = map(pytree.tree_structure, ((kept(args), kept(kwargs)), results))
        module.graph._codegen.pytree_info = type(self.info)(names, *specs)  # type: ignore[attr-defined]


def exported_as(argument: Any) -> str | None:
    """Return the name under which `argument` was passed to the running export, if any.

    Only the sources of its fake tensors remember that name.
    """
    for leaf in pytree.tree_leaves(argument):
        environment = leaf.fake_mode.shape_env if isinstance(leaf, FakeTensor) else None
        for tracked in getattr(environment, "tracked_fakes", None) or ():
            if tracked.fake is leaf:
                return get_local_source_name(tracked.source)
    return None


def guard_for(program: torch.export.ExportedProgram, module: torch.fx.GraphModule) -> torch.nn.Module:
    """Return the guard module that checks the inputs of `module`, which is `program.module()`."""
    signature, inputs = inspect.signature(module.forward), module.graph.find_nodes(op="placeholder")
    paths = _unlift._get_input_paths(program.example_inputs, signature)
    of_ranges = _unlift._get_input_guards_for_graph(inputs, program.range_constraints, paths)
    traced = _unlift._force_gm_signature_match(
        _unlift._force_ep_signature_match(program._guards_code, paths), signature
    )
    return _unlift._convert_guards_code_to_fn([*of_ranges, *traced], paths)


def guard_conditions(guard: torch.nn.Module) -> list[str]:
    """Return the conditions that export's guard module checks. Only the messages of its generated code spell them."""
    generated, opening = inspect.getclosurevars(guard.forward).nonlocals["func"], "Guard failed: "
    messages = (text for text in generated.__code__.co_consts if isinstance(text, str) and text.startswith(opening))
    return [message.removeprefix(opening) for message in messages]


def copy_names(graph: torch.fx.Graph, twin: torch.fx.Graph) -> None:
    """Give `twin`, a deep copy of `graph`, the same node names and the same record of the names that are taken.

    FX names a copy's nodes anew, and forgets the names of erased nodes. Only a graph's namespace holds that record.
    """
    original, namespace = graph._graph_namespace, twin._graph_namespace
    for node, copied in zip(graph.nodes, twin.nodes, strict=True):
        copied.name = namespace._obj_to_name[copied] = node.name
    namespace._used_names = original._used_names | {node.name for node in graph.nodes}
    namespace._base_count = dict(original._base_count)


def shallow_copy(module: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of `module` with its own tables of tensors and submodules, which `copy.copy` would share."""
    twin = copy.copy(module)
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(twin)[table] = vars(module)[table].copy()
    return twin


def after_deepcopy(module: torch.fx.GraphModule, hook: Callable[[torch.fx.GraphModule], None]) -> None:
    """Call `hook` on each deep copy. FX builds those anew, without the attributes of the original."""
    module._register_deepcopy_hook(hook)


def adopt_contents(module: torch.fx.GraphModule, other: torch.fx.GraphModule) -> None:
    """Give `module` the graph, tensors and submodules of `other` in their order, which only these tables hold."""
    vars(module).update({table: vars(other)[table] for table in ("_modules", "_parameters", "_buffers")})
    module.graph, module.meta = other.graph, other.meta


def without_overrides() -> Any:
    """Return a context in which a composite operator runs its C++ body, where a tracer would record it whole."""
    return torch._C.DisableTorchFunction()


def flat_arguments(module: torch.fx.GraphModule, given: list[Any]) -> list[Any]:
    """Return the values of an exported module's placeholders, given the arguments of its `forward`.

    Only the module's private input spec knows their order.
    """
    spec: Any = module._in_spec
    count = spec.child(0).num_children
    return tree_flatten_spec((given[:count], dict(zip(spec.child(1).context, given[count:], strict=True))), spec)


def schema(op: OpOverload) -> Any:
    """Return the operator's signature, which is the only source of its argument names, defaults and writes."""
    return op._schema


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tell whether two tensors alias. Fake tensors have no data pointer to compare."""
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def wrap_fake_dispatch(mode: FakeTensorMode, wrapper: Callable[..., Any]) -> None:
    """Send each operator that `mode` meets to `wrapper(infer, op, args, kwargs)`, where `infer()` is torch's answer.

    Export makes the mode itself, and ExecuTorch's passes enter it last, so no other mode can stand before it.
    """
    dispatch = mode.dispatch

    def wrapped(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return wrapper(lambda: dispatch(op, types, args, kwargs), op, args, kwargs or {})

    vars(mode)["dispatch"] = wrapped


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Return a context in which torch computes real values although export is tracing."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
