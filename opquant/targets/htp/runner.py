"""What Qualcomm's runner in ExecuTorch expects of a language model's file, as its source shows. It needs a device."""

from typing import Any

from torch.fx import GraphModule

from opquant.backend import Encoding, read_encoding
from opquant.language import Runner, Shape

# The runner reads neither its end tokens nor the number of masks from the file. Both follow from its flag
# --decoder_model_version. These are the flag's values by the end token that each adds to the tokenizer's own.
_WITH_ONE_MASK = {
    "<|eot_id|>": "llama3",
    "<|im_end|>": "smollm3",
    "<|end|>": "phi_4_mini",
    "<end_of_turn>": "gemma",
    "<|user|>": "glm",
    "<|endoftext|>": "codegen",
}
_WITH_TWO_MASKS = {"<end_of_turn>": "gemma3", "<turn|>": "gemma4"}
_PLAIN = "llama2"  # which passes one mask, adds no end token, and puts the prompt into no chat template


def usual_masks(shape: Shape) -> int:
    """Return how many masks the file should take: two if the runner's version for this kind of model passes two."""
    has_version = not shape.tokens.end_texts or not _WITH_TWO_MASKS.keys().isdisjoint(shape.tokens.end_texts)
    return 2 if can_take_two_masks(shape) and has_version else 1


def can_take_two_masks(shape: Shape) -> bool:
    """Tell whether the model has both full layers and layers with one sliding window."""
    return len(shape.windows) == 2 and None in shape.windows


def constant_methods(shape: Shape, step: GraphModule, cache_bits: int) -> dict[str, Any]:
    """Return the constant methods that the runner reads."""
    logits, *caches = map(read_encoding, step.graph.output_node().all_input_nodes[: 1 + 2 * len(shape.cached)])
    tokens, layers = shape.tokens, list(shape.cached.values())
    return {
        "get_ar_len": 1,
        "get_max_batch_size": 1,
        "get_max_seq_len": shape.context,
        "get_max_context_len": shape.context,
        "get_n_layers": len(layers),
        **({"get_head_dim": layers[0].key_width, "get_n_kv_heads": layers[0].heads} if layers else {}),
        "get_vocab_size": shape.vocabulary,
        "get_use_kv_cache": True,
        "get_kv_io_bit_width": cache_bits,
        "get_logits_scale": float(logits.scale),
        "get_logits_zero_point": int(logits.zero_point),
        **({} if tokens.start_id is None else {"get_bos_id": tokens.start_id}),
        **({"get_eos_id": tokens.end_ids[0]} if tokens.end_ids else {}),
        **({"get_sliding_window": shape.windows[-1]} if any(shape.windows) else {}),
        **{f"get_kv_output_{index}_quant_attr": _described(encoding) for index, encoding in enumerate(caches)},
    }


def runner_of(shape: Shape, masks: int, prefill_length: int) -> Runner:
    """Return the runner's command for a file that takes so many `masks`, or the reason why it cannot drive one."""
    if obstacle := _obstacle(shape):
        return Runner(notes=(f"Qualcomm's runner cannot drive the file, since {obstacle}. An app calls its methods.",))
    versions, ends = _WITH_TWO_MASKS if masks == 2 else _WITH_ONE_MASK, shape.tokens.end_texts
    # The first of the ends is the tokenizer's own, so a version that adds another one is of more use.
    end = next((text for text in (*ends[1:], *ends[:1]) if text in versions), None)
    version = versions[end] if end else _WITH_TWO_MASKS["<end_of_turn>"] if masks == 2 else _PLAIN
    notes = [
        f"The runner aborts on a prompt of more than {shape.context - prefill_length} tokens. With --eval_mode=0 it "
        f"takes up to {shape.context - 1}, one at a time."
    ]
    if missed := [text for text in ends[1:] if text != end]:
        notes.append(f"It does not stop at {', '.join(missed)}, so an app must.")
    if masks == 2:
        notes.append("ExecuTorch's Android library passes one mask, so it needs a file from lower(masks=1).")
    paths = "--model_path={file}", "--tokenizer_path={tokenizer}"
    settings = f"--decoder_model_version={version}", "--eval_mode=1", "--shared_buffer", f"--seq_len={shape.context}"
    return Runner(("qnn_llama_runner", *paths, *settings, "--prompt=Once upon a time"), tuple(notes))


def _obstacle(shape: Shape) -> str | None:
    layers = shape.cached.values()
    if shape.encoder or any(layer.bias is not None for layer in shape.attentions):
        return "it passes no encoder's result and no distances for a position bias"
    if shape.states:
        return "it keeps only keys and values, and this model also has conv or recurrent states"
    if len({layer.heads for layer in layers}) > 1 or any(layer.key_width != layer.value_width for layer in layers):
        return "it needs the same number of heads in all caches, and keys as wide as the values"
    return None


def _described(encoding: Encoding) -> list[Any]:
    format = encoding.format
    return [float(encoding.scale), int(encoding.zero_point), format.qmin, format.qmax, str(format.dtype)]
