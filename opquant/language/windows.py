"""Turning a window of text into the inputs of a decoder."""

import torch
from torch import Tensor

from opquant.language.decoder import Window
from opquant.language.shape import Interface


def inputs_of(window: Window, interface: Interface) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the tokens, the positions and the given tensors with which a `Decoder` computes a window.

    An encoder-decoder is given its source. A model with images is given one image, the order of `ImageMerge`, and the
    number of later tokens that each token sees. If its rope has several axes, the positions are (1, axes, n).
    """
    tokens, positions, source, _ = window
    if (images := interface.images) is None:
        return tokens, positions, list(source)
    order, ahead = torch.arange(tokens.shape[1]) + images.tokens, torch.zeros(tokens.shape[1], dtype=torch.long)
    positions = positions[:, None].repeat(1, len(images.offsets), 1) if images.offsets else positions
    if len(places := (tokens[0] == images.token_id).nonzero()[:, 0]):
        order[places], ahead[places] = torch.arange(images.tokens), images.ahead
        if images.offsets:
            positions[..., places] += torch.tensor(images.offsets)
            positions[..., places[-1] + 1 :] += images.shift
    # Some models have no embedding for the image's token.
    return tokens.where(tokens != images.token_id, 0), positions, [source[0], order[None], ahead[None]]
