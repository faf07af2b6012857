"""An app that follows the manifest's steps gets the inputs that the model's own processor gives."""

import json

import numpy
import pytest
import torch
import transformers

from opquant.cli import describing, pretrained, samples
from opquant.cli.pretrained import Choice
from tests.bundle import app
from tests.cli import models

ALL = samples.Sampling(8, 1, None, 0)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    models.write_data(home := tmp_path_factory.mktemp("data"))
    return home


def described(folder, data, outputs=()):
    """Return the context, the model's inputs for its sample, and those of an app."""
    model = pretrained.load(str(folder), None, Choice(data=data))
    example = samples.batches_of(data, model, ALL)[0].kwargs
    context, inputs = describing.described(model, example, outputs, pairs=False)
    for name, contents in context.files.items():
        (folder / "app" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "app" / name).write_bytes(contents)
    parts = {name: getattr(context, name) for name in ("preprocessing", "tokenizer")}
    manifest = {name: part.model_dump(exclude_none=True) for name, part in parts.items() if part}
    method = {"inputs": [{"name": name} for name in inputs]}
    return context, inputs, lambda: app.inputs_of(folder / "app", manifest, method)


def resnet(processor):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "day", 1: "night"})
    return lambda folder: models.saved(folder, transformers.ResNetForImageClassification(config), processor)


@pytest.mark.parametrize(
    "make",
    [
        models.classifier,
        lambda folder: models.classifier(folder, crop_mode="squash", interpolation="bilinear"),
        lambda folder: models.two_towers(folder, "CLIP"),
        lambda folder: models.two_towers(folder, "Siglip"),
        resnet(transformers.ConvNextImageProcessor(size={"shortest_edge": 32})),
        resnet(transformers.BitImageProcessor(size={"shortest_edge": 24}, do_center_crop=False)),
        resnet(transformers.MobileViTImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})),
    ],
)
def test_image_steps(home, tmp_path, make):
    context, inputs, by_steps = described(make(tmp_path), home / "photos")
    ((name, got),) = by_steps().items()
    level = 1 / 255 / min(context.preprocessing.steps[-1].get("std", [1]))
    assert (
        numpy.abs(got - inputs[name].numpy()).max() <= 2.01 * level
    )  # two resamplers round each pass in their own way


def test_steps_that_differ_from_the_processor_are_left_out(home, tmp_path):
    context = described(models.classifier(tmp_path, crop_mode="border"), home / "photos")[0]
    assert context.preprocessing.steps is None
    assert json.loads(context.files[context.preprocessing.config])["crop_mode"] == "border"


def test_text_steps_with_a_prompt_and_without_a_pad_token(home, tmp_path):
    models.embedder(tmp_path, {"pooling_mode": "mean"}, pads="left")
    models.bare_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    (tmp_path / "config_sentence_transformers.json").write_text(
        '{"prompts": {"q": "Bad "}, "default_prompt_name": "q"}'
    )
    context, inputs, by_steps = described(tmp_path, home / "lines.txt")
    assert all(numpy.array_equal(by_steps()[name], own) for name, own in inputs.items())
    assert inputs["input_ids"].shape == (1, 20) and inputs["input_ids"][0, :2].tolist() == [2, 4]
    assert context.tokenizer.prompts == {"q": "Bad "} and "pad" not in context.tokenizer.special_ids


@pytest.mark.parametrize("masks", [False, True])
def test_audio_steps(home, tmp_path, masks):
    models.saved(models.wav2vec2(tmp_path), transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masks))
    _, inputs, by_steps = described(tmp_path, home / "clips")
    torch.testing.assert_close(torch.from_numpy(by_steps()["input_values"]).float(), inputs["input_values"])


def test_the_labels_of_a_ctc_model_are_its_tokens(home, tmp_path):
    config = transformers.AutoConfig.from_pretrained(models.wav2vec2(tmp_path), vocab_size=len(models.WORDS))
    models.saved(tmp_path, transformers.Wav2Vec2ForCTC(config))
    context = described(tmp_path, home / "clips", ["logits"])[0]
    assert context.preprocessing.steps and context.labels is None
    (tmp_path / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(models.WORDS)}))
    assert described(tmp_path, home / "clips", ["logits"])[0].labels == models.WORDS


def test_labels_and_the_scale_of_two_towers(home, tmp_path):
    assert described(models.classifier(tmp_path / "timm"), home / "photos")[0].labels == ["cat", "dog", "fox"]
    folder = resnet(transformers.ViTImageProcessor())(tmp_path / "resnet")
    assert described(folder, home / "photos", ["logits"])[0].labels == ["day", "night"]
    context = described(models.two_towers(tmp_path / "clip", "CLIP"), home / "lines.txt")[0]
    assert context.labels is None and context.similarity == pytest.approx({"scale": 1 / 0.07, "bias": 0}, rel=1e-3)
