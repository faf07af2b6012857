"""Replacing in-place writes by pure operators.

A quantized reader gets a copy of its operand, so it would miss a later write. Afterwards the only writes left are
one `copy_` per changed buffer or input, at the end of the graph.

torch's own functionalization traces the graph again. That renames the nodes which selectors and recipes name, and drops
another quantizer's annotations.
"""

import copy
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.diagnostics import place
from opquant.core.errors import QuantizationError
from opquant.core.graph import DROPOUTS
from opquant.core.provenance import inherit, module_path, origin
from opquant.core.torch_private import OpOverload, same_storage, schema
from opquant.core.traits import Trait, ops
from opquant.rewrites.splice import Call, emit

aten = torch.ops.aten

# Views that show all of their operand, in its order.
_SAME_ORDER = (
    *DROPOUTS,
    *ops(Trait.RESHAPE),
    *(aten.view.default, aten.view_as.default, aten.reshape_as.default),
    *(aten.alias.default, aten.detach.default, aten.contiguous.default),
    *(aten.to.dtype, aten.to.device, aten.to.dtype_layout),
)


def remove_writes(module: GraphModule) -> None:
    """Replace in-place ops by pure ones, and store each changed buffer or input once, at the end of the graph."""
    if any(map(_destination, module.graph.nodes)):
        _Functionalizer(module).run()


def copy_what_is_overwritten(module: GraphModule) -> None:
    """Insert a copy wherever a view of a buffer's old contents is read after the write to that buffer.

    The model's own copy may be gone by then, since the rewrites drop copies.
    """
    writes = [
        node
        for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        if fx.is_state_write(node)
    ]
    holders = {write.args[0] for write in writes}
    late = [(write, write.all_input_nodes[-1]) for write in writes]
    late += [(module.graph.output_node(), result) for result in module.graph.output_node().all_input_nodes if writes]
    for reader, tensor in late:
        root = tensor
        while (source := _viewed(root)) is not None:
            root = source
        if root in holders and not (reader in writes and root is reader.args[0]):
            with module.graph.inserting_before(writes[0]):
                (clone,) = emit(module, Call(aten.clone.default, tensor), tensor) or [tensor]
            reader.replace_input_with(tensor, clone)
            module.recompile()


def _destination(node: Node) -> Node | None:
    """Return the tensor that `node` writes to in place, or `None` if it writes nothing or is already annotated."""
    if not fx.is_mutable(node) or fx.is_annotated(node):
        return None
    assert isinstance(node.target, OpOverload)
    named = fx.arguments(node)
    written = (named[spec.name] for spec in schema(node.target).arguments if spec.is_write)
    return next((operand for operand in written if isinstance(operand, Node)), None)


def _pure_form(op: OpOverload) -> OpOverload | None:
    """Return the out-of-place overload of an in-place operator, such as `add` for `add_`, if there is one."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(spec.name, str(spec.type)) for spec in schema(overload).arguments[1:]]

    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((pure for pure in overloads if not schema(pure).is_mutable and signature(pure) == signature(op)), None)


def _viewed(node: Node) -> Node | None:
    """Return the node whose memory `node` shares, or `None` if `node` is not a view."""
    if node.op != "call_function" or not node.all_input_nodes:
        return None
    source = node.all_input_nodes[0]
    if node.target is operator.getitem:
        return source if _viewed(source) else None
    if not isinstance(node.target, OpOverload) or not fx.is_tensor(source) or not schema(node.target).returns:
        return None
    # In eval mode a dropout returns its operand, though its schema does not say so.
    if schema(node.target).returns[0].alias_info is None and node.target not in DROPOUTS:
        return None
    if not fx.is_tensor(node):
        return source
    # Operators such as reshape and `to` copy only when they must.
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fx.value)
    with fx.faking(fx.owner(node)):
        return source if same_storage(node.target(*args, **kwargs), fx.value(source)) else None


class _Functionalizer:
    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._pending = set(module.graph.nodes)
        self._fresh: set[Node] = set()  # the contents of a tensor after a write: never a view of anything
        self._state: dict[Node, Node] = {}  # from the latest contents of a buffer or an input to its node

    def run(self) -> None:
        graph = self._module.graph
        for node in list(graph.nodes):
            self._pending.discard(node)
            if (destination := _destination(node)) is not None:
                with graph.inserting_before(node.next):
                    self._remove(node, destination)
        for contents, holder in self._state.items():
            with graph.inserting_before(graph.output_node()):
                graph.call_function(aten.copy_.default, (holder, contents)).meta["val"] = fx.value(holder)
            if holder.op == "get_attr":
                # An exported buffer is the user's own, and calibration is about to write to it.
                path, _, name = str(holder.target).rpartition(".")
                setattr(self._module.get_submodule(path), name, copy.deepcopy(fx.stored(holder)))

    def _remove(self, node: Node, destination: Node) -> None:
        chain = [destination]
        while chain[-1] not in self._fresh and (source := _viewed(chain[-1])) is not None:
            chain.append(source)
        root = chain[-1]
        is_state = root in self._state or root.op in ("get_attr", "placeholder")
        assert isinstance(node.target, OpOverload)
        pure = _pure_form(node.target)
        if pure is None:
            if is_state or any(len(member.users) > 1 for member in chain):
                raise QuantizationError(
                    f"{node.target} at {place(node.name, module_path(node))} writes to a tensor that is read "
                    "elsewhere, and has no pure form. Make the model use the operator's result instead."
                )
            return
        inherit(node, node)
        for spec in schema(pure).arguments[1:]:  # the pure form may lack a default that export relied on
            if not spec.has_default_value() and not spec.kwarg_only:
                fx.set_argument(node, spec.name, fx.arguments(node)[spec.name])
        node.target = pure
        if torch.Tag.inplace_view in origin(node).target.tags or pure is aten.detach.default:
            return
        later = list(node.users)
        contents = self._typed(node, destination)
        for view in chain[:-1]:
            if fx.is_tensor(view):
                contents = self._written_back(node, view, contents)
        self._fresh.add(contents)
        if is_state:
            self._state[contents] = self._state.pop(root, root)
        renewed = self._renew(root, contents)
        for user in later:
            user.replace_input_with(node, renewed[destination])

    def _add(self, write: Node, call: Call) -> Node:
        added = emit(self._module, call, write)
        assert added is not None
        return added[0]

    def _typed(self, node: Node, destination: Node) -> Node:
        """Return `node`, cast to the type of `destination` if needed.

        A write keeps that type, but its pure form may promote.
        """
        wanted = fx.value(destination).dtype
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fx.value)
        with fx.faking(self._module):
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        return node if fx.value(node).dtype == wanted else self._add(node, Call(aten.to.dtype, node, wanted))

    def _written_back(self, write: Node, view: Node, contents: Node) -> Node:
        """Return the tensor that `view` was taken from, with `contents` in the viewed part."""
        op = view.all_input_nodes[0] if view.target is operator.getitem else view
        base, *settings = op.args
        if op.target in (aten.slice.Tensor, aten.select.int):
            scatter = aten.slice_scatter if op.target is aten.slice.Tensor else aten.select_scatter
            return self._add(write, Call(scatter.default, base, contents, *settings, **op.kwargs))

        def scattered(base: Tensor, contents: Tensor, *settings: Any) -> Tensor:
            def through(tensor: Tensor) -> Tensor:
                seen = op.target(tensor, *settings, **op.kwargs)  # type: ignore[operator]
                return seen if op is view else seen[view.args[1]]

            if op.target in _SAME_ORDER:
                return contents.reshape(base.shape)
            places = through(torch.arange(base.numel(), device=base.device).view(base.shape))
            return base.flatten().index_put((places.flatten(),), contents.flatten()).reshape(base.shape)

        return self._add(write, Call(scattered, base, contents, *settings))

    def _renew(self, root: Node, contents: Node) -> dict[Node, Node]:
        """Take every view of `root` again from its new `contents`, for the nodes not yet visited.

        Return a map from each old node to its new one.
        """
        renewed = {root: contents}
        stale = [root]
        for old in stale:
            for user in list(old.users):
                if user in self._pending:
                    user.replace_input_with(old, renewed[old])
                elif user not in renewed and user not in self._fresh and _viewed(user) is old:
                    renewed[user] = self._module.graph.node_copy(user, lambda source: renewed.get(source, source))
                    stale.append(user)
        return renewed
