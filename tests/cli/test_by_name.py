"""Embedders, towers and audio models by name."""

import json

import numpy
import pytest
import safetensors.torch
import soundfile
import torch
import transformers

from opquant import QuantizationError
from opquant.cli import main, pretrained, samples
from opquant.cli.pretrained import Choice, towers
from opquant.cli.pretrained.clips import Extracting
from tests.cli import models

ALL = samples.Sampling(128, 1, None, 0)
TEXTS = ["a good film", "the bridge over the river is old", "bad"]
MEAN = {"pooling_mode_mean_tokens": True}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    models.write_data(home := tmp_path_factory.mktemp("by_name"))
    models.embedder(home / "embedder", MEAN, ("Normalize", None, None))
    models.wav2vec2(home / "wav2vec2")
    models.whisper(home / "whisper")
    for family in ("CLIP", "Siglip"):
        models.two_towers(home / family, family)
    return home


@pytest.fixture
def run(home, capsys, monkeypatch):
    monkeypatch.chdir(home)
    return lambda line: (main(line.split()), *capsys.readouterr())


def embedded(folder, **choice):
    model = pretrained.load(str(folder), None, Choice(**choice))
    with torch.no_grad():
        return model.model(**(inputs := model.from_lines(TEXTS, 12))), inputs


def weighted(rows):
    weights = torch.arange(1.0, len(rows) + 1)
    return weights @ rows / weights.sum()


@pytest.mark.parametrize("pads", ["right", "left"])
@pytest.mark.parametrize(
    ("config", "pool"),
    [
        (MEAN, lambda rows: rows.mean(0)),
        ({"pooling_mode": "cls"}, lambda rows: rows[0]),
        ({"pooling_mode_lasttoken": True}, lambda rows: rows[-1]),
        ({"pooling_mode": "weightedmean"}, weighted),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda rows: rows.sum(0) / len(rows) ** 0.5),
        (MEAN | {"pooling_mode_max_tokens": True}, lambda rows: torch.cat([rows.amax(0), rows.mean(0)])),
    ],
)
def test_pooling_takes_only_the_shown_tokens(tmp_path, config, pool, pads):
    models.embedder(tmp_path, config, pads=pads)
    (got, inputs), tokens = embedded(tmp_path), embedded(tmp_path, pools=False)[0]["last_hidden_state"]
    expected = [pool(rows[mask.bool()]) for rows, mask in zip(tokens, inputs["attention_mask"], strict=True)]
    torch.testing.assert_close(got, {"sentence_embedding": torch.stack(expected)})


def test_the_modules_after_the_pooling_run_in_their_order_and_the_prompt_comes_first(tmp_path):
    weights = {"linear.weight": torch.randn(8, 16), "linear.bias": torch.randn(8)}
    dense = {"in_features": 16, "out_features": 8, "activation_function": "torch.nn.modules.activation.Tanh"}
    models.embedder(tmp_path, {"pooling_mode": "cls"}, ("Dense", dense, weights), ("Normalize", None, None))
    settings = {"prompts": {"query": "where "}, "default_prompt_name": "query", "truncate_dim": 6}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))
    (got, inputs), tokens = embedded(tmp_path), embedded(tmp_path, pools=False)[0]["last_hidden_state"]
    expected = torch.nn.functional.linear(tokens[:, 0], *weights.values()).tanh()
    torch.testing.assert_close(got["sentence_embedding"], (expected / expected.norm(dim=1, keepdim=True))[:, :6])
    assert inputs["input_ids"][:, 1].tolist() == [models.tokenizer().vocab["where"]] * 3


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (("LSTM", {}, None), "LSTM.*--no-pooling"),
        (("Dense", {"activation_function": "os.abort"}, None), "not torch's"),
        (("Dense", {"in_features": 16, "out_features": 8}, None), "lacks the weights"),
        (("Dense", {"in_features": 16, "out_features": 8}, {"linear.bias": torch.ones(8)}), "cannot be read"),
        (("Dense", None, None), "lacks 2_Dense/config.json"),
        (("Normalize", {"module_input_name": "token_embeddings"}, None), "--no-pooling"),
    ],
)
def test_a_module_that_cannot_be_included_is_never_dropped(tmp_path, module, message):
    with pytest.raises(QuantizationError, match=message):
        embedded(models.embedder(tmp_path, MEAN, module))
    assert list(embedded(tmp_path, pools=False)[0]) == ["last_hidden_state"]


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_the_data_picks_the_tower_which_gives_the_model_s_own_embeddings(home, family):
    inputs, got = {}, {}
    for data in (home / "photos", home / "lines.txt"):
        tower = pretrained.load(str(home / family), None, Choice(data=data))
        batch = samples.batches_of(data, tower, ALL._replace(batch_size=2))[0].kwargs
        inputs, got = inputs | batch, got | tower.model(**batch)
    whole = transformers.AutoModel.from_pretrained(home / family)(**inputs)
    torch.testing.assert_close(got, {"image_embeds": whole.image_embeds, "text_embeds": whole.text_embeds})


class Listening(torch.nn.Module):
    def get_text_features(self, input_ids): ...

    def get_audio_features(self, input_features): ...


@pytest.mark.parametrize(("data", "tower"), [("clips/0.wav", "audio"), ("clips", "audio"), ("lines.txt", "text")])
def test_one_clip_picks_the_audio_tower_as_a_folder_of_them_does(home, data, tower):
    assert list(towers.chosen("clap", Listening(), Choice(data=home / data)).inputs) == [tower]


@pytest.mark.parametrize(
    ("name", "options"), [("wav2vec2", {"padding": "max_length", "max_length": 16_000}), ("whisper", {})]
)
def test_a_clip_gets_the_features_of_the_model_s_own_extractor(home, tmp_path, name, options):
    wave = numpy.sin(numpy.arange(9000) / 7, dtype=numpy.float32) / 2
    soundfile.write(tmp_path / "clip.wav", wave, models.RATE, "FLOAT")
    (batch,) = samples.batches_of(tmp_path, pretrained.load(str(home / name)), ALL)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(home / name)
    expected = extractor(wave, sampling_rate=models.RATE, return_tensors="pt", **options)
    torch.testing.assert_close(batch.kwargs, dict(expected))


def test_a_long_clip_is_cut_into_samples(home, tmp_path):
    soundfile.write(
        path := tmp_path / "talk.flac", numpy.sin(numpy.arange(3 * 44_100) / 7)[:, None] * [0.5, 0.3], 44_100
    )
    batches = samples.batches_of(path, pretrained.load(str(home / "wav2vec2")), ALL._replace(seconds=0.5))
    assert [batch.kwargs["input_values"].shape for batch in batches] == [(1, 8000)] * 6


def test_features_of_any_length_are_padded_to_the_shape_of_a_file():
    extracting = Extracting("model", transformers.SeamlessM4TFeatureExtractor())
    shape = extracting(numpy.ones(100, "float32"), extracting.window(1.5, None, None))["input_features"].shape
    window = extracting.window(None, shape, None)
    assert (
        abs(window - 24_000) < 400 and extracting(numpy.ones(900, "float32"), window)["input_features"].shape == shape
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "data", "options", "signature"),
    [
        ("embedder", "lines.txt", "--length 8", "token_type_ids int64[1, 8], and returns sentence_embedding"),
        ("CLIP", "photos", "", "takes pixel_values float32[1, 3, 32, 32], and returns image_embeds"),
        ("Siglip", "lines.txt", "", "attention_mask int64[1, 16], and returns text_embeds"),
        ("whisper", "clips", "", "takes input_features float32[1, 80, 100], and returns last_hidden_state"),
    ],
)
def test_each_kind_is_quantized_and_evaluated_in_its_own_shapes(run, name, data, options, signature):
    status, out, _ = run(f"quantize {name} {data} --target xnnpack --effort low {options} -o saved")
    assert status == 0 and signature in out
    assert json.loads(run(f"evaluate {name} saved {data} --json")[1])["outputs"][0]["sqnr"] > 20


@pytest.mark.long
def test_check_takes_all_towers_or_one_and_a_clip_of_any_length(run):
    both, text = (json.loads(run(f"check CLIP --target xnnpack --json {more}")[1]) for more in ("", "--tower text"))
    assert [any("vision" in op["module"] for op in report["ops"]) for report in (both, text)] == [True, False]
    assert text["float_bytes"] < both["float_bytes"] / 2
    assert json.loads(run("check wav2vec2 --target xnnpack --seconds 0.5 --json")[1])["ops"]


@pytest.mark.parametrize("name", ["wav2vec2.masked_spec_embed", "projector.bias"])
def test_a_checkpoint_may_lack_only_the_weights_that_inference_does_not_read(tmp_path, name):
    weights = safetensors.torch.load_file(file := models.wav2vec2(tmp_path) / "model.safetensors")
    whole = pretrained.load(str(tmp_path))
    expected = whole.model(**whole.blank(seconds=1))
    safetensors.torch.save_file({key: own.clone() for key, own in weights.items() if key != name}, file)
    if "masked" in name:
        torch.testing.assert_close(pretrained.load(str(tmp_path)).model(**whole.blank(seconds=1)), expected)
    else:
        with pytest.raises(QuantizationError, match="would be random"):
            pretrained.load(str(tmp_path))


def test_a_tokenizer_with_no_pad_or_end_token_pads_without_changing_the_answer(tmp_path):
    own = transformers.LlamaForSequenceClassification(models.llama_config()).eval()
    model = pretrained.load(str(models.saved(tmp_path, own, tokenizer := models.bare_tokenizer())))
    alone = [own(tokenizer(text, return_tensors="pt").input_ids).logits for text in TEXTS]
    torch.testing.assert_close(model.model(**model.from_lines(TEXTS, 12))["logits"], torch.cat(alone))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("embedder lines.txt --tower text", "has no towers"),
        ("CLIP photos --tower audio", "--tower image or text"),
        ("CLIP lines.txt --tower image", "takes a folder of images"),
        ("CLIP data.npz", "--tower image or text"),
        ("CLIP photos --seconds 2", "takes audio"),
        ("wav2vec2 clips --length 20", "Pass --seconds"),
        ("wav2vec2 clips --seconds 0", "--seconds must be"),
        ("wav2vec2 photos", "holds no audio"),
        ("whisper clips --seconds 5", "length of its own"),
        ("whisper clips --revision v2", "is for a name on Hugging Face"),
    ],
)
def test_mistakes(run, line, message):
    status, _, err = run(f"quantize {line} --target xnnpack -o q.pte")
    assert status == 2 and message in err
