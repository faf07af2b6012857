"""`convert`: from a trained or calibrated model to a measured result."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from opquant.api import recipe as recipes
from opquant.api import tuning
from opquant.api.reference import Unlabelled, exported_like
from opquant.api.result import Result
from opquant.api.resuming import BEGINNING, Beginning
from opquant.api.settings import working_device
from opquant.calibration.batches import Batches
from opquant.core import graph as fx
from opquant.core.diagnostics import Diagnostic, Kind, at, warn
from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.core.progress import Progress
from opquant.core.provenance import modules
from opquant.core.qdq import is_dequantize
from opquant.core.turns import taking_turns
from opquant.engine.context import Setup
from opquant.engine.isolation import isolated
from opquant.engine.runner import Runner
from opquant.engine.starting import resume_to_judge
from opquant.observers.observer import PLANNED, Observer, Session, is_prepared, sessions
from opquant.quantizer import capture, reporting
from opquant.quantizer.quantizer import Planned
from opquant.quantizer.trained import state_of_prepared
from opquant.training import sharding
from opquant.training.activations import Standin
from opquant.training.control import Control


def convert(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    inputs: Callable[[Any], Any] | None = None,
    reference: nn.Module | ExportedProgram | None = None,
    progress: bool = True,
    distributed: bool = True,
    device: torch.device | str | None = None,
) -> Result:
    """Convert a trained or calibrated model, and judge it on `batches`. `prepared` stays as it is, and can train on.

    The result's module computes what `convert_pt2e` of `prepared` would. The arguments not named here are those of
    `quantize`.

    Args:
        prepared: what `opquant.prepare` returns, or torchao's `prepare_qat_pt2e` or `prepare_pt2e` for an
            `OpQuantizer`.
        batches: validation data, which sets no range. It may hold the labels of a loss that the model computes.
        reference: the float model to judge against, in eval mode, such as the model before training or its teacher.
            The default is `prepared` without any rounding. That shows what rounding changes, but not what training did.
    """
    planned, session = _planned(prepared)
    assert isinstance(prepared, GraphModule)
    model = None if reference is None else _float_model(reference)
    device = working_device(device) or fx.device_of(prepared)
    beginning = prepared.meta.get(BEGINNING) or _from_float(planned)
    recipe = beginning.recipe
    with (
        taking_turns(),
        warnings.catch_warnings(action="ignore", category=QuantizationWarning),
        isolated(recipe.seed),
    ):
        state = state_of_prepared(prepared, planned, session)
        unlabelled = Unlabelled(planned.graph, state.graph, inputs)
        data = Batches(batches, unlabelled, state.graph, distributed)
        exported = state.graph if model is None else exported_like(model, unlabelled, data.first)
        with Progress(progress and not data.processes.rank) as shown:
            objective = None if recipe.objective == recipes.OWN else recipe.objective
            setup = Setup(recipe.seed, device, progress=shown, objective=objective, spent=beginning.spent)
            runner = Runner(resume_to_judge(state, data, setup, has_reference=model is not None))
            result = tuning.finish(runner, exported, planned.quantizer, data, recipe, beginning.name, False)
    notes = [] if model is None else [_on_reference(state.graph, model)]
    # The suggestions are settings of `quantize`, which would not repeat the training.
    report = replace(result.report, diagnostics=(*notes, *result.report.diagnostics), suggestions=())
    warn(report.diagnostics, "result.report")
    return replace(result, diagnostics=[*notes, *result.diagnostics], report=report, recipe=recipe)


def _planned(prepared: object) -> tuple[Planned, Session]:
    """Return what a prepared model was planned from, and its observers. Refuse anything else."""
    remedy = "Pass what opquant.prepare returns, after training or calibrating it."
    if not isinstance(prepared, nn.Module):
        raise QuantizationError(f"convert takes a prepared model, not {type(prepared).__name__}. {remedy}")
    if sharding.sharded_modules(prepared):
        raise QuantizationError(
            "The model is sharded by FSDP, and convert needs it whole. Prepare the float model again in the same way, "
            "load the full state dict of this one into it, and convert that."
        )
    if not isinstance(prepared, GraphModule):
        for path in (path for path, part in prepared.named_modules() if PLANNED in getattr(part, "meta", ())):
            raise QuantizationError(
                f"This {type(prepared).__name__} wraps the prepared model. Pass its attribute {path!r} instead."
            )
    elif any(map(is_dequantize, prepared.graph.nodes)):
        raise QuantizationError(
            "The model is converted already, which convert_pt2e does in place. Call opquant.convert instead of that, "
            "or judge the converted graph with opquant.evaluate."
        )
    if not is_prepared(prepared):
        raise QuantizationError(f"The model has no observers, so nothing in it is quantized. {remedy}")
    called = prepared.graph.find_nodes(op="call_module") if isinstance(prepared, GraphModule) else ()
    observers = [part for part in map(fx.held, called) if isinstance(part, ObserverBase | FakeQuantizeBase)]
    planned, own = getattr(prepared, "meta", {}).get(PLANNED), sessions(prepared)
    if planned is None or len(own) != 1 or not all(isinstance(x, Observer | Standin | Control) for x in observers):
        raise QuantizationError(
            "The model was not prepared by one OpQuantizer alone, or was unpickled since. Convert it with "
            "convert_pt2e, and judge that graph with opquant.evaluate."
        )
    return planned, own[0]


def _float_model(reference: nn.Module | ExportedProgram) -> nn.Module:
    if is_prepared(capture.as_module(reference)):
        raise QuantizationError(
            "reference= takes a float model, and this one is prepared. To judge against its own weights, leave it out."
        )
    return capture.eval_module(reference)


def _from_float(planned: Planned) -> Beginning:
    """Return the beginning of a model that was prepared from a float one. It is named after that one's class."""
    roots = (kind for node in planned.graph.graph.nodes for path, kind in modules(node) if not path)
    return Beginning(recipes.of_quantizer(planned.quantizer, planned.graph), next(roots, "").rpartition(".")[2])


def _on_reference(graph: GraphModule, reference: nn.Module) -> Diagnostic:
    reason = (
        f"convert has judged the graph against the reference {reporting.name_of(reference)}, so that error includes "
        "whatever training has changed"
    )
    remedy = "To compare a lowered program with the reference too, run opquant.evaluate"
    return at(graph.graph.output_node(), Kind.NOTE, reason, remedy)
