"""What each command does. Each returns its text and its exit status."""

import json
import math
import pkgutil
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from opquant import api
from opquant.api import Result
from opquant.api.recipe import Recipe, with_settings
from opquant.api.result import samples_of, state_of
from opquant.api.resuming import float_model
from opquant.cli import bundles, files, language, outputs, sources, tensors
from opquant.cli.notes import tell
from opquant.cli.outputs import FOLDER, PROGRAMS, REPORTS
from opquant.core.errors import QuantizationError, first_line, require_number
from opquant.core.files import expanded
from opquant.core.inputs import Inputs, type_name
from opquant.diagnosis import diagnose as diagnosed
from opquant.evaluation import evaluate as evaluated
from opquant.llm._loading import is_saved
from opquant.quantizer.reporting import renamed
from opquant.report import Report
from opquant.report.data import Standing
from opquant.runtimes.reference import placeholder_values
from opquant.targets import get_target, target_names

Outcome = tuple[str, int]

_STRICT_STATUS = {Standing.POOR: 3, Standing.WRONG: 4, Standing.UNVERIFIED: 5}
_MADE_UP = (
    "These figures are for a made-up input, since a saved result holds no sample. They may differ much from those for "
    "real inputs, so name some data before you act on them: opquant diagnose RESULT DATA."
)


def quantize(args: Namespace) -> Outcome:
    recipe = _recipe(
        args,
        **{name: getattr(args, name) for name in ("effort", "promote", "seed", "objective", "max_bytes", "spare_bits")},
    )
    written = dict.fromkeys(args.output, (".pt2", *PROGRAMS, FOLDER)) | dict.fromkeys(args.report, REPORTS)
    written |= {args.save_recipe: (".toml",)} if args.save_recipe else {}
    outputs.require_forms(args.output, get_target(recipe.target))
    outputs.require_writable(written, [expanded(args.model), args.data])
    chip = outputs.lowered_for(args.output, get_target(recipe.target))
    bundles.require_folder(args, chip, [expanded(args.model), args.data])
    judging = _time_limit(args) | outputs.lowering_options(args, args.output, get_target(recipe.target))
    if args.profile:
        outputs.require_timed(args, args.output, get_target(recipe.target))
    source = sources.float_model(args.model, args, args.data, recipe.seed)
    judging |= {"timed": source.model} if args.profile else {}
    batches = source.batches(args.data)
    result, example = api.quantize(source.model, batches, recipe=recipe), source.example(batches[0])
    result = replace(
        result, report=renamed(result.report, source.name), _samples=replace(samples_of(result), example=example)
    )
    if args.save_recipe:
        result.recipe.save(args.save_recipe)
    lowers, bundled = outputs.has_program(args, args.output), bundles.program_path(args, chip)
    program = outputs.write(result, args.output, lowers, batches, bundled, **judging)
    if args.bundle:
        bundles.of_result(args, result, program, chip, source if isinstance(source, sources.Named) else None, example)
    report = (program or result).report
    return _judged(report, args, args.output, _signature(result, example, report))


def lower(args: Namespace) -> Outcome:
    paths = [args.output] if args.output else []
    outputs.require_writable(dict.fromkeys(paths, PROGRAMS) | dict.fromkeys(args.report, REPORTS), [args.data])
    files.import_all(args.imports)
    result = api.load(args.result)
    outputs.require_forms(paths, state_of(result).target)
    options = outputs.lowering_options(args, paths, state_of(result).target)
    chip = outputs.lowered_for(paths, state_of(result).target)
    bundles.require_folder(args, chip, [args.data, args.preprocessing and expanded(args.preprocessing)])
    source = _preprocessing(result, args.data, args) if args.data or args.bundle else None
    batches = _batches(result, args.data, source)
    judging: dict[str, Any] = _time_limit(args) | options | ({"timed": True} if args.profile else {})
    judging["batches"] = batches if args.data else None
    program = outputs.write(result, paths, True, bundled=bundles.program_path(args, chip), **judging)
    example, report = samples_of(result).example or batches[0], (program or result).report
    if args.bundle:
        if source is None:
            tell("the bundle has no preprocessing, labels or tokenizer. For a model by name, pass that as --model")
        bundles.of_result(args, result, program, chip, source if isinstance(source, sources.Named) else None, example)
    return _judged(report, args, paths, _signature(result, example, report))


def evaluate(args: Namespace) -> Outcome:
    outputs.require_writable(dict.fromkeys(args.report, REPORTS), [expanded(args.model), args.quantized, args.data])
    files.import_all(args.imports)
    settings: dict[str, Any] = {
        "metric": args.metric and _function(args.metric),
        "tolerance": args.tolerance,
        **_time_limit(args),
    }
    if is_saved(args.quantized):
        return _judged(language.evaluated(args, **settings), args, [])
    quantized, like = sources.quantized_model(args.quantized)
    source = sources.float_model(args.model, args, args.data, args.seed, like)
    report = evaluated(source.model, quantized, source.batches(args.data), objective=args.objective, **settings)
    return _judged(renamed(report, source.name), args, [])


def check(args: Namespace) -> Outcome:
    recipe = _recipe(args)
    outputs.require_writable(dict.fromkeys(args.report, REPORTS), [expanded(args.model)])
    source = sources.float_model(args.model, args, None)
    report = renamed(api.check(source.model, source.example(), recipe=recipe), source.name)
    return _shown(report, args), int(bool(report.fallbacks))


def diagnose(args: Namespace) -> Outcome:
    name, quantized, data = args.model, args.quantized, args.data
    if sources.is_result(name) and data is None:
        name, quantized, data = None, expanded(args.model), quantized
    if quantized is None or (data is None and not quantized.is_dir()):
        raise QuantizationError("diagnose takes a saved result, or a float model, its converted graph and some data.")
    files.import_all(args.imports)
    result = api.load(quantized) if quantized.is_dir() else None
    target = args.target or (result.recipe.target if result else None)
    if args.lower and not target:
        raise QuantizationError("--lower needs --target.")
    converted = result.module if result else files.read_model(quantized)
    model: nn.Module
    if result is not None and name is None:
        model, batches = (
            float_model(result),
            _batches(result, data, _preprocessing(result, data, args) if data else None),
        )
    else:
        like = samples_of(result).example if result else files.example_of(converted)
        source = sources.float_model(name, args, data, like=like)
        model, batches = source.model, _batches(result, None, None) if result and not data else source.batches(data)
    program = api.lower(converted, batches[0], target=target) if args.lower and target else None
    for finding in program.diagnostics if program else ():
        print(f"opquant: {finding}", file=sys.stderr)
    diagnosis = diagnosed(model, converted, batches, target=target, program=program)
    if result is None or data is not None or not samples_of(result).example_is_made_up:
        return diagnosis.to_json() if args.json else str(diagnosis), 0
    if args.json:
        print(f"opquant: {_MADE_UP}", file=sys.stderr)
        return json.dumps(json.loads(diagnosis.to_json()) | {"input_is_made_up": True}, indent=1), 0
    return f"{_MADE_UP}\n{diagnosis}", 0


def llm(args: Namespace) -> Outcome:
    forms = dict.fromkeys(args.output, (".pte", ".gguf", outputs.FOLDER)) | dict.fromkeys(args.report, REPORTS)
    outputs.require_writable(forms, [expanded(args.model), args.data, args.image, args.template])
    report, runner, answer = language.converted(args, **_time_limit(args))
    shown, status = _judged(report, args, args.output, runner and f"\n{runner}")
    if args.json and runner:
        tell(runner)
    if answer is not None and args.json:
        return json.dumps({"report": json.loads(shown), "text": answer}, indent=1), status
    return shown if answer is None else f"{shown}\n\n{answer}", status


def generate(args: Namespace) -> Outcome:
    return language.generated(args), 0


def targets(args: Namespace) -> Outcome:
    schemes = {name: [scheme.name for scheme in get_target(name).schemes] for name in target_names()}
    width = max(map(len, schemes)) + 2
    lines = (f"{name:<{width}}{' '.join(own)}" for name, own in schemes.items())
    return json.dumps(schemes, indent=1) if args.json else "\n".join(lines), 0


def ops(args: Namespace) -> Outcome:
    target = get_target(args.target)
    listed = [
        {
            "op": rule.backend_op,
            "aten": list(map(str, rule.aten_ops)),
            "formats": [
                ", ".join(f"{name} {port.format or 'float'}" for name, port in row.ports.items())
                for row in target.rows(rule.backend_op)
                if row.since <= target.version
            ],
        }
        for rule in dict.fromkeys(target.rules.values())
    ]
    lines = ("\n    ".join([f"{entry['op']}: {', '.join(entry['aten'])}", *entry["formats"]]) for entry in listed)
    return json.dumps(listed, indent=1) if args.json else "\n".join(lines), 0


def _recipe(args: Namespace, **more: object) -> Recipe:
    if args.recipe is None and args.target is None:
        raise QuantizationError("Name a target with --target, or give a --recipe. `opquant targets` lists them.")
    given = {
        key: value for key, value in {"target": args.target, "scheme": args.scheme, **more}.items() if value is not None
    }
    recipe = with_settings(Recipe.load(args.recipe) if args.recipe else None, given)
    get_target(recipe.target)
    return recipe


def _time_limit(args: Namespace) -> dict[str, Any]:
    if args.time_limit is None:
        return {}
    return {"time_limit": require_number("--time-limit", args.time_limit, 0, math.inf)}


def _function(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise QuantizationError(
            f"--metric {name} cannot be imported: {first_line(error)}. Name it as module:function, with the module's "
            "folder on PYTHONPATH."
        ) from error


def _preprocessing(result: Result, data: Path | None, args: Namespace) -> sources.Exported | sources.Named | None:
    """Return the model in `--model`, if there is one, for the shapes of a saved result.

    The model that the report names is never loaded unasked, since the result may come from anyone.
    """
    if args.preprocessing is None:
        for option in ("revision", "tower", "no_pooling"):
            if getattr(args, option) is not None:
                raise QuantizationError(f"--{option.replace('_', '-')} is for the model in --model. Name one.")
        return None
    return sources.float_model(args.preprocessing, args, data, like=samples_of(result).example)


def _batches(result: Result, data: Path | None, source: sources.Exported | sources.Named | None) -> list[Inputs]:
    """Return a saved result's inputs. Images, text and audio go through the preprocessing of `source`."""
    example, run = samples_of(result).example, result.report.run
    if data is None:
        if example is None:
            raise QuantizationError("This result holds no example of its inputs. Name a file of data too.")
        return [example]
    if source is not None:
        return source.batches(data)
    if data.suffix.lower() not in tensors.TENSOR_FILES:
        made_from = f" The result says that it was made from {run.model!r}." if run else ""
        raise QuantizationError(
            f"{data} is no file of tensors ({', '.join(tensors.TENSOR_FILES)}). Images, text and audio need the "
            f"preprocessing of a timm or transformers model: pass its name or folder as --model.{made_from}"
        )
    return tensors.read_batches(data, result.module)


def _signature(result: Result, example: Inputs, report: Report) -> str:
    """Return a line that lists the inputs and outputs in order, since an app passes the inputs by position."""
    named = zip(
        result.module.graph.find_nodes(op="placeholder"), placeholder_values(result.module, example), strict=True
    )
    ports = report.program.integer_ports if report.program else ()
    codes = {port.position: port.dtype for port in ports if port.side == "input"}
    inputs = (
        f"{node.name} {codes.get(position, type_name(x.dtype))}{list(x.shape)}"
        for position, (node, x) in enumerate(named)
        if isinstance(x, Tensor)
    )
    return f"\nIt takes {', '.join(inputs)}, and returns {', '.join(output.name for output in result.report.outputs)}"


def _judged(report: Report, args: Namespace, written: list[Path], signature: str = "") -> Outcome:
    """Save the reports, and return the text to print and the exit status that `--strict` asks for."""
    written = [*written, *filter(None, [getattr(args, "bundle", None)])]
    sizes = (
        f"\nWrote {path}" + (f", {path.stat().st_size / 1e6:.2f} MB" if path.is_file() else "") for path in written
    )
    text = _shown(report, args) + ("" if args.json else "".join([*sizes, signature]))
    return text, _STRICT_STATUS.get(report.verdict.standing, 0) if args.strict else 0


def _shown(report: Report, args: Namespace) -> str:
    for path in args.report:
        report.save(path)
    return report.to_json() if args.json else str(report)
