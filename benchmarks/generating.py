"""A model that reads photos, speech or a text to translate: its XNNPACK file's size, KL and speed beside float's.

python -m benchmarks.generating smolvlm DATA
python -m benchmarks.generating whisper FOLDER_OF_CLIPS
python -m benchmarks.generating t5 DATA
"""

import argparse
import math
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import torch
import transformers
from PIL import Image
from torch import Tensor

import opquant.llm
from benchmarks.tasks import rows, shuffled
from opquant.cli import audio
from opquant.llm._processing import Processing

ROUNDS, STEPS = 5, 16
SPOKEN_SECONDS = (2.5, 30)  # shorter clips are single words or tones
QUESTION = "Describe this photo."


class Case(NamedTuple):
    """A model with its samples to calibrate on, and the processor's tensors of others to evaluate on."""

    model: Any
    processor: Any
    calibration: list[Any]
    evaluation: list[dict[str, Tensor]]
    context: int
    answer_length: int


def smolvlm(data: Path) -> Case:
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    photos = [Image.open(path) for path in shuffled(sorted((data / "photos").glob("*.jpg")))[:66]]
    model, processing = (
        transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32),
        Processing(name),
    )
    evaluation = [processing.photo_prompt(photo, QUESTION) for photo in photos[16:]]
    return Case(model, processing.processor, photos[:16], evaluation, 512, 32)


def whisper(folder: Path) -> Case:
    name = "openai/whisper-tiny"
    processing = Processing(name)
    rate, (shortest, longest) = processing.sampling_rate, SPOKEN_SECONDS
    clips = shuffled([clip for clip in audio.clips(folder, rate, 10_000) if shortest <= len(clip) / rate <= longest])
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    return Case(model, processing.processor, clips[:24], [processing.clip(clip) for clip in clips[24:124]], 448, 200)


def t5(data: Path) -> Case:
    name = "google-t5/t5-small"
    model, processing = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), Processing(name)
    dev, test = (
        [f"translate English to German: {row['sentence1']}" for row in shuffled(rows(data / f"text/stsb_{split}.tsv"))]
        for split in ("dev", "test")
    )
    return Case(model, processing.processor, dev[:64], [processing.text(text) for text in test[:100]], 256, 64)


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def show(label: str, figures: dict[str, float]) -> None:
    print(f"{label}: {', '.join(f'{name} {figure:.4g}' for name, figure in figures.items())}", flush=True)


def in_float(model: Any, samples: list[Any], **settings: Any) -> opquant.llm.LanguageProgram:
    """Return the same program with every layer in float32."""
    converted = opquant.llm.quantize(model, samples, overrides={"*": None}, effort="low", progress=False, **settings)
    return converted.lower(verify=False)


@torch.no_grad()
def scores(case: Case, program: opquant.llm.Generating) -> dict[str, float]:
    """Score the program on the float model's greedy answers, and compare an encoder-decoder's own words too."""
    divergences, agreements, answers = [], [], []
    for inputs in case.evaluation:
        settings = {"max_new_tokens": case.answer_length, "do_sample": False, "num_beams": 1}
        generated = case.model.generate(**inputs, **settings, return_dict_in_generate=True, output_logits=True)
        ids, wanted = generated["sequences"], torch.cat(generated["logits"]).log_softmax(-1)
        if case.model.config.is_encoder_decoder:
            source, prompt = inputs, 1 + len(program.interface.tokens.forced)
            own = program.generate(max_new_tokens=case.answer_length, **inputs)
            answers.append(
                [case.processor.decode(text, skip_special_tokens=True) for text in (ids[0, prompt:], own[0])]
            )
        else:
            source, prompt = (
                {name: inputs[name] for name in inputs if name.startswith("pixel")},
                inputs["input_ids"].shape[1],
            )
        got = program.logits(ids[:, :-1], prompt, **source)[0].log_softmax(-1)
        divergences += (wanted.exp() * (wanted - got)).sum(-1).tolist()
        agreements += (wanted.argmax(-1) == got.argmax(-1)).tolist()
    figures = {
        "samples": len(case.evaluation),
        "KL": statistics.mean(divergences),
        "token agreement": statistics.mean(agreements),
    }
    words = [
        [" ".join(re.findall(r"[\w']+", text.lower())) or "-" for text in side] for side in zip(*answers, strict=True)
    ]
    return figures | ({"words that differ": jiwer.wer(*words)} if words else {})


def speeds(programs: dict[str, opquant.llm.Generating], inputs: dict[str, Tensor]) -> None:
    """The files take turns, on one thread, and each counts with its best round."""
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(1)
    first, steps = (dict.fromkeys(programs, math.inf) for _ in range(2))

    for _ in range(ROUNDS):
        for label, program in programs.items():
            ids, source = program._checked(None, dict(inputs), program.context, "")
            start = time.process_time()
            (feed := program._session(source))(ids)
            middle = time.process_time()
            for _ in range(STEPS):
                feed(ids[:, -1:])
            first[label], steps[label] = (
                min(first[label], middle - start),
                min(steps[label], time.process_time() - middle),
            )
    for label in programs:
        show(label, {"CPU seconds to the first token": first[label], "tokens per CPU second": STEPS / steps[label]})


def stock_runner(case: Case, path: Path) -> str:
    """Return what `MultimodalRunner` says of the first photo to evaluate on."""
    from executorch.extension.llm import runner

    inputs, tokenizer, pieces = case.evaluation[0], case.processor.tokenizer, []
    before, *_, after = tokenizer.decode(inputs["input_ids"][0]).split(case.processor.image_token)
    prompt = [
        runner.make_text_input(before),
        runner.make_image_input(inputs["pixel_values"][0]),
        runner.make_text_input(after),
    ]
    tokenizer.save_pretrained(path.parent)
    settings = runner.GenerationConfig(echo=False, max_new_tokens=case.answer_length, temperature=0.0)
    runner.MultimodalRunner(str(path), str(path.with_name("tokenizer.json"))).generate(prompt, settings, pieces.append)
    return "".join(pieces)


def main() -> None:
    cases = {case.__name__: case for case in (smolvlm, whisper, t5)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=cases)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/, or for Whisper one of clips")
    parser.add_argument("--scheme")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--no-float", action="store_true", help="leave out the float file")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the files")
    args, scratch = parser.parse_args(), tempfile.TemporaryDirectory()
    case, folder = cases[args.model](args.data), args.keep or Path(scratch.name)
    settings = {"context": case.context, "tokenizer": case.processor}

    start = cpu_seconds()
    quantized = opquant.llm.quantize(
        case.model, case.calibration, scheme=args.scheme, effort=args.effort, progress=False, **settings
    )
    quantized.save(folder / "saved")
    seconds = {"quantize": cpu_seconds() - start}
    lowered = {"opquant": quantized.lower()}
    show("CPU seconds", seconds | {"lower and verify": cpu_seconds() - start - seconds["quantize"]})
    print(lowered["opquant"].report, flush=True)
    lowered |= {} if args.no_float else {"float": in_float(case.model, case.calibration[:2], **settings)}
    programs = {}
    for label, program in lowered.items():
        program.save(path := folder / f"{label}.pte")
        show(
            label, {"MB": path.stat().st_size / 1e6, "delegates": program.delegates, "CPU ops": len(program.fallbacks)}
        )
        programs[label] = opquant.llm.load(path)
    speeds(programs, case.evaluation[0])
    if quantized.interface.images:
        print("MultimodalRunner:", stock_runner(case, folder / "opquant.pte"))
    show("opquant", scores(case, programs["opquant"]))


if __name__ == "__main__":
    main()
