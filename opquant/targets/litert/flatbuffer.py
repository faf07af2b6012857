"""Serializing subgraphs through LiteRT's schema. Constants with equal bytes are stored once."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from opquant.backend import QuantizationError
from opquant.targets.litert.graph import DTYPES, Operator, Subgraph, Tensor
from opquant.targets.litert.lowering import IDENTIFIER
from opquant.targets.litert.versions import version_of

TYPES = {dtype: getattr(schema.TensorType, str(dtype).removeprefix("torch.").upper()) for dtype in DTYPES}

_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # of a constant, so that a runtime can read it in place; the generated code leaves that out
_MOST_BYTES = 2**31 - 2**26  # a flatbuffer's limit, less room for the operators
# The options of the other operators are named after them.
_OPTIONS = {
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY"), "Reducer"),
    "BATCH_MATMUL": "BatchMatMul",
}
_ENUMS = {"padding": schema.Padding, "fusedActivationFunction": schema.ActivationFunctionType}


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def serialized(subgraphs: Sequence[Subgraph], metadata: Mapping[str, bytes]) -> bytes:
    """Return the contents of the `.tflite` file."""
    model = _Model()
    for subgraph in subgraphs:
        model.add(subgraph)
    entries = [schema.MetadataT(name, model.buffer(np.frombuffer(data, np.uint8))) for name, data in metadata.items()]
    if (size := sum(len(buffer.data) for buffer in model.buffers[1:])) > _MOST_BYTES:
        raise QuantizationError(
            f"The model's constants take {size / 1e9:.1f} GB, and a .tflite file holds 2 GB. Quantize with fewer bits, "
            "or split the model."
        )
    codes = [
        schema.OperatorCodeT(min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES), None, version, code)
        for code, version in model.codes
    ]
    root = schema.ModelT(
        _SCHEMA_VERSION, codes, model.subgraphs, "opquant", model.buffers, None, entries, model.signatures
    )
    builder = flatbuffers.Builder(size + 2**16)
    builder.Finish(root.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())


class _Model:
    """The tables of a model, as they fill up."""

    def __init__(self) -> None:
        self.subgraphs, self.signatures = list[Any](), list[Any]()
        self.buffers = [schema.BufferT()]  # the first is empty, and belongs to all tensors that are no constants
        self.codes: dict[tuple[int, int], int] = {}
        self._by_digest: dict[bytes, int] = {}

    def buffer(self, data: Any) -> int:
        """Return the index of the buffer that holds these bytes."""
        index = self._by_digest.setdefault(hashlib.sha256(data).digest(), len(self.buffers))
        if index == len(self.buffers):
            self.buffers.append(_AlignedBuffer(data))
        return index

    def add(self, subgraph: Subgraph) -> None:
        places = {tensor: place for place, tensor in enumerate(subgraph.tensors)}
        names = {tensor: name for name, tensor in (*subgraph.inputs.items(), *subgraph.outputs.items())}
        tensors = [self._tensor(tensor, names.get(tensor, f"{tensor.name}:{at}")) for tensor, at in places.items()]
        for tensor, place in places.items():
            if tensor.encoding and (size := tensor.encoding.format.block_size):
                scales = tensor.encoding.scale.half()
                details = schema.BlockwiseQuantizationT(len(tensors), -1, size)
                kind = schema.QuantizationDetails.BlockwiseQuantization
                tensors[place].quantization = schema.QuantizationParametersT(detailsType=kind, details=details)
                own = Tensor("", tuple(scales.shape), scales.dtype, None, scales)
                tensors.append(self._tensor(own, f"{tensor.name}_scales:{len(tensors)}"))
        sides = [
            {name: places[tensor] for name, tensor in side.items()} for side in (subgraph.inputs, subgraph.outputs)
        ]
        if subgraph.signature is not None:
            maps = ([schema.TensorMapT(*entry) for entry in side.items()] for side in sides)
            self.signatures.append(schema.SignatureDefT(*maps, subgraph.signature, len(self.subgraphs)))
        operators = [self._operator(op, places) for op in subgraph.operators]
        ports = (list(side.values()) for side in sides)
        self.subgraphs.append(schema.SubGraphT(tensors, *ports, operators, subgraph.signature or "initialize"))

    def _tensor(self, tensor: Tensor, name: str) -> Any:
        encoding, kind = tensor.encoding, TYPES[tensor.dtype] if tensor.dtype else schema.TensorType.RESOURCE
        entry = schema.TensorT(list(tensor.shape), kind, 0, name, hasRank=True)
        if encoding and not encoding.format.block_size:
            scales, zeros = encoding.scale.flatten().numpy(), encoding.zero_points.flatten().long().numpy()
            axis = encoding.format.axis if len(scales) > 1 else 0
            entry.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis)
        if tensor.data is not None:
            data = tensor.data.detach().reshape(-1).contiguous().view(torch.uint8)
            if encoding and encoding.format.bits == 4:  # two codes to a byte, the first in the low half
                entry.type, data = schema.TensorType.INT4, data[0::2] & 15 | data[1::2] << 4
            entry.buffer = self.buffer(data.numpy())
        return entry

    def _operator(self, op: Operator, places: Mapping[Tensor, int]) -> Any:
        index = self.codes.setdefault((getattr(schema.BuiltinOperator, op.code), version_of(op)), len(self.codes))
        inputs, outputs = ([places[own] if own else -1 for own in side] for side in (op.inputs, op.outputs))
        entry = schema.OperatorT(index, inputs, outputs)
        if op.options:
            kind = f"{_OPTIONS.get(op.code, op.code.title().replace('_', ''))}Options"
            entry.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            entry.builtinOptions = getattr(schema, f"{kind}T")(
                **{name: _stored(name, own) for name, own in op.options.items()}
            )
        return entry


def _stored(option: str, setting: Any) -> Any:
    if option in _ENUMS:
        return getattr(_ENUMS[option], setting)
    return TYPES[setting] if isinstance(setting, torch.dtype) else setting
