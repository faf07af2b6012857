"""Letting a model read the constants that it keeps in tensors, while it is exported.

Export hides the values of buffers, so it cannot follow `if self.flag:`, and gives `F.pad(x, (self.padding, 0))` a size
that depends on data. A buffer or a tensor attribute that the model never writes is a constant, and so is whatever is
computed from such constants and from sizes.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from opquant.core.ownership import tensors_by_path
from opquant.core.torch_private import FakeTensor, OpOverload, TorchDispatchMode, outside_tracing, pytree, schema
from opquant.quantizer.length_arithmetic import Ratio, ratio_of, result_of

aten = torch.ops.aten

Memory = UntypedStorage | None  # what a tensor shares with its views; a sparse one has none

_NUMBER_READS = (aten.item.default, aten._local_scalar_dense.default)
_MOST_ELEMENTS = 2**20  # of a tensor that is computed beside the trace; a mask of 1024 by 1024 fits


def with_constants(
    export: Callable[[], ExportedProgram], model: nn.Module, state: Collection[str]
) -> tuple[ExportedProgram, set[str]]:
    """Return the program that `export` makes of `model`, and the paths of the tensors that it took as constants.

    The tensors at the paths in `state` are none. A model that reads no constant is exported once, with no mode.
    """
    plain = None
    with contextlib.suppress(Exception):  # the next export fails too, at the first line that is really at fault
        if not _reads_constants(plain := export()):
            return plain, set()
    tensors = tensors_by_path(model)
    variables = {_memory(tensors[path]) for path in state if path in tensors}
    while True:
        reads = _ConstantReads(model, variables, fixes_sizes=plain is None)
        try:
            with reads.watching():
                program = export()
        except Exception:
            if plain is None:
                raise
            return plain, set()
        if reads.read.isdisjoint(reads.written):
            return program, {path for path, tensor in tensors.items() if _memory(tensor) in reads.read}
        variables |= reads.written  # only the end of a call shows that a tensor is written after it was read


def _reads_constants(program: ExportedProgram) -> bool:
    """Tell whether `program` reads a number from a tensor that does not depend on the values of its inputs."""
    varying: set[Node] = set()
    for node in program.graph.nodes:
        is_input = node.op == "placeholder" and node.name in program.graph_signature.user_inputs
        if is_input or (node.target is not aten.sym_size.int and not varying.isdisjoint(node.all_input_nodes)):
            varying.add(node)
        elif node.target in _NUMBER_READS:
            return True
    return False


@dataclass(frozen=True)
class _Known:
    """The value of a traced tensor, or of a dynamic size, for the example."""

    value: Any
    sources: frozenset[Memory] = frozenset()  # the model's tensors that it is computed from
    sizes: tuple[torch.SymInt, ...] = ()  # the dynamic sizes that it is computed from
    ratio: Ratio | None = None  # the value for any such sizes
    writes: int = 0  # how often its memory had been written when it had that value


class _ConstantReads(TorchDispatchMode):
    """A mode for one export of `model`, which computes constants beside the trace and answers each read of one.

    With `fixes_sizes`, reading a value that `length_arithmetic` cannot express makes its dynamic sizes static.
    Afterwards `read` holds the tensors that were taken as constants, and `written` those that the model writes.
    """

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, variables: Collection[Memory], fixes_sizes: bool) -> None:
        super().__init__()
        self.read, self.written = set[Memory](), set[Memory]()
        self._model, self._variables, self._fixes_sizes = model, variables, fixes_sizes
        self._real = tensors_by_path(model)
        self._known = WeakIdKeyDictionary()
        self._owners: dict[Memory, Memory] = {}  # from a fake tensor to the real one that it stands for
        self._writes = Counter[Memory]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.cond` could not trace its branches

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Be active during the model's `forward` only, since export has swapped its buffers for fake ones then."""
        with contextlib.ExitStack() as hooks:
            active = hooks.enter_context(contextlib.ExitStack())
            hooks.enter_context(self._model.register_forward_pre_hook(lambda *_: self._start(active), prepend=True))
            hooks.enter_context(self._model.register_forward_hook(lambda *_: active.close(), always_call=True))
            yield

    def _start(self, active: contextlib.ExitStack) -> None:
        before = {}
        for path, tensor in tensors_by_path(self._model).items():
            if (real := self._real.get(path)) is not None:
                before[path] = _memory(tensor)
                self._owners[before[path]] = _memory(real)
                self._known[tensor] = self._stored(real)

        def note_assignments() -> None:
            after = {path: _memory(tensor) for path, tensor in tensors_by_path(self._model).items()}
            self.written |= {self._owners[memory] for path, memory in before.items() if after.get(path) is not memory}

        active.callback(note_assignments)
        active.enter_context(self)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        call = _Call(op, args, kwargs, self._lookup)
        if call.is_constant and torch.Tag.data_dependent_output in op.tags:
            is_whole = op in _NUMBER_READS and not args[0].is_floating_point()
            ratio = call.known[id(args[0])].ratio if is_whole else None
            if ratio or not call.sizes or self._fixes_sizes:
                self.read |= call.sources
                number = ratio.top() if ratio else call.computed(fixes_sizes=True)
                return bool(number) if ratio and args[0].dtype == torch.bool else number
        result = op(*args, **kwargs)
        results = _tensors(result)
        for target in call.targets:
            self._writes[_memory(target)] += 1
            self.written.add(self._owner(target))
        if op.is_view and op is not aten.lift_fresh.default and (owner := self._owner(args[0])) is not None:
            self._owners |= dict.fromkeys(map(_memory, results), owner)  # a plain attribute stays real, its views not
        if call.is_constant and results and all(map(_is_small, results)):
            ratio = call.ratio(results[0])
            for tensor, value in zip(results, _tensors(call.computed()), strict=True):
                self._known[tensor] = _Known(value, call.sources, call.sizes, ratio, self._writes[_memory(tensor)])
        return result

    def _owner(self, tensor: Tensor) -> Memory:
        return self._owners.get(_memory(tensor)) if isinstance(tensor, FakeTensor) else _memory(tensor)

    def _stored(self, real: Tensor) -> _Known | None:
        memory = _memory(real)
        is_weight = real.requires_grad or (isinstance(real, nn.Parameter) and real.dim() > 1)
        is_variable = is_weight or real.is_meta or memory is None or memory in self._variables
        return None if is_variable else _Known(real, frozenset([memory]))

    def _lookup(self, operand: Any) -> _Known | None:
        if not isinstance(operand, Tensor):
            is_size = isinstance(operand, torch.SymInt) and operand.node.has_hint()
            return _Known(operand.node.hint, sizes=(operand,), ratio=ratio_of(operand)) if is_size else None
        known = self._known.get(operand) if isinstance(operand, FakeTensor) else self._stored(operand)
        return known if known and known.writes == self._writes[_memory(operand)] else None


class _Call:
    """One call of an operator, with what is known of its operands. `targets` are those that it writes."""

    def __init__(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any], lookup: Callable[[Any], Any]) -> None:
        self._op, self._args, self._kwargs = op, args, kwargs
        kinds = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
        found = {id(leaf): lookup(leaf) for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, kinds)}
        self.known: dict[int, _Known] = {key: known for key, known in found.items() if known}
        self.is_constant = len(self.known) == len(found) and torch.Tag.nondeterministic_seeded not in op.tags
        self.sources = frozenset(source for known in self.known.values() for source in known.sources)
        self.sizes = tuple({id(size): size for known in self.known.values() for size in known.sizes}.values())
        declared = schema(op).arguments
        named = dict(zip((argument.name for argument in declared), args, strict=False)) | dict(kwargs)
        names = [argument.name for argument in declared if argument.is_write]
        names += ["running_mean", "running_var"] if named.get("training") else []  # a norm's schema leaves that out
        self.targets = _tensors([named.get(name) for name in names])

    def computed(self, fixes_sizes: bool = False) -> Any:
        """Return the real result for the example. With `fixes_sizes`, the graph then takes no other sizes."""
        for size in self.sizes if fixes_sizes else ():
            int(size)
        with outside_tracing():
            values = {key: known.value for key, known in self.known.items()}
            values |= {id(target): values[id(target)].clone() for target in self.targets}
            args, kwargs = pytree.tree_map(lambda leaf: values.get(id(leaf), leaf), (self._args, self._kwargs))
            return self._op(*args, **kwargs)

    def ratio(self, result: Tensor) -> Ratio | None:
        """Return the single value of `result` in terms of the dynamic sizes, if it depends on some."""
        if not self.sizes or result.dim() or self._kwargs.get("alpha", 1) != 1:
            return None
        operands = list(map(self._ratio_of, self._args))
        ratios = [operand for operand in operands if operand]
        rounding = self._kwargs.get("rounding_mode")
        return result_of(self._op.overloadpacket, ratios, rounding, result.dtype) if all(operands) else None

    def _ratio_of(self, operand: Any) -> Ratio | None:
        if (known := self.known.get(id(operand))) is None:
            return ratio_of(operand)
        with outside_tracing():
            return known.ratio if known.sizes else ratio_of(known.value.item())


def _memory(tensor: Tensor) -> Memory:
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_small(tensor: Tensor) -> bool:
    count = tensor.numel()
    hint = count.node.hint if isinstance(count, torch.SymInt) else count
    return hint is not None and hint <= _MOST_ELEMENTS
