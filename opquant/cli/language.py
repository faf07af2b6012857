"""The commands for language models."""

import json
from argparse import Namespace
from typing import Any

from torch import Tensor

from opquant import llm
from opquant.cli.texts import running_text
from opquant.core.errors import QuantizationError, require_number
from opquant.evaluation import evaluate
from opquant.llm._generation import Generating
from opquant.llm._source import config_of, tokenizer_of
from opquant.report import Report

_SETTINGS = ("scheme", "context", "cache_bits", "effort", "max_bytes", "spare_bits", "seed")


def converted(args: Namespace, **judging: Any) -> tuple[Report, str | None]:
    """Write the program, and return its report and, if there is a prompt, its answer."""
    require_number("--max-new-tokens", args.max_new_tokens, 0, 2**31, whole=True)
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    text = running_text(args.text, args.column or ())
    config_of(args.model)  # refuses another kind of model, which may have no tokenizer
    tokenizer = tokenizer_of(args.model)
    ids = None if args.prompt is None else _prompt(tokenizer, args)  # before the work, so that none is lost to it
    model = llm.quantize(args.model, [text], target=args.target, tokenizer=tokenizer, **settings)
    program = model.lower(**judging)
    program.save(args.output)
    return program.report, None if ids is None else _answer(program, tokenizer, ids, args)


def evaluated(args: Namespace, **settings: Any) -> Report:
    """Compare a language model's program with the float model on a text."""
    for option in ("samples", "length", "pairs", "objective"):
        if getattr(args, option) is not None:
            raise QuantizationError(f"--{option} is not for a language model's program. Leave it out.")
    return evaluate(args.model, args.quantized, [running_text(args.data, args.column or ())], **settings)


def generated(args: Namespace) -> str:
    """Run `opquant generate`, and return the text to print."""
    program, tokenizer = llm.load(args.program), tokenizer_of(args.tokenizer)
    if tokenizer.vocab_size > program.vocabulary:
        raise QuantizationError(
            f"{args.tokenizer} has {tokenizer.vocab_size} tokens, and the program {program.vocabulary}. "
            "Name the model that it was made from."
        )
    text = _answer(program, tokenizer, _prompt(tokenizer, args), args)
    return json.dumps({"text": text}) if args.json else text


def _prompt(tokenizer: Any, args: Namespace) -> Tensor:
    prompt = args.prompt
    if args.chat:
        if not tokenizer.chat_template:
            raise QuantizationError("This tokenizer has no chat template. Leave --chat out.")
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompt, add_special_tokens=not args.chat, return_tensors="pt")["input_ids"]
    if not ids.numel():
        raise QuantizationError("The prompt is empty. Give some text to go on from.")
    return ids


def _answer(program: Generating, tokenizer: Any, ids: Tensor, args: Namespace) -> str:
    return tokenizer.decode(program.generate(ids, args.max_new_tokens)[0], skip_special_tokens=True)
