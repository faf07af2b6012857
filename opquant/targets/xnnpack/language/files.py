"""What a language model's file says of itself, and how an app or a stock runner drives its methods."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

import pydantic
import torch
from torch import Tensor

from opquant.backend import validated
from opquant.language import ENCODER, Interface, Runner, SavedDecoder, Session, Sessions, Shape, Source, Tokens
from opquant.runtimes import FORWARD, LoadedFile
from opquant.targets.xnnpack import kernels
from opquant.targets.xnnpack.language.methods import DECODER, EMBEDDING, VISION, decoder_name

Run = Callable[..., Tensor]  # takes a method's name and its inputs

_LONGEST_CALL = 512  # tokens of a prompt that torch takes at once, since it holds all their scores in memory
_DESCRIPTION = "get_opquant_interface"
_SIZES = ("get_max_seq_len", "get_max_context_len", "get_vocab_size")


class _Description(pydantic.BaseModel, extra="forbid"):
    format_version: Literal[1]
    interface: Interface


def constant_methods(shape: Shape) -> dict[str, Any]:
    """Return the methods that ExecuTorch's runners read, and one that describes the model's interface as JSON."""
    interface = Interface(shape.context, shape.vocabulary, shape.tokens, shape.encoder, shape.images)
    return {
        # The runner takes anything less than the context for a ring cache, and runs past the end of this one.
        "get_max_seq_len": shape.context,
        "get_max_context_len": shape.context,
        "get_vocab_size": shape.vocabulary,
        "get_n_layers": len(shape.cached),
        **({} if shape.tokens.start_id is None else {"get_bos_id": shape.tokens.start_id}),
        **({"get_eos_ids": list(shape.tokens.end_ids)} if shape.tokens.end_ids else {}),
        **dict.fromkeys(("use_kv_cache", "use_sdpa_with_kv_cache", "enable_dynamic_shape"), True),
        _DESCRIPTION: _Description(format_version=1, interface=interface).model_dump_json(),
    }


def load(path: str | os.PathLike[str]) -> SavedDecoder | None:
    """Return the language model in a file. One without a description must be such as `TextLLMRunner` drives."""
    file, longest = LoadedFile.read(path), _LONGEST_CALL
    if _DESCRIPTION in file.names:
        text = file.run(_DESCRIPTION)[0].encode()
        interface = validated(pydantic.TypeAdapter(_Description), text, "json", 1, f"The model in {path}").interface
    elif file.names >= {FORWARD, *_SIZES, "enable_dynamic_shape"}:
        longest, context, vocabulary = (file.run(name)[0] for name in _SIZES)
        end_ids = tuple(file.run("get_eos_ids")) if "get_eos_ids" in file.names else ()
        interface = Interface(context, vocabulary, Tokens(end_ids=end_ids))
    else:
        return None
    kernels.llm_ops()
    return SavedDecoder(sessions(lambda *call: file.run(*call)[0], interface, longest), interface)


def sessions(run: Run, interface: Interface, longest: int = _LONGEST_CALL) -> Sessions:
    """Return the sessions of an app that calls the methods through `run`. They share one cache, so one at a time."""

    def start(source: Source) -> Session:
        memory = [run(ENCODER, *source)] if interface.encoder else []
        images, position = list(source) if interface.images else [], 0

        def pieces(ids: Tensor) -> Iterator[Tensor]:
            while ids.shape[1]:
                is_image = (ids[0] == interface.images.token_id).tolist() if interface.images and images else []
                if interface.images and is_image and is_image[0]:
                    count, rows = interface.images.tokens, run(VISION, images.pop(0))
                else:
                    count = min(longest, is_image.index(True)) if any(is_image) else longest
                    rows = run(EMBEDDING, ids[:, :count]) if interface.images else ids[:, :count]
                yield rows
                ids = ids[:, count:]

        def feed(ids: Tensor) -> Tensor:
            nonlocal position
            for piece in pieces(ids):
                logits = run(decoder_name(interface), piece, *memory, torch.tensor([position]))
                position += piece.shape[1]
            return logits.view(1, 1, -1)

        return feed

    return start


def runner_of(interface: Interface) -> Runner:
    """Return how ExecuTorch's own runners drive the file."""
    paths = "--model_path={file}", "--tokenizer_path={tokenizer}"
    if interface.images:
        note = (
            "ExecuTorch's MultimodalRunner drives the file, and has no general command. Pass it the text before an "
            f"image's tokens, its pixel_values in the shape {list(interface.images.program_sizes)}, and the "
            "text after those tokens."
        )
        return Runner(notes=(note,))
    if (encoder := interface.encoder) and encoder.axis is None and len(encoder.sizes) == 3:
        files = "--processor_path=preprocessor.pte", "--audio_path=clip.wav"
        note = (
            "The preprocessor is a program that computes the encoder's features; executorch.extension.audio makes one."
        )
        return Runner(("whisper_runner", *paths, *files, "--temperature=0"), (note,))
    if encoder:
        note = f"No stock runner takes {encoder.name}. An app calls {ENCODER} once, and then {DECODER} for each token."
        return Runner(notes=(note,))
    # The runner ignores get_bos_id, and by default starts a prompt without that token.
    settings = f"--num_bos={int(interface.tokens.adds_start)}", f"--seq_len={interface.context}", "--temperature=0"
    note = f"A prompt may have up to {interface.context - 1} tokens. The runner applies no chat template."
    return Runner(("llama_main", *paths, *settings, "--prompt=Once upon a time"), (note,))
