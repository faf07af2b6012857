"""The limits that vllm-ascend puts on a `transformers` model's layers, beyond those of the operators.

They were read from its source code.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch.fx import Graph, Node

from opquant.backend import Amendment, Scheme, Trait, arguments, has, is_dequantize, module_path, modules, value
from opquant.targets.ascend.ops import kronecker

INT4, STATIC, DYNAMIC = (
    Scheme("4a4w", 4, 4, dynamic=True),
    Scheme("8a8w", 8, 8),
    Scheme("8a8w_dynamic", 8, 8, dynamic=True),
)

_COARSEST_FIRST = (INT4, STATIC, DYNAMIC, None)
_FUSED: tuple[tuple[str, ...], ...] = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("attn_q_proj", "attn_k_proj", "attn_v_proj"),
    ("q", "k", "v"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
)
# The layers that must be float, by the end of their paths.
_IN_FLOAT = {
    r"(gate|router|shared_expert_gate)(\.\w+)?": "the router of a mixture of experts",
    r"kv_b_proj": "the layer that expands a latent attention's cache",
    r"indexer\.(\w+\.)?(wk|weights_proj)": "the keys and head weights of a sparse attention's indexer",
    r"(compressor|indexer)\.(kv_proj|gate_proj)": "the layers of an attention's compressor",
}
# Model families, as `transformers` names them. vLLM refuses float16 in the first list, an untied head in the second.
ONLY_BFLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "plamo2")
_ALWAYS_TIED = ("gemma", "gemma2", "gemma3", "cohere", "cohere2", "mpt")
# Families whose residual stream can be padded: only RMS norms read it, and the size of a head is a separate setting.
_PADDED_STREAM = ("gemma", "gemma2", "gemma3")

SchemeOf = Callable[[Node], Scheme | None]


def amend(graph: Graph, scheme_of: SchemeOf) -> dict[Node, Amendment]:
    """Return the `amendments` for those layers of `graph` that belong to a language model."""
    layers = [node for node in graph.nodes if has(node, Trait.LAYER) and _is_in_language_model(node)]
    return amendments(layers, scheme_of)


def keeps_constants(node: Node) -> bool:
    """Tell whether no algorithm may rotate the constants of `node`, because a checkpoint could not store the result.

    That holds for every op of a language model but an embedding. A checkpoint has a name for a table, but none for the
    rows that were looked up in advance for fixed positions.
    """
    return node.target is not torch.ops.aten.embedding.default and _is_in_language_model(node)


def amendments(layers: Iterable[Node], scheme_of: SchemeOf) -> dict[Node, Amendment]:
    """Return the layers that the loader would refuse, each with the nearest scheme that it takes."""
    amended: dict[Node, Amendment] = {}
    fused: dict[tuple[str, tuple[str, ...]], dict[Node, Scheme | None]] = defaultdict(dict)
    for node in layers:
        scheme, (parent, _, name) = scheme_of(node), module_path(node).rpartition(".")
        if scheme == INT4 and not has_int4_shape(node):
            scheme = DYNAMIC  # the table already moves such a layer to 8 bits
        if scheme is not None and (amendment := _alone(node, scheme)):
            amended[node], scheme = amendment, amendment.scheme
        for names in (names for names in _FUSED if name in names):
            fused[parent, names][node] = scheme
    for (_, names), schemes in fused.items():
        finest = max(schemes.values(), key=_COARSEST_FIRST.index)
        reason = f"vllm-ascend loads {', '.join(names)} as one layer of one type"
        amended |= {node: Amendment(finest, reason) for node, scheme in schemes.items() if scheme != finest}
    return amended


def padded_setting(node: Node) -> str | None:
    """Return the entry of the model's config that a checkpoint may enlarge to give this layer more inputs, if any."""
    if re.search(r"\blayers\.\d+\.mlp\.down_proj$", module_path(node)):
        return "intermediate_size"
    reads_stream = module_path(node).rpartition(".")[2] in (*_FUSED[0], *_FUSED[1])
    return "hidden_size" if reads_stream and _family(node) in _PADDED_STREAM else None


def needs_padding(width: int) -> bool:
    """Tell whether the loader splits this many 4-bit inputs in a way that the operator does not take."""
    return kronecker.loader_sizes(width) != kronecker.factor_sizes(width)


def has_int4_shape(node: Node) -> bool:
    outputs, inputs, *_ = _weight_shape(node)
    return outputs % 8 == 0 and kronecker.factor_sizes(inputs) is not None


def _alone(node: Node, scheme: Scheme) -> Amendment | None:
    """Return the amendment that a layer needs by itself, whatever layers it is fused with, or `None`."""
    path, kind = modules(node)[-1]
    name, width = path.rpartition(".")[2], _weight_shape(node)[1]
    for ending, what in _IN_FLOAT.items():
        if re.search(rf"(^|\.){ending}$", path):
            return Amendment(None, f"vllm-ascend keeps {what} in float")
    if not kind.endswith(("Linear", ".Conv1D")):
        return Amendment(None, f"vllm-ascend has no quantized form of {kind.rpartition('.')[2]}")
    if name == "lm_head" and _family(node) in _ALWAYS_TIED:
        return Amendment(None, "vllm-ascend reads this model's head from its embedding table, which is float")
    if scheme == INT4 and needs_padding(width) and padded_setting(node) is None:
        return Amendment(DYNAMIC, f"vllm-ascend splits {width} inputs in a way that its 4-bit operator does not take")
    return None


def _weight_shape(node: Node) -> list[int]:
    weight = arguments(node)["weight"]
    return list(value(weight.all_input_nodes[0] if is_dequantize(weight) else weight).shape)


def _classes(node: Node) -> list[str]:
    return [kind for _, kind in modules(node) if kind.startswith(("transformers.models.", "transformers_modules."))]


def _family(node: Node) -> str | None:
    """Return the model family of the innermost `transformers` module around `node`.

    For example, it is "gemma3" for a class in `transformers.models.gemma3.modeling_gemma3`.
    """
    return next((kind.split(".")[2] for kind in reversed(_classes(node))), None)


def _is_in_language_model(node: Node) -> bool:
    """Tell whether `node` lies in a causal language model, or in the language part of a multimodal one."""
    is_part = re.search(r"\b(language_model|lm_head)\b", module_path(node))
    endings = ("ForCausalLM", "LMHeadModel") + (("ForConditionalGeneration",) if is_part else ())
    return any(kind.endswith(endings) for kind in _classes(node))
