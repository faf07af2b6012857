"""Error-compensating weight rounding, layer by layer, on inputs from the layers that are already quantized."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.accuracy import feedback
from opquant.accuracy.feedback import Moments
from opquant.accuracy.layers import Layer, by_weight, layers
from opquant.accuracy.simulation import Values
from opquant.accuracy.streams import Stream, Streams
from opquant.accuracy.workbench import Workbench
from opquant.core import graph as fx
from opquant.core.formats import Granularity
from opquant.core.scales import weight_encoding
from opquant.observers.weight import Rounded

_ROWS_PER_COLUMN = 16  # more would not sharpen the statistics much
_FEWEST_ROWS = 2**14
_ONE_CHECK_IN = 4
_WIDEST_SEARCHED = 4
_STRETCHES = (1.0, 1.1, 1.2)  # feedback adds to the values that are rounded, so it may want a wider grid
_PEAK_STRESS = 0.3
_VALUES_AT_ONCE = 2**22
_NEGLIGIBLE = 0.02
_SWEEPS = 1
_MOST_COLUMNS = 2**14  # the statistics of a wider layer take several gigabytes
_ELEMENTS = 2e9


def round_weights(bench: Workbench, refit: bool) -> str | None:
    """With `refit`, each layer aims at the float model's result, and so also makes up for the errors in its input."""
    weights = by_weight(layers(bench.draft))
    if not weights:
        return None
    streams = Streams(bench, [calls[0].node for calls in weights], _ELEMENTS, with_float=refit)
    for calls in bench.progress(weights, "Rounding weights", unit="layer"):
        streams.advance(calls[0].node)
        _round(bench, streams, calls, is_head=calls is weights[-1] or calls[0].node in bench.outputs)
    return f"{len(weights)} weights"


def _round(bench: Workbench, streams: Streams, calls: list[Layer], is_head: bool) -> None:
    layer = calls[0]
    matrices = layer.matrices(layer.values)
    if matrices.shape[2] > _MOST_COLUMNS:
        return
    bias = layer.bias_observer if len(calls) == 1 else None
    fit, check, origin = _gather(bench, streams, calls, centre=bias is not None)
    moments = fit + check
    if not (moments.count and moments.gram.isfinite().all() and moments.cross.isfinite().all()):
        return
    fit, check = (fit.centred(), check.centred()) if bias else (fit, check)
    ridge, separation, damping = feedback.choose_caution(fit, check, layer.taps, bench.generator)
    del fit, check
    free = moments.centred() if bias else moments
    wanted = matrices if ridge is None else matrices + feedback.refit(free, ridge)
    coherence = min(streams.coherence(call.node) for call in calls) if layer.taps > 1 else 0.0
    gram = feedback.steadied(free.gram, layer.taps, separation, damping, coherence)
    barely_seen = is_head and layer.taps == 1 and moments.count < matrices.shape[2]
    layer.weight_observer.tuned = rounded = _rounded(layer, wanted, gram, spare_peaks=barely_seen)
    if bias is not None:
        change = layer.matrices(rounded.encoding.dequantize(rounded.codes)) - matrices
        mean = origin + moments.inputs / moments.count
        bias.tuned = (moments.missed / moments.count - (change @ mean[..., None]).squeeze(-1)).flatten()
    bench.simulation.forget([layer.weight_observer, *layer.weight_observer.biases])


def _gather(bench: Workbench, streams: Streams, calls: list[Layer], centre: bool) -> tuple[Moments, Moments, Tensor]:
    """The moments to fit and to check, about an origin near the inputs' mean, which spares float32 a cancellation."""
    matrices = calls[0].matrices(calls[0].values)
    fit, check = Moments.empty(matrices), Moments.empty(matrices)
    origin = None if centre else torch.zeros_like(fit.inputs)
    most = math.ceil(max(_ROWS_PER_COLUMN * matrices.shape[2], _FEWEST_ROWS) / (len(streams.samples) * len(calls)))

    def rows_of(stream: Stream) -> list[Rows]:
        return [_rows(bench, layer, stream := streams.ahead(stream, layer.node), most) for layer in calls]

    for index, found in enumerate(streams.map(rows_of)):
        for inputs, missed, weights in (rows for rows in found if len(rows.weights)):
            origin = inputs.mean(1) if origin is None else origin
            (fit if (index + 1) % _ONE_CHECK_IN else check).add(inputs - origin[:, None], missed, weights)
    return fit, check, torch.zeros_like(fit.inputs) if origin is None else origin


class Rows(NamedTuple):
    inputs: Tensor  # quantized
    missed: Tensor  # of the wanted result, by the float weights
    weights: Tensor


def _rows(bench: Workbench, layer: Layer, stream: Stream, most: int) -> Rows:
    windows = layer.windows(bench.simulation.quantized((layer.input, layer.node), stream.rounded[layer.input]))
    count = layer.positions(windows).numel()
    weights = stream.weights(layer.node, windows.new_ones(count))
    picks = torch.randperm(count, generator=stream.sample.generator(layer.node.name)).to(windows.device)
    picks = picks[weights[picks] > _NEGLIGIBLE][:most]
    inputs = layer.rows(windows, picks)
    if not stream.exact:
        return Rows(inputs, inputs.new_zeros(*inputs.shape[:2], layer.matrices(layer.values).shape[1]), weights[picks])
    missed = (layer.rows(layer.windows(stream.exact[layer.input]), picks) - inputs) @ layer.matrices(layer.values).mT
    if (drift := _drift(bench, layer, stream.exact, stream.rounded, count)) is not None:
        missed += drift[picks].unflatten(1, (layer.groups, -1)).transpose(0, 1)
    return Rows(inputs, missed, weights[picks])


def _drift(bench: Workbench, layer: Layer, exact: Values, rounded: Values, count: int) -> Tensor | None:
    """If the layer's result is only added to a shortcut: that shortcut's error, which it can make up for too."""
    tensor, ops = layer.node, bench.draft.plan.ops
    while len(readers := fx.readers(tensor)) == 1 and readers[0] in ops and ops[readers[0]].demand.shared:
        tensor = readers[0]
    if len(readers) != 1 or readers[0].target is not torch.ops.aten.add.Tensor:
        return None
    shortcut: Node | None = next((other for other in readers[0].all_input_nodes if other is not tensor), None)
    if shortcut not in exact or not fx.is_float(shortcut) or fx.is_constant(shortcut):
        return None
    drift = (exact[shortcut] - rounded[shortcut]).movedim(layer.channel_axis if tensor is layer.node else -1, -1)
    channels = fx.value(layer.node).shape[layer.channel_axis]
    return drift.reshape(count, channels) if (drift.shape[-1], drift.numel()) == (channels, count * channels) else None


def _rounded(layer: Layer, wanted: Tensor, gram: Tensor, spare_peaks: bool) -> Rounded:
    """With `spare_peaks`, large weights are clipped less than the squared error would have it.

    A classifier's few large weights are what makes a class win, also one that calibration never showed.
    """
    observer = layer.weight_observer
    format, weight = observer.format, layer.from_matrices(wanted)
    importance = gram.diagonal(0, 1, 2)[:, None].expand_as(wanted)
    if spare_peaks:
        importance = importance * (1 + _PEAK_STRESS * (wanted.square() / wanted.square().mean(2, True)).nan_to_num(0))
    encoding = weight_encoding(format, weight, observer.floor(), layer.from_matrices(importance))
    steps = layer.matrices(encoding.dequantize(torch.ones_like(weight)))
    rounder = feedback.Rounder(gram, format.qmin, format.qmax)
    if format.bits <= _WIDEST_SEARCHED:
        stretch = _best_stretch(rounder, wanted, steps, format.granularity)
        encoding = encoding.stretched(stretch)
        steps = layer.matrices(encoding.dequantize(torch.ones_like(weight)))
    parts = [rounder.codes(*part, _SWEEPS).to(format.dtype) for part in _in_parts(wanted, steps)]
    return Rounded(encoding, layer.from_matrices(torch.cat(parts, 1)))


def _best_stretch(rounder: feedback.Rounder, wanted: Tensor, steps: Tensor, granularity: Granularity) -> Tensor:
    """The factor on each channel's scales under which rounding with feedback leaves the least error."""
    stretches = wanted.new_tensor(_STRETCHES)
    costs = []
    for values, step in _in_parts(wanted, steps):
        values, step = (
            values.repeat_interleave(len(stretches), 1),
            (step[:, :, None] * stretches[:, None]).flatten(1, 2),
        )
        error = rounder.codes(values, step, 0) * step - values
        costs.append(((error @ rounder.gram) * error).sum(-1))
    cost = torch.cat(costs, 1).reshape(-1, len(stretches))
    return stretches[(cost.sum(0) if granularity is Granularity.TENSOR else cost).argmin(-1)]


def _in_parts(wanted: Tensor, steps: Tensor) -> list[tuple[Tensor, Tensor]]:
    outputs = max(_VALUES_AT_ONCE // wanted[:, 0].numel(), 1)
    return list(zip(wanted.split(outputs, 1), steps.split(outputs, 1), strict=True))
