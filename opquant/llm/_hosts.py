"""Calling each kind of model on tokens at given positions: a decoder, an encoder-decoder, or a decoder with images."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opquant.core.ownership import copy_with
from opquant.core.torch_private import pytree, shallow_copy
from opquant.language import Host, ImageMerge, Interface
from opquant.language.decoder import Calls
from opquant.llm import _experts, _kernels, _rotary
from opquant.llm._geometry import FixedGeometry


def own_copy(source: Any, interface: Interface) -> Any:
    """Return a copy of the model for a host. It shares the weights of `source`."""
    model: Any = copy_with(source, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.clone()).eval()
    if interface.encoder:  # it keeps transformers' attention, which its configuration names
        configs: dict[int, Any] = {}
        for module in model.get_encoder().modules():
            if hasattr(module, "config"):
                module.config = copy.deepcopy(module.config, configs)
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.Embedding):  # a table with several paths gets a module for each, to tell which run
            model.set_submodule(path, shallow_copy(module))
    _kernels.reroute(model.get_decoder())
    _experts.make_dense(model)
    _rotary.tabulate(model.get_decoder(), interface.context, bool(interface.images and interface.images.offsets))
    if interface.images:
        model.image_merge = ImageMerge().eval()
    return model


def host_of(model: Any, interface: Interface) -> Host:
    """Return the host that gives a model from `own_copy` what `inputs_of` returns."""
    return (_WithEncoder if interface.encoder else _WithImages if interface.images else _TextOnly)(model, interface)


def vision_paths(model: Any, interface: Interface) -> list[str]:
    """Return the paths of the model's parts that compute an image's rows, which are those that such a call runs."""
    assert interface.images is not None
    with calls_of(model.base_model.children()) as called, torch.no_grad():
        _WithImages(model, interface).features(torch.ones(interface.images.program_sizes, device=model.device))
    return [path for path, module in model.named_modules() if module in called]


@contextlib.contextmanager
def calls_of(modules: Iterable[nn.Module]) -> Iterator[set[nn.Module]]:
    """Yield a set that gathers those of the `modules` which are called within the context."""
    called: set[nn.Module] = set()
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        yield called


class _TextOnly:
    def __init__(self, model: Any, interface: Interface) -> None:
        self.model, self._interface = model, interface

    def __call__(self, tokens: Tensor, positions: Tensor, given: Sequence[Tensor]) -> Tensor:
        return self._logits("position_ids", positions, input_ids=tokens)

    def _logits(self, keyword: str, positions: Tensor, **inputs: Any) -> Tensor:
        """Call the model. One that lacks the `keyword` for its positions has them put into its position embeddings."""
        if keyword in inspect.signature(self.model.forward).parameters:
            return self.model.forward(**inputs, **{keyword: positions}, use_cache=False, return_dict=True).logits
        with _embedding(self.model.get_decoder(), positions[0]):
            return self.model.forward(**inputs, use_cache=False, return_dict=True).logits


class _WithEncoder(_TextOnly):
    def __call__(self, tokens: Tensor, positions: Tensor, given: Sequence[Tensor]) -> Tensor:
        source, *masks = given
        source = source.to(self.model.dtype) if source.is_floating_point() else source
        mask = {"attention_mask": masks[0]} if masks else {}
        encoded = self.model.get_encoder()(source, **mask, return_dict=True)
        # An encoder that shortens its input returns the mask of its result.
        Calls.current().source_mask = encoded.get("attention_mask", masks[0]) if masks else None
        return self._logits("decoder_position_ids", positions, decoder_input_ids=tokens, encoder_outputs=encoded)


class _WithImages(_TextOnly):
    def __call__(self, tokens: Tensor, positions: Tensor, given: Sequence[Tensor]) -> Tensor:
        (rows, *deeper), order = self.features(given[0]), given[1][0]
        torch._check(order.shape[0] == tokens.shape[1])  # or export takes the logits for no scores of the tokens
        text = self.model.image_merge(rows, self.model.get_input_embeddings()(tokens), order)
        with contextlib.ExitStack() as hooks:
            for index, features in enumerate(deeper):  # DeepStack adds them to the results of the first layers
                added = self.model.image_merge(
                    features,
                    torch.zeros(1, 1, text.shape[2], dtype=text.dtype, device=text.device),
                    order.clamp(max=rows.shape[1]),
                )
                layer = self.model.get_decoder().layers[index]
                hooks.enter_context(layer.register_forward_hook(functools.partial(_adding, added)))
            positions = positions.transpose(0, 1) if positions.dim() == 3 else positions
            return self._logits("position_ids", positions, inputs_embeds=text)

    def features(self, pixels: Tensor) -> list[Tensor]:
        """Return an image's rows and then its deeper features, each of the shape (1, tokens, width)."""
        images = self._interface.images
        assert images is not None
        with FixedGeometry(pixels) if torch.compiler.is_exporting() else contextlib.nullcontext():
            constants = {name: constant.tensor.to(pixels.device) for name, constant in images.constants.items()}
            pixels = pixels.reshape(images.sizes).to(self.model.dtype)
            features = self.model.base_model.get_image_features(pixel_values=pixels, **constants, return_dict=True)
        parts = [features.pooler_output, *(features.get("deepstack_features") or ())]
        return [pytree.tree_leaves(part)[0].reshape(1, images.tokens, -1) for part in parts]


def _adding(features: Tensor, layer: nn.Module, inputs: Any, hidden: Tensor) -> Tensor:
    return hidden + features


@contextlib.contextmanager
def _embedding(decoder: nn.Module, positions: Tensor) -> Iterator[None]:
    """Pass `positions` to the decoder's position embeddings, in the place of those that it counts from its cache."""

    def with_positions(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return args, kwargs | {"position_ids": positions}

    with contextlib.ExitStack() as hooks:
        for module in decoder.modules():
            if isinstance(module, nn.Embedding) and "position_ids" in inspect.signature(module.forward).parameters:
                hooks.enter_context(module.register_forward_pre_hook(with_positions, with_kwargs=True))
        yield
