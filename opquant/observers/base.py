"""What all of opquant's observers have in common."""

from abc import abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from opquant.core import diagnostics
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding, Format, Granularity
from opquant.core.graph import add_constant, stored
from opquant.core.provenance import module_path
from opquant.core.qdq import quantized_constant, round_trip

FINDINGS = "opquant_findings"  # in the converted module's meta: what only the observers could see


class NotCalibrated(QuantizationError):
    """An observer has seen no data."""


class EncodingObserver(ObserverBase):
    """Stands on one tensor, chooses its encoding, and replaces itself with the nodes that apply it."""

    def __init__(self, format: Format, tensor: Node, reader: Node | None = None) -> None:
        super().__init__(format.dtype)
        self.format = format
        self.node = tensor.name
        self.module = module_path(tensor if tensor.op == "call_function" or reader is None else reader)
        self.quant_min, self.quant_max = format.qmin, format.qmax
        self.qscheme = qscheme(format)
        self._settled: Encoding | None = None

    @abstractmethod
    def choose(self) -> Encoding:
        """The encoding for the data seen so far."""

    def findings(self) -> Iterable[Diagnostic]:
        return ()

    def encoding(self) -> Encoding:
        return self._settled or self.choose()

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        encoding = self.encoding()
        scale = torch.atleast_1d(encoding.scale)
        return scale, torch.full_like(scale, encoding.zero_point, dtype=torch.int32)

    def convert(self, model: GraphModule, node: Node) -> None:
        """torchao's hook, called once for each of this observer's nodes."""
        if self._settled is None:
            _settle(model)
        source = node.all_input_nodes[0]
        with model.graph.inserting_before(node):
            node.replace_all_uses_with(self.emit(model, source))
        model.graph.erase_node(node)

    def emit(self, model: GraphModule, source: Node) -> Node:
        return round_trip(model, source, self.encoding())

    def emit_constant(self, model: GraphModule, source: Node) -> Node:
        encoding = self.encoding()
        codes = self.codes(encoding, stored(source).detach())
        if self.format.stays_float:
            return add_constant(model, f"{source.name}_rounded", encoding.dequantize(codes))
        return quantized_constant(model, source, codes, encoding)

    def codes(self, encoding: Encoding, values: Tensor) -> Tensor:
        return encoding.quantize(values)

    def finding(self, kind: Kind, reason: str, remedy: str) -> Diagnostic:
        return Diagnostic(self.node, self.module, reason, remedy, kind)

    @property
    def place(self) -> str:
        return diagnostics.place(self.node, self.module)

    def require_finite(self, constant: Tensor) -> None:
        if not all(extreme.isfinite() for extreme in constant.aminmax()):
            raise QuantizationError(f"The constant at {self.place} holds NaN or infinity. Repair the model's weights.")

    def extra_repr(self) -> str:
        return f"{self.node}: {self.format}"


def is_prepared(module: torch.nn.Module) -> bool:
    """Whether any quantizer's observers are in `module`."""
    return any(isinstance(inner, ObserverBase | FakeQuantizeBase) for inner in module.modules())


def qscheme(format: Format) -> torch.qscheme:
    if format.granularity is Granularity.TENSOR or format.dynamic:
        return torch.per_tensor_symmetric if format.symmetric else torch.per_tensor_affine
    return torch.per_channel_symmetric


def _settle(model: GraphModule) -> None:
    """Fix every encoding before the first edit, so that an error leaves the prepared model usable."""
    observers = [module for module in model.modules() if isinstance(module, EncodingObserver)]
    try:
        for observer in observers:
            observer._settled = observer.choose()
    except QuantizationError:
        for observer in observers:
            observer._settled = None
        raise
    found = [finding for observer in observers for finding in observer.findings()]
    model.meta[FINDINGS] = found
    diagnostics.warn(found, "opquant.validate")
