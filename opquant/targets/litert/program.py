"""A model compiled for LiteRT: saving it, running it on the interpreter, and timing it."""

import functools
import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opquant.backend import Encoding, Inputs, OwnProgram, edge, write_atomically
from opquant.runtimes import Fallback, Lowering, NamedPorts, Profile, SimulatorError, cpu_name, in_turns
from opquant.targets.litert.graph import Operator, Subgraph, Tensor
from opquant.targets.litert.interpreter import Session
from opquant.targets.litert.timing import op_times

_LONGEST_ROW = 511  # the reference kernel of a softmax takes only sums below 512


@dataclass
class File:
    """The `content` that all methods of one `.tflite` file share, and the `kernels` that run it here."""

    content: bytes
    kernels: str
    operators: Sequence[Operator]

    def require_kernels(self) -> None:
        """Raise `SimulatorError` if the `kernels` cannot be trusted with one of the `operators`."""
        for cause in filter(None, map(_obstacle_to_reference, self.operators if self.kernels == "reference" else ())):
            raise SimulatorError(f"LiteRT's reference kernels {cause}. Lower with kernels='builtin'.")

    def loaded(self) -> Session:
        self.require_kernels()
        return Session(self.content, self.kernels, torch.get_num_threads())

    @functools.cached_property
    def session(self) -> Session:
        return self.loaded()


def _obstacle_to_reference(op: Operator) -> str | None:
    first, second, *_ = (*op.inputs, None, None)
    if op.code == "FULLY_CONNECTED" and second and second.encoding and second.encoding.format.block_size:
        return "have no layer with groups"
    if op.code == "SOFTMAX" and first and first.dtype == torch.int8 and first.shape[-1] > _LONGEST_ROW:
        return f"may abort on an int8 softmax of more than {_LONGEST_ROW} values"
    return None


def to_file_layout(arrays: Mapping[str, Any], channels_last: Container[str]) -> dict[str, Any]:
    """Return inputs in the model's layout as the file takes them."""
    return {name: np.moveaxis(own, 1, -1).copy() if name in channels_last else own for name, own in arrays.items()}


def to_model_layout(arrays: Mapping[str, Any], channels_last: Container[str]) -> dict[str, Any]:
    """Return the file's outputs in the model's layout."""
    return {name: np.moveaxis(own, -1, 1).copy() if name in channels_last else own for name, own in arrays.items()}


class LitertProgram(OwnProgram):
    """The result of `opquant.lower` for LiteRT.

    `signature`, `input_names` and `output_names` are those in the file. With `integer_io`, `input_encodings` and
    `output_encodings` hold one entry per flat input and result: its encoding, or `None` where it keeps its type.
    `fallbacks` lists the ops that run in float although their scheme is static.
    """

    def __init__(
        self,
        file: File,
        subgraph: Subgraph,
        ports: NamedPorts,
        channels_last: Container[str],
        fallbacks: list[Fallback],
        example: Inputs,
        lowering: Lowering,
    ) -> None:
        self.diagnostics, self.lowering = [], lowering
        self.signature, self.input_names, self.output_names = str(subgraph.signature), ports.inputs, ports.outputs
        self._file, self._subgraph, self._ports, self._example = file, subgraph, ports, example
        self._channels_last, self._fallbacks = channels_last, fallbacks
        inputs = {ports.place_of(position): subgraph.inputs[name] for position, name in ports.names.items()}
        self.input_encodings = _encodings([inputs.get(place) for place in range(len(ports.leaves))])
        self.output_encodings = _encodings([subgraph.outputs.get(name or "") for name in ports.result_names])

    @property
    def delegates(self) -> int:
        return 1

    @property
    def fallbacks(self) -> list[Fallback]:
        return self._fallbacks

    @property
    def takes_codes(self) -> bool:
        return bool(self.input_encodings or self.output_encodings)

    @property
    def buffer(self) -> bytes:
        """The contents of the `.tflite` file."""
        return self._file.content

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.tflite` file, atomically."""
        write_atomically(path, self.buffer)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the file on the interpreter, update the inputs that the model writes, and return the model's results.

        Tensors have the model's layout, even where the file has them channels-last.
        """
        return self._called(self._file.session, Inputs(args, kwargs))

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        return self.trial_of([(self, call) for call in calls])

    def trial_of(self, calls: Sequence[tuple["LitertProgram", Inputs]]) -> list[Any]:
        session, results = self._file.loaded(), []
        for method, call in calls:
            returned = method._called(session, call.map(torch.clone), in_floats=True)
            results.append(edge.map_ports(returned, method.output_encodings, Encoding.dequantize))
        return results

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time the file on one thread, on these inputs or else on the example, which both stay as they are.

        Each operator is timed alone, so the times do not show what the delegate gains by merging neighbours.
        """
        inputs = Inputs(args, kwargs) if args or kwargs else self._example
        (whole,) = in_turns([self.timed_call(inputs)])
        feed = self._feed(inputs, in_floats=True)
        return Profile(whole, tuple(op_times(self._subgraph, feed, self._file.kernels)), cpu_name())

    def timed_call(self, inputs: Inputs) -> Callable[[], object]:
        """Return a function that runs the file once on `inputs`, on one thread, and does nothing else."""
        self._file.require_kernels()
        content, kernels, signature, session = self.buffer, self._file.kernels, self.signature, None
        feed = self._feed(inputs, in_floats=True)

        def call() -> object:
            nonlocal session
            session = session or Session(content, kernels, 1)
            return session.run(signature, feed)

        return call

    def _called(self, session: Session, given: Inputs, in_floats: bool = False) -> Any:
        outputs = to_model_layout(session.run(self.signature, self._feed(given, in_floats)), self._channels_last)
        return self._ports.results(given, [outputs[name] for name in self.output_names])

    def _feed(self, given: Inputs, in_floats: bool) -> dict[str, Any]:
        """Return the arrays for the file's inputs. With `in_floats`, floats for integer ports are quantized."""
        feed = self._ports.feed(given)
        for name, tensor in self._subgraph.inputs.items() if in_floats else ():
            if tensor.encoding and (values := torch.from_numpy(feed[name])).is_floating_point():
                feed[name] = tensor.encoding.quantize(values).numpy()
        return to_file_layout(feed, self._channels_last)


def _encodings(ports: Sequence[Tensor | None]) -> list[Encoding | None]:
    encodings = [tensor.encoding if tensor else None for tensor in ports]
    return encodings if any(encodings) else []
