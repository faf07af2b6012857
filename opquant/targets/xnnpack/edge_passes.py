"""The passes on ExecuTorch's edge graph that XNNPACK's partitioner needs, once the float ops are decomposed."""

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
_PAD = "aten.constant_pad_nd.default"


def _calls(node: Node, op: str) -> bool:
    return getattr(node.target, "__name__", "") == op


def _pads_on_codes(module: GraphModule) -> PassResult:
    """Quantize the result of each pad that adds zeros to a dequantized tensor, as the one within `unfold` does.

    That changes no value. Lowering pads the codes in any case, and a program that expects floats would not load.
    """
    from executorch.exir.dialects._ops import ops

    graph, modified = module.graph, False
    for pad in [node for node in graph.nodes if _calls(node, _PAD)]:
        source, _, *fill = pad.args
        if not _calls(source, _DEQUANTIZE) or any(fill) or any(_calls(user, _QUANTIZE) for user in pad.users):
            continue
        readers, encoding = list(pad.users), source.args[1:]
        with graph.inserting_before(pad.next):
            codes = graph.call_function(ops.edge.quantized_decomposed.quantize_per_tensor.default, (pad, *encoding))
            values = graph.call_function(source.target, (codes, *encoding))
        codes.meta, values.meta = pad.meta | {"val": pad.meta["val"].to(encoding[-1])}, pad.meta.copy()
        for reader in readers:
            reader.replace_input_with(pad, values)
        modified = True
    return PassResult(module, modified)


def _one_dequantize_each(module: GraphModule) -> PassResult:
    """Give each reader of a dequantized tensor its own dequantize node.

    Lowering treats all readers of one such node alike, so they would get each other's layout or clamp.
    """
    shared = [node for node in module.graph.nodes if _calls(node, _DEQUANTIZE) and len(node.users) > 1]
    for node in shared:
        for reader in list(node.users)[1:]:
            with module.graph.inserting_after(node):
                reader.replace_input_with(node, module.graph.node_copy(node))
    module.recompile()
    return PassResult(module, bool(shared))


PASSES = (_pads_on_codes, _one_dequantize_each)
