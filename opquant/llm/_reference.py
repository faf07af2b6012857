"""The float model as transformers runs it, with its own attention, cache and positions."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opquant.core.constants import HALVES, is_half, row_slices
from opquant.core.in_parts import linear_in_parts
from opquant.core.ownership import copy_with
from opquant.core.spill import note_read
from opquant.language import Interface, Source
from opquant.llm import _inputs
from opquant.quantizer.capture import AllInFloat32

# What a model's own code raises when it is called in a way that it was not written for.
MODEL_ERRORS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Reference:
    """Runs a copy of a model of transformers in float32. The copy shares the model's weights."""

    def __init__(self, model: Any, interface: Interface) -> None:
        self.model, self.interface, self._is_half = with_float_buffers(model), interface, is_half(model)
        self.model.set_attn_implementation("eager")  # the fused kernels may refuse float32, or leave out a cap

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """Return the context in which the model, or another copy with float buffers, computes in float32."""
        with torch.no_grad(), _WeightsInFloat32() if self._is_half else contextlib.nullcontext():
            yield

    def logits(self, ids: Tensor, source: Source = ()) -> Tensor:
        """Return the logits of all `ids` from one call."""
        return TransformersCache(self, source).call(ids, use_cache=False).logits.cpu()


class TransformersCache:
    """The cached steps of one text, or of a batch of equally long ones."""

    def __init__(self, reference: Reference, source: Source = ()) -> None:
        self._reference, self._model, self._source = reference, reference.model, source
        self._position, self._kept = 0, dict[str, Any]()
        parameters = inspect.signature(self._model.forward).parameters
        # transformers renamed this argument within version 5.
        self._keyword = "cache" if "cache" in parameters else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._counts_on = "position_ids" in parameters and not source
        for module in self._model.modules():
            if hasattr(module, "rope_deltas"):  # where a rope with several axes keeps the shift of its last text
                module.rope_deltas = None

    def feed(self, ids: Tensor) -> Tensor:
        if self._position and ids.shape[1] > 1:  # some scans of transformers go on from a state only token by token
            return [self.feed(token) for token in ids.split(1, 1)][-1]
        outputs = self.call(ids, use_cache=True, **self._last_only)
        self._kept[self._keyword] = outputs[self._keyword]
        return outputs.logits[:, -1:].cpu()

    def call(self, ids: Tensor, **settings: Any) -> Any:
        """Run the model on the next `ids`, and return its outputs. A prompt's images must lie in its first call."""
        interface, device, source = self._reference.interface, self._model.device, self._source
        inputs = _inputs.keywords(interface, ids, source if interface.encoder or not self._position else ())
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        if self._position and self._counts_on:  # as `generate` does; the first call shows where the model starts
            inputs["position_ids"] = self._position + torch.arange(ids.shape[1], device=device).expand_as(ids)
        self._position += ids.shape[1]
        with self._reference.in_float32():
            if interface.encoder:
                if not self._kept:
                    self._kept["encoder_outputs"] = self._model.get_encoder()(**inputs, return_dict=True)
                del inputs[interface.encoder.name]
            inputs["decoder_input_ids" if interface.encoder else "input_ids"] = ids.to(device)
            return self._model(**inputs, **self._kept, **settings, return_dict=True)

    def repeat(self, rows: Tensor) -> None:
        self._position += len(rows)
        cache = self._kept[self._keyword]
        for layer in getattr(cache, "self_attention_cache", cache).layers:
            if getattr(layer, "keys", None) is not None:
                layer.update(layer.keys[:, :, rows], layer.values[:, :, rows])


def with_float_buffers(module: nn.Module) -> Any:
    """Return a copy in eval mode that shares the parameters, and has buffers of its own without 16-bit floats."""

    def own(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor
        return tensor.float() if tensor.dtype in HALVES else tensor.clone()

    return copy_with(module, own).eval()


class _WeightsInFloat32(AllInFloat32):
    """Runs a 16-bit model in float32, and widens each weight only for the op that reads it.

    In bfloat16, two right ways to compute a real model agree to no more than 20 or 30 dB, which would hide a fault.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(argument: Any) -> Any:
            if not isinstance(argument, Tensor) or argument.dtype not in HALVES:
                return argument
            note_read(argument)
            return argument.float()

        if function.__name__ == "__get__":  # an attribute, such as a weight's device, needs none of its values
            return function(*args)
        if function is nn.functional.embedding:  # the table is the largest weight, and few of its rows are read
            return widened(function(*args, **kwargs or {}))
        if function is nn.functional.linear and len(args) > 1 and not kwargs and len(row_slices(args[1].shape)) > 1:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            note_read(weight)
            return linear_in_parts(widened(x), lambda rows: widened(weight[rows]), weight.shape, widened(bias))
        kwargs = {name: widened(argument) for name, argument in (kwargs or {}).items()}
        return super().__torch_function__(function, types, tuple(map(widened, args)), kwargs)
