"""Encoder-decoders: speech and translation."""

import json

import numpy
import pytest
import soundfile
import torch
import transformers

import opquant
import opquant.llm
from opquant import QuantizationError
from opquant.backend import module_path
from opquant.cli import audio, main
from opquant.cli.prompts import calls
from opquant.core.devices import on_cpu
from opquant.llm import _samples
from opquant.llm._interface import tokens_of
from opquant.llm._processing import Processing
from opquant.targets.xnnpack.language.methods import methods_of
from tests.helpers import TARGET
from tests.llm.models import FLOOR, encoder_decoder, letters, prompt, quantized, worst_row

NAMES = ["whisper", "moonshine", "t5", "marian"]


def matches(model, subject, inputs, length=20):
    ids = prompt(length)
    return worst_row(model(**inputs, decoder_input_ids=ids).logits[:, 2:].detach(), subject.logits(ids, 3, **inputs))


@pytest.mark.parametrize(("name", "target"), [*((name, "xnnpack") for name in NAMES), ("t5", TARGET)])
def test_cached_steps_match_transformers(name, target):
    model, sample = encoder_decoder(name)
    result = quantized(model, target, texts=[sample(13), *(sample() for _ in range(8))], cache_bits=16)
    assert [found for found in result.diagnostics if found.kind != "note"] == []
    assert min(matches(model, result, sample(length)) for length in (4, 13)) > FLOOR
    inputs = sample()
    new = result.generate(**inputs, max_new_tokens=3)
    assert new.equal(result.generate(torch.tensor([[1]]), 3, **inputs))
    assert result(**inputs, labels=new).logits.argmax(-1).equal(new)
    if target == "xnnpack":
        converted, _, backend, *_ = result._parts
        decoder = methods_of(on_cpu(converted.module), backend.shape, 32)["text_decoder"]
        layers = [module_path(node) for node in decoder.graph.nodes if "linear" in str(node.target)]
        crossing = {path.rpartition(".")[2][0] for path in layers if "encoder_attn" in path or "EncDec" in path}
        assert crossing == {"q", "o"}  # its keys and values are the encoder's to compute


def test_sources_are_checked_and_padding_is_dropped():
    model, sample = encoder_decoder("marian")
    batch = {
        "input_ids": prompt(10).repeat(8, 1),
        "attention_mask": (torch.arange(10) < torch.arange(3, 11)[:, None]).long(),
    }
    result, inputs = quantized(model, texts=[batch | {"labels": prompt(5).repeat(8, 1)}], source_length=12), sample(7)
    padded = {
        "input_ids": torch.cat([inputs["input_ids"], prompt(9)], 1),
        "attention_mask": (torch.arange(16) < 7)[None],
    }
    assert result.logits(**padded).equal(result.logits(**inputs))
    for message, given in (
        ("at most 12. Split it", sample(13)),
        ("needs the encoder's input as input_ids=", {}),
        ("takes no input_idz=.*'input_ids'", {"input_idz": prompt(3)}),
        ("input_ids must lie from 0 to 95", {"input_ids": prompt(3) + 96}),
        (r"shape \[1, n\]", {"input_ids": prompt(3).repeat(2, 1)}),
    ):
        with pytest.raises(QuantizationError, match=message):
            result.generate(**given)
    with pytest.raises(QuantizationError, match="cannot write its encoder's inputs"):
        opquant.llm.quantize(model)


def test_an_encoder_that_hears_its_padding_takes_only_the_whole_length_on_htp():
    model, sample = encoder_decoder("moonshine")
    result = quantized(model, TARGET, texts=[sample(8) for _ in range(8)])
    with pytest.raises(QuantizationError, match=r"no less than 3200.*have the processor pad it"):
        result.generate(**sample(6))
    padded = {"input_values": torch.nn.functional.pad(sample(6)["input_values"], (0, 800))}
    assert matches(model, result, padded | {"attention_mask": (torch.arange(3200) < 2400).long()[None]}) > FLOOR


def test_forced_and_suppressed_tokens_are_those_of_the_generation_settings():
    model, sample = encoder_decoder("whisper")
    model.generation_config.update(suppress_tokens=list(range(90)), begin_suppress_tokens=[90, 91, 92, 93, 94])
    model.generation_config.forced_decoder_ids, model.generation_config.no_timestamps_token_id = [[1, None], [2, 7]], 8
    language, *rest = quantized(model, texts=[sample() for _ in range(3)]).generate(**sample(), max_new_tokens=6)[0]
    assert language >= 90 and rest[:3] == [7, 8, 95] and min(rest[3:]) >= 90


@pytest.mark.parametrize(
    ("settings", "forced"), [({}, (None, 6, 8)), ({"language": "Hindi", "task": "translate"}, (5, 7, 8))]
)
def test_a_speech_model_keeps_its_language_and_its_task(settings, forced):
    model, _ = encoder_decoder("whisper")
    tables = {"lang_to_id": {"<|en|>": 4, "<|hi|>": 5}, "task_to_id": {"transcribe": 6, "translate": 7}}
    vars(model.generation_config).update(tables | settings, no_timestamps_token_id=8)
    assert tokens_of(model, None).forced == forced


def test_sources_may_be_stacked_or_lack_their_batch_axis():
    features, name = torch.randn(3, 8, 20), "input_features"
    for samples in (features, list(features), [{name: features}], [{name: row.numpy()} for row in features]):
        prompts = _samples.prepared(_samples.listed(samples), Processing(None), name, 9).prompts
        assert torch.stack([prompt[name] for prompt in prompts]).equal(features[:, None])


def test_audio_files_give_one_waveform_however_they_were_saved(tmp_path, capsys):
    def tone(rate):
        return 0.5 * numpy.sin(2 * numpy.pi * 440 * numpy.arange(rate) / rate)

    soundfile.write(tmp_path / "plain.wav", tone(16_000), 16_000)
    soundfile.write(tmp_path / "stereo.WAV", numpy.stack([1.5 * tone(44_100), 0.5 * tone(44_100)], 1), 44_100, "PCM_24")
    soundfile.write(tmp_path / "misnamed é.mp3", tone(8000), 8000, format="FLAC")
    soundfile.write(tmp_path / "empty.wav", tone(16_000)[:0], 16_000)
    (tmp_path / "notes.txt").write_text("no sound")
    clips = audio.clips(tmp_path, 16_000, 9)
    assert len(clips) == 3 and all(abs(clip - tone(16_000))[200:-200].max() < 1e-3 for clip in clips)
    assert "2 files" in capsys.readouterr().err
    with pytest.raises(QuantizationError, match="Save it as WAV"):
        audio.waveform(tmp_path / "notes.txt", 16_000)


@pytest.mark.long
def test_from_a_folder_of_clips_to_a_transcript(tmp_path, capsys):
    (model, _), folder, clips = encoder_decoder("moonshine"), tmp_path / "model", tmp_path / "clips"
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), letters())
    model.save_pretrained(folder), processor.save_pretrained(folder), clips.mkdir()
    for index in range(8):
        soundfile.write(clips / f"{index}.wav", torch.randn(2000 + 200 * index).mul(0.1).numpy(), 8000)
    file, clip = str(tmp_path / "model.pte"), str(clips / "3.wav")
    settings = ["--context", "24", "--source-length", "8000", "--effort", "low", "--json"]
    assert main(["llm", str(folder), str(clips), "-o", file, *settings, "--prompt", clip]) == 0
    printed = json.loads(capsys.readouterr().out)["text"]
    assert main(["generate", file, str(folder), clip]) == 0 and capsys.readouterr().out.strip() == printed != ""
    assert main(["evaluate", str(folder), file, str(clips), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"]["standing"] in ("sound", "fair")
    interface = opquant.llm.load(file).interface
    for samples, lengths in ((20_000, [6667, 6667, 6666]), (100, [interface.encoder.shortest])):
        pieces = calls(numpy.ones(samples, "float32"), Processing(folder), interface)
        assert [piece["input_values"].shape[1] for piece in pieces] == lengths


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "target"), [("t5", "xnnpack"), ("whisper", "xnnpack"), *((name, TARGET) for name in NAMES)]
)
def test_the_program_matches_transformers(name, target, tmp_path):
    model, sample = encoder_decoder(name)
    program = quantized(model, target, texts=[sample(8) for _ in range(8)]).lower(time_limit=0, strict=True)
    if target == TARGET:
        assert (program.delegates, program.fallbacks) == (3, [])
    else:
        program.save(tmp_path / "model.pte")
        program = opquant.llm.load(tmp_path / "model.pte")
    assert matches(model, program, sample(8 if name == "moonshine" else 5), 5) > FLOOR
