"""Looking up the rows of an embedding table, or the slices of any tensor."""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from opquant.backend import read_encoding, stored
from opquant.targets.litert.builder import WIDE_MAX, Builder, grid, kind_of, resized
from opquant.targets.litert.graph import Tensor
from opquant.targets.litert.ops import weights
from opquant.targets.litert.site import Site
from opquant.targets.litert.views import View


def _indices(site: Site, indices: Node) -> Tensor:
    own = site.builder.cast(site.view_of(indices), torch.int32)
    return site.builder.stored(own, range(len(own.shape)), [math.prod(own.shape)])


def _gathered(builder: Builder, x: View, axis: int, indices: Tensor) -> View:
    source, place = builder.along(x, axis)
    shape = resized(source.shape, place, indices.shape[0])
    result = builder.add("GATHER", [source, indices], shape, kind_of(x), axis=place)
    return replace(x, tensor=result, shape=resized(x.shape, axis % len(x.shape), indices.shape[0]))


def _index_select(site: Site) -> View:
    x = site.with_an_axis(site.view_of(site.first))
    rows = _gathered(site.builder, x, site.named["dim"], _indices(site, site.named["index"]))
    return site.builder.reshaped(rows, site.shape)


def _embedding(site: Site) -> View:
    builder, table, indices = site.builder, site.first, _indices(site, site.named["indices"])
    if not weights.has_kernel(site, table):
        rows = _gathered(builder, site.view_of(table), 0, indices)
    elif site.bits and not read_encoding(table).format.block_size:
        rows = _rows_as_codes(site, indices)
    else:
        codes, factor = weights.within_float16(weights.codes_of(site, table, (0, 1), takes_4_bits=True))
        looked_up = builder.add(site.op, [indices, codes], [*indices.shape, codes.shape[1]], torch.float32)
        rows = weights.scaled(site, View.of(looked_up), factor)
    return builder.reshaped(rows, site.shape)


def _rows_as_codes(site: Site, indices: Tensor) -> View:
    """Look up the rows of a table with a scale for each, in integers: the codes times their scale, in 16 bits.

    EMBEDDING_LOOKUP would give floats. The table has the bytes of a linear layer's weight, and so can be tied to one.
    """
    assert site.encoding is not None
    builder, codes = site.builder, stored(site.first.all_input_nodes[0])
    scales = builder.constant(read_encoding(site.first).scale.expand(len(codes))[:, None])
    scales = builder.encoded(scales, grid(16, float(read_encoding(site.first).scale.max()) / WIDE_MAX))
    rows = builder.encoded(_gathered(builder, builder.constant(codes, grid(8, 1.0)), 0, indices), grid(16, 1.0))
    wide = site.encoding if site.bits == 16 else grid(16, max(map(abs, site.encoding.bounds)) / WIDE_MAX)
    operands = [rows, _gathered(builder, scales, 0, indices)]
    return builder.pointwise("MUL", operands, wide, fusedActivationFunction="NONE")


WRITERS = {"EMBEDDING_LOOKUP": _embedding, "GATHER": _index_select}
