"""The methods through which ExecuTorch's `MultimodalRunner` puts an image into a prompt.

That runner passes the decoder nothing but rows of embeddings and a position. So a row holds all that the decoder needs
to know of its token: the embedding, then any features that deeper layers add (DeepStack), then the token's *place*. A
place is the number of later tokens that it sees, its offset on each axis of the rope, and the shift of later positions.
Only a model that needs them has those further channels, and a text's tokens have zeros there.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import add_constant, value
from opquant.language import ImageMerge, Images, calls_within, new_input, set_ports, unguarded
from opquant.targets.xnnpack.language.cache import Call

aten = torch.ops.aten


def vision_encoder(converted: GraphModule, images: Images) -> GraphModule:
    """Return the graph that turns an image into its rows."""
    module = unguarded(converted)
    with module.graph.inserting_before(module.graph.output_node()):
        parts = [_operands(merge)[0] for merge in _merges(module)]
        parts += [add_constant(module, "places", places[None])] if (places := _places(images)).numel() else []
        rows = module.graph.call_function(aten.cat.default, (parts, 2)) if parts[1:] else parts[0]
    set_ports(module, {"pixel_values": module.graph.find_nodes(op="placeholder")[2]}, rows)
    return module


def token_embedding(converted: GraphModule, images: Images) -> GraphModule:
    """Return the graph that turns token ids into their rows."""
    module = unguarded(converted)
    tokens, (first, *deeper) = module.graph.find_nodes(op="placeholder")[0], _merges(module)
    _take_length_from(module, tokens)
    further = sum(value(merge).shape[2] for merge in deeper) + _places(images).shape[1]
    with module.graph.inserting_before(module.graph.output_node()):
        rows = _operands(first)[1]
        rows = module.graph.call_function(aten.constant_pad_nd.default, (rows, [0, further])) if further else rows
    set_ports(module, {"tokens": tokens}, rows)
    return module


def take_rows(module: GraphModule, images: Images) -> Node:
    """Make a decoder take rows in the place of tokens and an image, and return their placeholder."""
    rows, start, merges = new_input(module, "embeddings"), 0, _merges(module)
    _take_length_from(module, rows)
    for merge in merges:
        width = value(merge).shape[2]
        with module.graph.inserting_before(merge):
            part = module.graph.call_function(aten.slice.Tensor, (rows, 2, start, start := start + width))
        part.meta["val"] = value(merge)
        merge.replace_all_uses_with(part if merges[1:] or _places(images).numel() else rows)
    rows.meta["val"] = value(merges[0])
    return rows


def positions_of(images: Images, call: Call, rows: Tensor, shifted: Tensor) -> Tensor:
    """Read the places in `rows` for this `call`, and return the tokens' positions.

    `shifted` is the buffer that holds the sum of the earlier images' shifts.
    """
    if not (width := _places(images).shape[1]):
        return call.positions()
    places = rows[0, :, -width:]
    call.ahead = places[:, 0].long() if images.is_bidirectional else None
    if not images.offsets:
        return call.positions()
    shifts = places[:, -1].cumsum(0) + shifted * call.continues
    shifted.copy_(shifts[-1:])
    return (call.places + (places[:, 1:-1].T + shifts - places[:, -1]).long())[None]


def _places(images: Images) -> Tensor:
    """Return the place of each of an image's tokens, or no channels if the model treats them as it does a text's."""
    channels: list[Sequence[int]] = [images.ahead.tolist()] if images.is_bidirectional or images.offsets else []
    if images.offsets:
        channels += [*images.offsets, [0] * (images.tokens - 1) + [images.shift]]
    return torch.tensor(channels, dtype=torch.float32).view(len(channels), images.tokens).T.contiguous()


def _merges(module: GraphModule) -> list[Node]:
    return calls_within(module, aten.index_select.default, ImageMerge)


def _operands(merge: Node) -> list[Node]:
    """Return the image's rows and the text's that a merge joins."""
    return merge.all_input_nodes[0].all_input_nodes


def _take_length_from(module: GraphModule, source: Node) -> None:
    """Read the number of tokens from `source`. Export reads it from any one of the inputs that have it."""
    for size in module.graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if size.all_input_nodes[0].op == "placeholder":
            size.args = (source, 1)
