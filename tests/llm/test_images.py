"""Decoders with images in their prompt."""

import pytest
import torch

import opquant
import opquant.llm
from opquant import QuantizationError
from tests.helpers import TARGET
from tests.llm.models import CONTEXT, FLOOR, IMAGE, letters, quantized, with_images, worst_row

NAMES = ["smolvlm", "gemma3", "qwen3_vl"]


def matches(model, subject, inputs, prefill):
    return worst_row(model(**inputs).logits[:, prefill - 1 :].detach(), subject.logits(prefill=prefill, **inputs))


@pytest.mark.parametrize("name", NAMES)
def test_one_image_two_or_none_match_transformers(name):
    model, sample = with_images(name)
    text = {"input_ids": torch.randint(3, IMAGE, (1, CONTEXT))}
    result = quantized(model, texts=[sample(), sample(2), *(sample() for _ in range(4)), *[text] * 4])
    assert not [found for found in result.diagnostics if found.kind == "fallback"]
    assert matches(model, result, text, 3) > FLOOR
    assert matches(model, result, sample(2), 14) > FLOOR
    inputs = sample()
    assert matches(model, result, inputs, 7) > FLOOR
    other = result.logits(prefill=7, **inputs | {"pixel_values": sample()["pixel_values"]})
    assert worst_row(model(**inputs).logits[:, 6:], other) < FLOOR - 5
    assert result.generate(**inputs, max_new_tokens=1).item() == result.logits(**inputs)[0, 0, :IMAGE].argmax()

    images = result.interface.images
    assert (images.is_bidirectional, len(images.offsets)) == (name == "gemma3", 3 * (name == "qwen3_vl"))
    for message, changes in (
        ("prefill must be a whole number from [57]", {"prefill": 2}),
        ("like its calibration samples", {"pixel_values": inputs["pixel_values"][..., :16]}),
        ("image tokens, and no image", {"pixel_values": None}),
        *([("the same grid", {"image_grid_thw": torch.tensor([[1, 6, 4]])})] if name == "qwen3_vl" else []),
    ):
        with pytest.raises(QuantizationError, match=message):
            result.logits(**inputs | changes)


def test_a_model_in_bfloat16_takes_images():
    model, sample = with_images("qwen3_vl")
    result = quantized(model.bfloat16(), texts=[sample() for _ in range(4)])
    assert matches(model.float(), result, sample(), 7) > FLOOR


def test_images_are_refused_where_they_cannot_be_right():
    model, sample = with_images("smolvlm")
    with pytest.raises(QuantizationError, match="a prompt can hold no image"):
        quantized(model, TARGET, texts=[sample()])
    with pytest.raises(QuantizationError, match="Quantize it with samples that have images"):
        quantized(model).generate(**{name: sample()[name] for name in ("input_ids", "pixel_values")})

    def mirrored(module, args, kwargs):
        pixels = kwargs.get("pixel_values")
        return args, kwargs | {"pixel_values": None if pixels is None else pixels.flip(-1)}

    model.model.register_forward_pre_hook(mirrored, with_kwargs=True)
    with pytest.raises(QuantizationError, match="a prompt with one gives other logits"):
        quantized(model, texts=[sample(), sample()])


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model_lowers_to_a_file_for_the_multimodal_runner(name, tmp_path):
    from executorch.extension.llm import runner

    model, sample = with_images(name)
    model.generation_config.eos_token_id = None
    quantized(model, texts=[sample() for _ in range(12)], effort="default").save(tmp_path / "saved")
    opquant.llm.load(tmp_path / "saved").lower(strict=True).save(file := tmp_path / "model.pte")
    program, inputs = opquant.llm.load(file), sample()
    assert min(matches(model, program, sample(2), 14), matches(model, program, inputs, 7)) > FLOOR
    assert (
        opquant.evaluate(model, file, [sample() for _ in range(4)], progress=False).outputs[0].figures[1].value < 0.02
    )
    if name != "qwen3_vl":  # whose pixels are patches, which Python's binding of the runner does not take for an image
        (tokenizer := letters()).save_pretrained(tmp_path)
        before, after = (tokenizer(text, return_tensors="pt").input_ids for text in ("A", "is what?"))
        ids, pixels = torch.cat([before, torch.full((1, 4), IMAGE), after], 1), inputs["pixel_values"]
        parts = [
            runner.make_text_input("A"),
            runner.make_image_input(pixels.view(1, 3, 32, 32)),
            runner.make_text_input("is what?"),
        ]
        pieces, settings = [], runner.GenerationConfig(echo=False, max_new_tokens=3, temperature=0.0)
        runner.MultimodalRunner(str(file), str(tmp_path / "tokenizer.json")).generate(parts, settings, pieces.append)
        assert "".join(pieces) == tokenizer.decode(program.generate(ids, 3, pixel_values=pixels)[0])
