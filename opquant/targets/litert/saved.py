"""A saved `.tflite` file: reading its signatures, and running it with nothing but the file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema

from opquant.backend import Encoding, Inputs, QuantizationError, first_line
from opquant.runtimes import FlatPorts, TensorInput, shapes_of
from opquant.targets.litert.builder import grid
from opquant.targets.litert.flatbuffer import TYPES
from opquant.targets.litert.interpreter import Session
from opquant.targets.litert.program import to_file_layout, to_model_layout
from opquant.targets.litert.views import Axes, channels_last

DEFAULT_SIGNATURE = "serving_default"  # as LiteRT's own converters name it
METADATA, VERSION = "opquant", 1

_DTYPES = {kind: dtype for dtype, kind in TYPES.items()}
_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


@dataclass(frozen=True)
class Port:
    """An input or output of a file. `shape` is the model's, and `order` lists its axes as the file has them."""

    dtype: torch.dtype
    shape: Axes
    order: Axes
    encoding: Encoding | None


@dataclass(frozen=True)
class Signature:
    """The ports of one signature by name, and opquant's description of it, which another tool's file lacks."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    description: Mapping[str, Any]


@dataclass(frozen=True)
class Contents:
    """The signatures of a file by their keys, and the names of its operators."""

    signatures: dict[str, Signature]
    operators: list[str]


def read(content: bytes, origin: str) -> Contents:
    """Read the file `origin`, or raise if it is not whole or too new."""
    try:
        model = schema.ModelT.InitFromPackedBuf(content)
        notes = [model.buffers[own.buffer].data for own in model.metadata or () if own.name == METADATA.encode()]
        noted = json.loads(notes[0].tobytes() if notes else "{}")
        if noted.get("version", VERSION) != VERSION:
            raise QuantizationError(f"{origin} was written by a newer release of opquant. Upgrade opquant to open it.")
        signatures = {
            (key := own.signatureKey.decode()): _signature(model, own, noted.get("signatures", {}).get(key, {}))
            for own in model.signatureDefs or ()
        }
        codes = (max(own.builtinCode, own.deprecatedBuiltinCode) for own in model.operatorCodes)
        return Contents(signatures, sorted({_OPERATORS[code] for code in codes}))
    except QuantizationError:
        raise
    except Exception as error:
        raise QuantizationError(
            f"{origin} is not a whole .tflite file: {first_line(error)}. Copy or save it again."
        ) from error


def _signature(model: Any, entry: Any, description: Mapping[str, Any]) -> Signature:
    tensors, images = model.subgraphs[entry.subgraphIndex].tensors, description.get("channels_last", ())
    inputs, outputs = (
        {(name := own.name.decode()): _port(tensors[own.tensorIndex], name in images) for own in side or ()}
        for side in (entry.inputs, entry.outputs)
    )
    return Signature(inputs, outputs, description)


def _port(tensor: Any, is_channels_last: bool) -> Port:
    sizes = [] if tensor.shape is None else tensor.shape.tolist()
    dtype, rounding = _DTYPES[tensor.type], tensor.quantization
    order = channels_last(len(sizes)) if is_channels_last else tuple(range(len(sizes)))
    has_codes = rounding is not None and rounding.scale is not None and len(rounding.scale) and dtype.is_signed
    encoding = grid(8 * dtype.itemsize, float(rounding.scale[0]), int(rounding.zeroPoint[0])) if has_codes else None
    return Port(dtype, tuple(sizes[order.index(axis)] for axis in range(len(sizes))), order, encoding)


class SavedLitert:
    """The `ProgramFile` for LiteRT. It takes and returns floats in the model's layout, whatever its ports hold."""

    backend = "litert"

    def __init__(self, content: bytes, origin: str) -> None:
        signatures = read(content, origin).signatures
        self._key = next(iter(signatures)) if len(signatures) == 1 else DEFAULT_SIGNATURE
        if self._key not in signatures:
            raise QuantizationError(
                f"{origin} has {'the signatures ' + ', '.join(signatures) if signatures else 'no signature'}, and so "
                "no single one to run. Evaluate a method of the program that lower returns."
            )
        self._signature = own = signatures[self._key]
        inputs = {
            name: TensorInput(torch.float32 if port.encoding else port.dtype, port.shape)
            for name, port in own.inputs.items()
        }
        self._ports = FlatPorts(inputs, list(own.outputs), own.description, origin)
        self.input_shapes = shapes_of(self._ports.expected)
        self._session = Session(content, "xnnpack", torch.get_num_threads())

    def run(self, *flat_inputs: Any) -> list[Any]:
        """Return the model's flat outputs."""
        own, given = self._signature, Inputs(flat_inputs, {})
        feed, images = self._ports.feed(given), own.description.get("channels_last", ())
        for name, port in own.inputs.items():
            feed[name] = port.encoding.quantize(torch.from_numpy(feed[name])).numpy() if port.encoding else feed[name]
        outputs = to_model_layout(self._session.run(self._key, to_file_layout(feed, images)), images)
        arrays = (
            port.encoding.dequantize(torch.from_numpy(outputs[name])).numpy() if port.encoding else outputs[name]
            for name, port in own.outputs.items()
        )
        return self._ports.results(given, list(arrays))
