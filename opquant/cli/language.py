"""The commands for generative models."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from opquant import llm
from opquant.bundle import program_name
from opquant.cli import bundles, prompts
from opquant.core.errors import QuantizationError, require_number
from opquant.core.files import expanded
from opquant.evaluation import evaluate
from opquant.llm import _hub, _samples, _source
from opquant.llm._loading import is_saved
from opquant.llm._model import parts_of
from opquant.llm._processing import Processing
from opquant.llm._sampling import Sampling
from opquant.report import Report
from opquant.targets import get_target

_SETTINGS = ("target", "scheme", "context", "cache_bits", "source_length", "effort", "max_bytes", "spare_bits", "seed")
_PROGRAMS = (".pte", ".gguf")
_NEW_TOKENS = 64  # of a decoder's answer; a transcript or a translation runs to its end
_EVALUATED = 128  # photos or clips


class Converted(NamedTuple):
    """What `opquant llm` has made: the report, what to tell of the file's runner, and the answer to a prompt."""

    report: Report
    runner: str
    answer: str | None


def converted(args: Namespace, **judging: Any) -> Converted:
    """Quantize or load the model, and write each output: a folder for the model, or a file for its program."""
    _require_sampling(args)
    args.model = _hub.pinned(args.model, args.revision)
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    files = [path for path in args.output if path.suffix.lower() in _PROGRAMS]
    if args.target is None and (args.template or any(map(_source.is_gguf, files))):
        settings["target"] = "gguf"
    for file in files:
        if _source.is_gguf(file) != (str(settings.get("target")).lower() == "gguf"):
            raise QuantizationError(f"{file} has the wrong suffix: the target gguf writes .gguf, and the others .pte.")
    options = {"template": args.template} if args.template else {}
    model = _loaded(args, settings) if expanded(args.model).is_dir() and is_saved(args.model) else None
    chip = parts_of(model).target if model else get_target(settings.get("target", "xnnpack"))
    bundles.require_folder(args, chip, [expanded(args.model), args.data])
    has_encoder = bool(model.interface.encoder) if model else _source.config_of(args.model).is_encoder_decoder
    processing = Processing(args.model, model and model.processor)
    if args.prompt is not None:  # a mistake in it shows before the work, so that none is lost
        prompts.read(args, Processing(args.model, processing.if_any()), has_encoder)
    if model is None:
        most = _samples.MOST_SOURCES if has_encoder else _samples.MOST_PHOTOS
        samples = args.data and prompts.samples(args.data, args.column, processing, has_encoder, most)
        if args.image and not _samples.has_images(samples or ()):
            raise QuantizationError("--image needs a model that was calibrated on photos. Name a folder of them.")
        model = llm.quantize(args.model, samples, tokenizer=processing.if_any(), **settings, **options)
    for folder in set(args.output) - {*files}:
        model.save(folder)
    program = model.lower(**judging, **options) if files or args.bundle else None
    if program:
        for file in files:
            if file.resolve() != bundles.program_path(args, chip):
                program.save(file)
        if args.bundle:
            bundles.of_language_model(args, model, program, options)
    answer = None if args.prompt is None else _answer(program or model, processing.if_any(), args)
    runner = _runner(program, files[0] if files else args.bundle / program_name(chip), args.model) if program else ""
    return Converted((program or model).report, runner, answer)


def evaluated(args: Namespace, **settings: Any) -> Report:
    """Compare a generative model's program, or its saved folder, with the float model."""
    for option in ("length", "seconds", "pairs", "objective", "tower", "no_pooling"):
        if getattr(args, option) is not None:
            raise QuantizationError(f"--{option.replace('_', '-')} is not for a language model. Leave it out.")
    args.model = _hub.pinned(args.model, args.revision)
    most = _EVALUATED if args.samples is None else int(require_number("--samples", args.samples, 1, 2**31))
    quantized, processing = llm.load(args.quantized), Processing(args.model)
    samples = prompts.samples(args.data, args.column, processing, bool(quantized.interface.encoder), most)
    if args.samples is not None and not (quantized.interface.encoder or args.data.is_dir()):
        raise QuantizationError("--samples counts photos, clips or an encoder's texts, not running text. Leave it out.")
    return evaluate(args.model, quantized, samples[:most] if quantized.interface.encoder else samples, **settings)


def generated(args: Namespace) -> str:
    """Run `opquant generate`, and return the text to print."""
    _require_sampling(args)
    args.tokenizer = _hub.pinned(args.tokenizer, args.revision)
    program = llm.load(args.program)
    is_folder = expanded(args.tokenizer).is_dir() and is_saved(args.tokenizer)
    processing = Processing(args.tokenizer, llm.load(args.tokenizer).processor if is_folder else None)
    if processing.tokenizer.vocab_size > program.vocabulary:
        raise QuantizationError(
            f"{args.tokenizer} has {processing.tokenizer.vocab_size} tokens, and the program {program.vocabulary}. "
            "Name the model that it was made from."
        )
    text = _answer(program, processing.if_any(), args)
    return json.dumps({"text": text}) if args.json else text


def _loaded(args: Namespace, settings: dict[str, Any]) -> llm.LanguageModel:
    if fixed := [name for name in settings if name not in ("target", "seed")] or args.data:
        what = f"--{fixed[0].replace('_', '-')}" if isinstance(fixed, list) else "the data"
        raise QuantizationError(f"{args.model} is quantized already. Leave {what} out, or name the float model.")
    return llm.load(args.model, target=settings.get("target"))


def _require_sampling(args: Namespace) -> None:
    require_number("--max-new-tokens", args.max_new_tokens or 0, 0, 2**31, whole=True)
    Sampling(args.temperature or 0, args.top_k, 1 if args.top_p is None else args.top_p)


def _answer(model: llm.Generating, processor: Any, args: Namespace) -> str:
    interface = model.interface
    processing = Processing(processor, None, interface.photo_size)
    usual = model.context if interface.encoder else _NEW_TOKENS
    settings = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    settings["max_new_tokens"] = usual if args.max_new_tokens is None else args.max_new_tokens
    calls = prompts.calls(prompts.read(args, processing, bool(interface.encoder)), processing, interface)
    texts = [
        processing.tokenizer.decode(model.generate(**settings, **call)[0], skip_special_tokens=True) for call in calls
    ]
    return " ".join(text.strip() for text in texts) if interface.encoder else texts[0]


def _runner(program: llm.LanguageProgram, file: Path, model: str) -> str:
    """Return the lines that tell how a stock runner drives the file."""
    command = program.runner_command(file, _source.file_of(model, "tokenizer.json") or "tokenizer.json")
    return "\n".join([*([f"The stock runner drives it with:\n  {command}"] if command else []), *program.runner_notes])
