"""The option `--bundle`: checking its folder before the work, and writing it afterwards."""

from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydantic

from opquant import bundle, llm
from opquant.analysis import outline
from opquant.api import Result, examples
from opquant.api.lowering import methods_of
from opquant.api.result import samples_of, state_of, with_first_state
from opquant.bundle import manifest
from opquant.bundle.ports import FOLDER
from opquant.cli import describing
from opquant.cli.notes import tell
from opquant.cli.outputs import can_write_in
from opquant.cli.sources import Named
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.language import Interface
from opquant.llm import _bundling
from opquant.llm._model import parts_of
from opquant.runtimes.packaging import CHECKER
from opquant.runtimes.reference import placeholder_values
from opquant.targets import Target


def require_folder(args: Namespace, target: Target, inputs: Iterable[Path | None]) -> None:
    """Refuse a `--bundle` that is an input, cannot be written, or would replace a file of the user's."""
    if (folder := args.bundle) is None:
        return
    whole, program = folder.resolve(), bundle.program_name(target)
    if not can_write_in(whole):
        raise QuantizationError(f"{folder} cannot be written. Name a folder that you may write to.")
    if whole in (source.resolve() for source in inputs if source):
        raise QuantizationError(f"{folder} is an input, and the bundle would change it. Name another folder.")
    names = [
        CHECKER,
        FOLDER,
        describing.TOKENIZER,
        describing.PROCESSOR,
        manifest.NAME,
        *bundle.companion_names(target),
    ]
    for path in (*_outputs(args), *args.report):
        is_taken = any(path.resolve().is_relative_to(whole / name) for name in names)
        if is_taken or (path.suffix and whole.is_relative_to(path.resolve())):
            raise QuantizationError(f"{path} and the bundle {folder} would overwrite each other. Rename one of them.")
    bundle.require_room(folder, [*names, program], _outputs(args))


def program_path(args: Namespace, target: Target) -> Path | None:
    """Return the absolute path of the bundle's program. If `-o` names it too, it still arrives with the bundle."""
    return args.bundle and args.bundle.resolve() / bundle.program_name(target)


def of_result(
    args: Namespace, result: Result, program: Any, target: Target, source: Named | None, batch: Inputs
) -> None:
    """Write the bundle of a result's program. `source` is the model by name, if there is one."""
    example, context = _made_up(result, batch), bundle.Context()
    if source is not None:
        outputs = outline.names(result.module)
        try:
            context, rows = describing.described(source.pretrained, example.kwargs, outputs, _has_pairs(result, source))
            example = Inputs(
                (), {name: rows[name].to(own.dtype).expand_as(own).clone() for name, own in example.kwargs.items()}
            )
        except QuantizationError as error:
            tell(f"the bundle has no preprocessing. {error}")
    methods = methods_of(with_first_state(result.module, state_of(result).graph), example, target)
    bundle.write(args.bundle, program, methods, target, context, _outputs(args))


def of_language_model(
    args: Namespace, model: llm.LanguageModel, program: llm.LanguageProgram, options: Mapping[str, Any]
) -> None:
    """Write the bundle of a generative model's program, which was lowered with `options`."""
    parts, context = parts_of(model), bundle.Context()
    files: dict[str, bytes] = {}
    if program.tokenizer is not None:
        tokenizer, files = describing.tokenizer_entry(program.tokenizer)
        context = replace(context, tokenizer=tokenizer)
    own = program.interface
    for name, kind in (("feature_extractor", "audio"), ("image_processor", "image")):
        if (own.encoder or own.images) and hasattr(program.processor, name):
            preprocessing, config = describing.processor_entry(getattr(program.processor, name), kind)
            context, files = replace(context, preprocessing=preprocessing), files | config
    interface = Interface(own.context, own.vocabulary, own.tokens, own.encoder, own.images)
    tokenizer_file = (context.tokenizer and context.tokenizer.file) or "tokenizer.json"
    answer, methods = _bundling.answer(program), _bundling.methods(parts, options)
    language = manifest.Language(
        interface=pydantic.TypeAdapter(Interface).dump_python(interface, mode="json"),
        runner=program.runner_command(bundle.program_name(parts.target), tokenizer_file),
        notes=program.runner_notes,
        reference=answer and manifest.Generation(**answer._asdict()),
    )
    context = replace(context, language=language, files=files, renamed=_bundling.result_names)
    bundle.write(args.bundle, program.program, methods, parts.target, context, _outputs(args))


def _outputs(args: Namespace) -> Sequence[Path]:
    """Return the files that `-o` names, with the second file that a large ONNX model has."""
    named = args.output if isinstance(args.output, list) else [args.output] if args.output else []
    return [*named, *(path.with_name(f"{path.name}.data") for path in named if path.suffix == ".onnx")]


def _made_up(result: Result, batch: Inputs) -> Inputs:
    """Return an input in the program's shapes that is made up as a saved result's is, and so holds no sample."""
    graph, samples = state_of(result).graph, samples_of(result)
    if samples.example is None:  # in a result of format 1
        leaves = dict(zip(graph.graph.find_nodes(op="placeholder"), placeholder_values(graph, batch), strict=True))
        samples = examples.Samples(batch, sketches=examples.sketches_of(graph, [leaves]))
    example = examples.from_description(graph, result.encodings, examples.described(graph, samples) or ()).example
    assert example is not None
    return example


def _has_pairs(result: Result, source: Named) -> bool:
    """Tell whether a sample is two texts, by the options or else by the segments that calibration has seen."""
    segments = samples_of(result).sketches.get("token_type_ids")
    return source.sampling.pairs or len(source.sampling.columns) == 2 or bool(segments and segments.high > segments.low)
