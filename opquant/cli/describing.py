"""What a bundle says of a model by name: its preprocessing, a made-up sample for that, and its labels."""

import io
import json
import re
import wave
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from opquant.bundle import Context, manifest
from opquant.bundle.ports import FOLDER
from opquant.cli import made_up
from opquant.cli.notes import tell
from opquant.cli.pretrained import Batch, Pretrained
from opquant.cli.pretrained.base import AUDIO, IMAGES, TEXT, library
from opquant.cli.pretrained.timm_model import Timm
from opquant.cli.pretrained.towers import Towers
from opquant.cli.pretrained.transformer import Transformer
from opquant.core.errors import QuantizationError
from opquant.llm._processing import files_of

TOKENIZER, PROCESSOR = "tokenizer", "processor"  # the bundle's folders

_PHOTO = (320, 240)  # not square, so that a crop shows
_FILLED = 0.75  # of a clip's window, so that the padding shows


class Described(NamedTuple):
    """A model's part of a bundle, and its inputs for the made-up sample, with one row each."""

    context: Context
    inputs: Batch


def described(model: Pretrained, example: Batch, outputs: Sequence[str], pairs: bool) -> Described:
    """Describe a model whose program takes inputs like `example`, and has `outputs` of these names.

    Raises `QuantizationError` if its preprocessing cannot be loaded, or does not give such inputs.
    """
    first = example.get(model.input_names[0])
    if first is None or model.kinds not in ((IMAGES,), (TEXT,), (AUDIO,)):
        raise QuantizationError(f"{model.name} has no processor for {', '.join(example) or 'these inputs'}.")
    if model.takes == TEXT:
        context, inputs = _of_text(model, first, pairs)
    else:
        context, inputs = (_of_images if model.takes == IMAGES else _of_audio)(model, first)
    for name, tensor in example.items():
        if name not in inputs or inputs[name].shape[1:] != tensor.shape[1:]:
            raise QuantizationError(f"The processor of {model.name} gives no {name} of the shape {list(tensor.shape)}.")
    context = replace(context, labels=_labels(model, outputs), similarity=_similarity(model))
    if isinstance(model, Transformer) and "ForCTC" in type(model.whole).__name__:
        context = _with_tokens(context, model)
    return Described(context, inputs)


def tokenizer_entry(tokenizer: Any) -> tuple[manifest.Tokenizer, dict[str, bytes]]:
    """Return the manifest's entry for a tokenizer, and its files by their paths in the bundle."""
    files = {f"{TOKENIZER}/{name}": data for name, data in files_of(tokenizer).items()}
    ids = {kind: getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad", "unk", "cls", "sep", "mask")}
    whole = f"{TOKENIZER}/tokenizer.json"
    special_ids = {kind: id for kind, id in ids.items() if id is not None}
    return manifest.Tokenizer(folder=TOKENIZER, file=whole if whole in files else None, special_ids=special_ids), files


def processor_entry(processor: Any, kind: str) -> tuple[manifest.Preprocessing, dict[str, bytes]]:
    """Return the manifest's entry for an image processor or a feature extractor, and the file of its config."""
    path, text = f"{PROCESSOR}/preprocessor_config.json", processor.to_json_string()
    entry = manifest.Preprocessing.model_validate({"kind": kind, "processor": type(processor).__name__, "config": path})
    return entry, {path: text.encode()}


def _of_text(model: Pretrained, ids: Tensor, pairs: bool) -> Described:
    assert isinstance(model, Transformer)
    tokenizing, length, texts = model.tokenizing, ids.shape[-1], made_up.TEXTS[0 if pairs else 1 :]
    inputs = model.from_lines([texts] if pairs else texts, length)
    entry, files = tokenizer_entry(tokenizer := tokenizing.for_an_app(length))
    sides = {"padding_side": tokenizer.padding_side, "truncation_side": tokenizer.truncation_side}
    steps = [
        *([{"op": "prefix", "text": tokenizing.prompt}] if tokenizing.prompt else []),
        *([{"op": "lowercase"}] if tokenizing.lowers else []),
        {"op": "tokenize", "texts": len(texts), "length": length, "pad_id": tokenizing.pad_id, **sides},
    ]
    context = Context(
        preprocessing=manifest.Preprocessing(kind="text", steps=steps, sample=(sample := f"{FOLDER}/sample.json")),
        tokenizer=entry.model_copy(update={"prompts": model.pipeline.prompts or None if model.pipeline else None}),
        files=files | {sample: json.dumps(texts).encode()},
        axes=dict.fromkeys(inputs, ("batch", "token")),
    )
    return Described(context, {name: tensor[:1] for name, tensor in inputs.items()})


def _of_images(model: Pretrained, pixels: Tensor) -> Described:
    from opquant.cli.pretrained import image_steps  # which needs the extra opquant[models]

    name, (height, width), image = model.input_names[0], pixels.shape[-2:], made_up.picture(*_PHOTO)
    others = [image.rotate(90, expand=True)]
    if (
        model.from_image(others[0])[name].shape[1:] != pixels.shape[1:]
        or model.from_image(image)[name].shape[1:] != pixels.shape[1:]
    ):
        image, others = made_up.picture(width, height), []  # the processor keeps an image's proportions
    if isinstance(model, Timm):
        path, steps = f"{PROCESSOR}/data_config.json", image_steps.of_timm(model.settings)
        entry = manifest.Preprocessing(kind="image", processor="timm.data.create_transform", config=path)
        files = {path: json.dumps(model.settings, indent=1).encode()}
    else:
        assert isinstance(model, Transformer)
        entry, files = processor_entry(model.image_processor, "image")
        steps = image_steps.of_transformers(json.loads(*files.values()), height, width)
    # A processor may do anything, so the steps are given only if they are seen to do the same.
    are_right = pixels.dim() == 4 and all(
        image_steps.give(steps, own, model.from_image(own)[name][0].numpy()) for own in (image, *others)
    )
    image.save(data := io.BytesIO(), "PNG")
    entry = entry.model_copy(update={"steps": steps if are_right else None, "sample": f"{FOLDER}/sample.png"})
    axes = {name: ("batch", "channel", "height", "width")}
    context = Context(entry, files=files | {str(entry.sample): data.getvalue()}, axes=axes)
    return Described(context, model.from_image(image))


def _of_audio(model: Pretrained, features: Tensor) -> Described:
    extracting = model.extracting
    window = extracting.window(None, features.shape, None)
    sound = made_up.sound(int(window * _FILLED), extracting.rate)
    inputs = model.from_clip(sound.astype(numpy.float32) / 2**15, window)
    steps: list[dict[str, Any]] = [{"op": "resample", "rate": extracting.rate, "most_samples": window}]
    padding = {"op": "pad", "samples": window}
    if extracting.is_raw:
        scaling = [{"op": "standardize"}] if getattr(extracting.extractor, "do_normalize", False) else []
        steps += [*scaling, padding] if extracting.extractor.return_attention_mask else [padding, *scaling]
    else:
        steps += [*([] if extracting.is_fixed else [padding]), {"op": "extract_features"}]
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, sound.itemsize, extracting.rate, len(sound), "NONE", ""))
        file.writeframes(sound.tobytes())
    entry, files = processor_entry(extracting.extractor, "audio")
    entry = entry.model_copy(update={"steps": steps, "sample": f"{FOLDER}/sample.wav"})
    axes = dict.fromkeys(inputs if extracting.is_raw else (), ("batch", "sample"))
    return Described(Context(entry, files=files | {str(entry.sample): data.getvalue()}, axes=axes), inputs)


def _with_tokens(context: Context, model: Transformer) -> Context:
    """Return the context of a CTC model with its tokenizer, whose tokens are its classes."""
    try:
        own = model.tokenizing.tokenizer
    except QuantizationError as error:
        tell(f"the bundle has no labels. {error}")
        return context
    (tokenizer, files), ids = tokenizer_entry(own), list(range(model.whole.config.vocab_size))
    labels = list(map(str, own.convert_ids_to_tokens(ids)))
    return replace(context, tokenizer=tokenizer, labels=labels, files={**context.files, **files})


def _labels(model: Pretrained, outputs: Sequence[str]) -> list[str] | None:
    """Return the names of the model's classes, if it has an output that scores them."""
    if isinstance(model, Timm):
        return _timm_labels(model)
    assert isinstance(model, Transformer)
    names = getattr(model.whole.config, "id2label", None) or {}
    has_head = re.search("Classification|Detection|Segmentation", type(model.whole).__name__)
    if len(names) < 2 or not has_head or not any("logits" in name for name in outputs):
        return None
    return [str(names.get(index, "")) for index in range(max(names) + 1)]


def _timm_labels(model: Timm) -> list[str] | None:
    data, card = library("timm").data, model.card
    if names := card.get("label_names"):
        known = data.CustomDatasetInfo(names, card.get("label_descriptions"))
    elif re.search(r"in\d+k", card.get("tag") or "") and (subset := data.infer_imagenet_subset(model.model)):
        known = data.ImageNetInfo(subset)
    else:
        return None
    return [known.index_to_description(index) for index in range(known.num_classes())]


def _similarity(model: Pretrained) -> dict[str, float] | None:
    """Return what turns the dot product of two towers' embeddings into the model's logit."""
    whole = model.model.model if isinstance(model.model, Towers) else None
    if (scale := getattr(whole, "logit_scale", None)) is None:
        return None
    return {"scale": scale.exp().item(), "bias": float(getattr(whole, "logit_bias", scale * 0).detach())}
