"""The `opquant` command. This module imports no torch, so that help answers at once."""

import argparse
import contextlib
import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from opquant.core.errors import QuantizationError, first_line
from opquant.core.files import expanded

_OBJECTS_PER_COLLECTION = 100_000  # tracing makes millions, and the default spends a tenth of the time on them
_TRUST = "A .pt2 file can run code when it is loaded: open only those that you would trust as a script."
_MODEL = "the float model: a timm or transformers name or folder, or a .pt2 file from torch.export.save"
_DATA = (
    "a folder of images or of audio clips, or lines of text, CSV, TSV or JSON Lines, for a timm or transformers model; "
    "or .npy, .npz, .safetensors, .pt or .pth, with one tensor per input and the samples along the first axis"
)
_STRICT = "exit with 3 if an output is poor, 4 if the program is wrong, or 5 if that could not be checked"
_STATUS = (
    "Exit status: 0 on success, 1 if check finds an op on the CPU, 2 for a mistake in the input; see also --strict."
)


def whole_number(text: str) -> int:
    """Parse a whole number, which may also be written like 80e6."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("opquant", description="Quantize PyTorch models for a device.", epilog=_STATUS)
    commands = parser.add_subparsers(dest="command", required=True)

    def revision(own: argparse.ArgumentParser) -> None:
        own.add_argument("--revision", help="the branch, tag or commit of a name on Hugging Face (default: main)")

    def command(name: str, summary: str, takes_model: bool = True) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, epilog=_TRUST if takes_model else None)
        if takes_model:
            needs = "a module that registers operators or result types of the model"
            own.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=needs)
            revision(own)
            tower = "of a model such as CLIP (default: the one that takes the data)"
            own.add_argument("--tower", choices=["image", "text", "audio"], help=tower)
            alone = "take the encoder of a sentence-transformers model alone, with a vector for each token"
            own.add_argument("--no-pooling", action="store_true", default=None, help=alone)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        return own

    def shapes(own: argparse.ArgumentParser) -> None:
        own.add_argument("--batch-size", type=int, metavar="N", help="of the program, for a model by name (default: 1)")
        own.add_argument("--length", type=int, metavar="TOKENS", help="to pad or cut each line to (default: 128)")
        own.add_argument("--seconds", type=float, help="to pad or cut each clip to (default: the longest, up to 10)")

    def column(own: argparse.ArgumentParser, repeated: str) -> None:
        meaning = f"the column of a table that holds the text, by name or by number from 1; {repeated}"
        own.add_argument("--column", action="append", metavar="COLUMN", help=meaning)

    def data_options(own: argparse.ArgumentParser) -> None:
        column(own, "give it twice for pairs of texts")
        two = "each sample is two texts: a table's two text columns, or a line with a tab"
        own.add_argument("--pairs", action="store_true", default=None, help=two)

    def preprocessing(own: argparse.ArgumentParser) -> None:
        named = "the timm or transformers model whose preprocessing makes a saved result's inputs"
        own.add_argument("--model", dest="preprocessing", metavar="MODEL", help=named)

    def reports(own: argparse.ArgumentParser) -> None:
        own.add_argument("--report", type=expanded, action="append", default=[], help="write it as .html or .json")

    def bundle(own: argparse.ArgumentParser) -> None:
        meaning = "write the program there, with a manifest, a reference input and all else that an app needs"
        own.add_argument("--bundle", type=expanded, metavar="FOLDER", help=meaning)

    def time_limit(own: argparse.ArgumentParser, default: str = "60") -> None:
        meaning = f"for running the program beside the float model (default: {default})"
        own.add_argument("--time-limit", type=float, metavar="SECONDS", help=meaning)

    def compiling(own: argparse.ArgumentParser) -> None:
        codes, images = "for HTP, Arm and LiteRT: take and return codes", "for LiteRT: take and return images as NHWC"
        own.add_argument("--integer-io", action="store_true", default=None, help=codes)
        own.add_argument("--channels-last", action="store_true", default=None, help=images)
        stock = "for an Ethos-U, as Vela names it (default: that of ExecuTorch's stock runner)"
        own.add_argument("--memory-mode", metavar="MODE", help=f"such as Shared_Sram; {stock}")
        own.add_argument("--system-config", metavar="NAME", help=f"such as Ethos_U85_SYS_DRAM_High; {stock}")

    def profile(own: argparse.ArgumentParser) -> None:
        meaning = "time the program beside the float one on this machine, which takes a second lowering"
        own.add_argument("--profile", action="store_true", help=meaning)

    def settings(own: argparse.ArgumentParser) -> None:
        own.add_argument("--target", help="such as htp:SM8650 or xnnpack; `opquant targets` lists them")
        own.add_argument(
            "--scheme", help="activation bits, then weight bits (default: auto, which is 8a8w except on a CPU)"
        )
        own.add_argument("--recipe", type=expanded, help="a TOML file of settings; other options take precedence")
        reports(own)

    def tuning(own: argparse.ArgumentParser) -> None:
        own.add_argument("--effort", choices=["low", "default", "high"], help="low only calibrates")
        own.add_argument("--max-bytes", type=whole_number, metavar="BYTES", help="the most that all constants may take")
        own.add_argument("--spare-bits", type=float, metavar="BITS", help="that may be added per weight")
        own.add_argument("--seed", type=int, help="default: 0")
        own.add_argument("--strict", action="store_true", help=_STRICT)
        time_limit(own)

    quantize = command("quantize", "Quantize a model, and write a compiled program, a graph or a saved result.")
    quantize.add_argument("model", help=_MODEL)
    quantize.add_argument("data", type=expanded, help=f"calibration data: {_DATA}")
    forms = ".pte, .tflite or .onnx for a program, .pt2 for the graph, or a folder for a saved result; may be repeated"
    quantize.add_argument("-o", "--output", type=expanded, action="append", default=[], help=forms)
    bundle(quantize)
    quantize.add_argument("--samples", type=int, metavar="N", help="the most images, lines or clips (default: 128)")
    shapes(quantize)
    data_options(quantize)
    settings(quantize)
    tuning(quantize)
    compiling(quantize)
    profile(quantize)
    quantize.add_argument("--objective", choices=["mse", "kl", "cosine"], help="default: the one that fits each output")
    quantize.add_argument("--promote", type=float, metavar="SHARE", help="of activations that may get 16 bits")
    quantize.add_argument(
        "--save-recipe", type=expanded, metavar="FILE", help="write what was decided, to repeat the run"
    )

    lower = command("lower", "Compile a saved result for its target, and verify the program.")
    lower.add_argument("result", type=expanded, help="the folder that quantize or result.save wrote")
    lower.add_argument("data", type=expanded, nargs="?", help="to verify on (default: a made-up input)")
    lower.add_argument("-o", "--output", type=expanded, help="the .pte, .tflite or .onnx file")
    bundle(lower)
    lower.add_argument("--strict", action="store_true", help=_STRICT)
    lower.set_defaults(length=None)
    compiling(lower)
    data_options(lower)
    preprocessing(lower)
    reports(lower)
    time_limit(lower)
    profile(lower)

    evaluate = command("evaluate", "Compare a program or a quantized graph with its float model, on test data.")
    evaluate.add_argument("model", help=_MODEL)
    evaluate.add_argument("quantized", type=expanded, metavar="file", help="a program's file, a .pt2 or a saved result")
    evaluate.add_argument("data", type=expanded, help=f"test data that calibration has not seen: {_DATA}")
    evaluate.add_argument("--samples", type=int, metavar="N", help="the most images, lines or clips (default: 128)")
    evaluate.add_argument(
        "--length", type=int, metavar="TOKENS", help="to pad or cut each line to (default: the file's)"
    )
    evaluate.add_argument("--seconds", type=float, help="to pad or cut each clip to (default: the file's)")
    evaluate.add_argument("--seed", type=int, default=0, help="by which the samples are drawn (default: 0)")
    data_options(evaluate)
    evaluate.add_argument("--objective", choices=["mse", "kl", "cosine"], help="default: the one that fits each output")
    evaluate.add_argument("--metric", metavar="MODULE:FUNCTION", help="scores a model; higher is better")
    evaluate.add_argument("--tolerance", type=float, help="the most of that score which may be lost")
    evaluate.add_argument("--strict", action="store_true", help=_STRICT)
    reports(evaluate)
    time_limit(evaluate, "none")

    check = command("check", "Say, without data, whether a model will run whole on a target, and if not why.")
    check.add_argument("model", help=_MODEL)
    settings(check)
    shapes(check)

    diagnose = command("diagnose", "Find the layers that cost a quantized model its accuracy.")
    diagnose.usage = "%(prog)s [options] RESULT [DATA]\n       %(prog)s [options] MODEL QUANTIZED DATA"
    diagnose.add_argument("model", help=f"a saved result, or {_MODEL}")
    converted = "a saved result, or the converted graph as .pt2, from any PT2E quantizer"
    diagnose.add_argument("quantized", type=expanded, nargs="?", help=converted)
    diagnose.add_argument("data", type=expanded, nargs="?", help=f"{_DATA}. Default: a made-up input")
    diagnose.set_defaults(length=None)
    data_options(diagnose)
    preprocessing(diagnose)
    diagnose.add_argument("--target", help="suggest only this target's schemes")
    diagnose.add_argument("--lower", action="store_true", help="also find where the target departs from the graph")

    def answering(own: argparse.ArgumentParser) -> None:
        own.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 64, or an encoder-decoder's context")
        own.add_argument("--chat", action="store_true", help="put the prompt into the tokenizer's chat template")
        own.add_argument("--image", type=expanded, metavar="FILE", help="a photo that the prompt asks about")
        own.add_argument("--temperature", type=float, help="draw each token; by default the most likely one is taken")
        own.add_argument("--top-k", type=int, metavar="N", help="draw from so many of the most likely tokens")
        own.add_argument("--top-p", type=float, metavar="SHARE", help="draw from the likeliest tokens up to this share")

    prompt = "a text, or an audio file for a speech model"
    llm = command("llm", "Turn a generative model into a program that writes text.", takes_model=False)
    llm.add_argument(
        "model", help="a name on Hugging Face, a .gguf file, or the folder of a model, an adapter or a saved model"
    )
    samples = (
        "to calibrate on: some thousand words as text, CSV, TSV or JSON Lines, or a folder of photos or of clips. "
        "Without it, a decoder writes its own text"
    )
    llm.add_argument("data", type=expanded, nargs="?", help=samples)
    column(llm, "repeat it to join several")
    forms = "a .pte or .gguf file for the program, or a folder for the quantized model; may be repeated"
    llm.add_argument("-o", "--output", type=expanded, action="append", default=[], help=forms)
    bundle(llm)
    llm.add_argument("--target", help="xnnpack (default), gguf, or one such as htp:SM8650")
    llm.add_argument("--template", type=expanded, metavar="FILE", help="for gguf: the model's float GGUF file")
    llm.add_argument(
        "--scheme", help="default: 8a4w_dynamic, q4_0 or on HTP 16a4w_block; 8-bit weights in an encoder-decoder"
    )
    llm.add_argument("--context", type=int, metavar="TOKENS", help="of a prompt and its answer (default: 1024)")
    llm.add_argument("--cache-bits", type=int, help="32 (default), 16 or 8 on XNNPACK; 8 (default) or 16 on HTP")
    llm.add_argument("--source-length", type=int, metavar="N", help="an encoder's longest input, in tokens or samples")
    revision(llm)
    reports(llm)
    llm.add_argument("--prompt", help=f"also generate from this: {prompt}")
    tuning(llm)
    answering(llm)

    generate = command(
        "generate", "Generate text with a program that llm wrote for XNNPACK or GGUF.", takes_model=False
    )
    generate.add_argument("program", type=expanded, help="the .pte or .gguf file, or a saved model's folder")
    generate.add_argument("tokenizer", help="the model's name or folder")
    generate.add_argument("prompt", help=prompt)
    generate.add_argument("--seed", type=int, help="for the draws; by default they differ each time")
    revision(generate)
    answering(generate)

    command("targets", "List the targets and their schemes.", takes_model=False)
    command("ops", "List a target's ops and their formats.", takes_model=False).add_argument("target")
    return parser


def _parsed(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line. argparse misses an optional path after an option, so such paths are filled in here."""
    parser = _parser()
    args, left = parser.parse_known_args(argv)
    for name in ("quantized", "data"):
        if left and not left[0].startswith("-") and getattr(args, name, "") is None:
            setattr(args, name, expanded(left.pop(0)))
    if left:
        parser.error(f"unrecognized arguments: {' '.join(left)}")
    if "bundle" in args and not (args.output or args.bundle):
        parser.error(f"{args.command} needs -o/--output or --bundle")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `opquant` command, and return its exit status."""
    args = _parsed(argv)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that files in the making are removed
    logging.disable(logging.WARNING)
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        with warnings.catch_warnings(action="ignore"):  # the report holds opquant's own
            with contextlib.redirect_stdout(sys.stderr):
                from opquant.cli import commands

                text, status = getattr(commands, args.command)(args)
            print(text, flush=True)
            return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (QuantizationError, OSError) as error:
        print(f"opquant: {error if isinstance(error, QuantizationError) else first_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("opquant: interrupted", file=sys.stderr)
        return 130
    finally:
        gc.set_threshold(*thresholds)
        logging.disable(logging.NOTSET)
        signal.signal(signal.SIGTERM, previous)
