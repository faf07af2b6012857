"""Running custom annotation callbacks, which expect to edit a graph that is annotated already."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec

from opquant.compat.qconfig import InBlocks, QuantizationConfig
from opquant.core.graph import ANNOTATION
from opquant.core.provenance import allow_on_chip
from opquant.core.scales import BIAS_CODE_LIMIT


def claim(
    model: GraphModule, draft: Callable[[], None], callbacks: Iterable[Callable[[GraphModule], Any]]
) -> dict[Node, QuantizationConfig]:
    """Let the callbacks edit a draft annotation, and keep the annotations only of the nodes that they changed.

    opquant's observers depend on each other, so the rest is then planned again around those nodes. A layer that a
    callback has given per-block scales is planned again too. Return the configs of those layers.
    """
    foreign = {node for node in model.graph.nodes if ANNOTATION in node.meta}
    draft()
    drafted = [node for node in model.graph.nodes if ANNOTATION in node.meta and node not in foreign]
    plain = {node: _with_plain_specs(node) for node in drafted}
    for node, annotation in plain.items():
        node.meta[ANNOTATION] = replace(annotation, input_qspec_map=dict(annotation.input_qspec_map))
    for callback in callbacks:
        callback(model)
    for node in model.graph.nodes:
        allow_on_chip(node)
        if node in plain and _same(node.meta.get(ANNOTATION), plain[node]):
            del node.meta[ANNOTATION]
    in_blocks = {node: config for node in drafted if (config := _in_blocks(node))}
    for node in in_blocks:
        del node.meta[ANNOTATION]
    return in_blocks


def _in_blocks(node: Node) -> QuantizationConfig | None:
    """Return the node's config if a callback has given its weight a per-block spec, or else `None`."""
    specs = getattr(node.meta.get(ANNOTATION), "input_qspec_map", {})
    for spec in specs.values():
        bound = getattr(getattr(spec, "observer_or_fake_quant_ctr", None), "p", None)
        if bound is not None and bound.func is InBlocks:
            data = specs.get(node.args[0])
            return QuantizationConfig(data, data, spec, None, bound.keywords.get("block_size", ()))
    return None


def _with_plain_specs(node: Node) -> QuantizationAnnotation:
    """Return the node's annotation with the same formats but torchao's own observers, which depend on no others."""

    def plain(spec: Any) -> QuantizationSpec | None:
        if spec is None:
            return None
        if not isinstance(spec, QuantizationSpec):
            spec = spec.edge_or_node.meta[ANNOTATION].output_qspec
        observer = (MinMaxObserver if spec.ch_axis is None else PerChannelMinMaxObserver).with_args(eps=2**-40)
        # torchao quantizes in float32, in which the top of int32 overflows.
        limits = (max(spec.quant_min, -BIAS_CODE_LIMIT), min(spec.quant_max, BIAS_CODE_LIMIT))
        return QuantizationSpec(spec.dtype, observer, *limits, spec.qscheme, spec.ch_axis)

    annotation = node.meta[ANNOTATION]
    inputs = {source: plain(spec) for source, spec in annotation.input_qspec_map.items()}
    return QuantizationAnnotation(inputs, plain(annotation.output_qspec), _annotated=True)


def _same(after: QuantizationAnnotation | None, before: QuantizationAnnotation) -> bool:
    return (
        after is not None
        and after.output_qspec is before.output_qspec
        and after.input_qspec_map.keys() == before.input_qspec_map.keys()
        and all(spec is before.input_qspec_map[source] for source, spec in after.input_qspec_map.items())
    )
