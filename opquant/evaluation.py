"""`evaluate`, which hands a language model to `opquant.llm` and any other to the general comparison."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from opquant import llm
from opquant.api import evaluating
from opquant.llm._generation import Generating
from opquant.llm._loading import is_saved
from opquant.report import Report


def evaluate(
    model: Any,
    quantized: Any,
    batches: Iterable[Any],
    *,
    inputs: Callable[[Any], Any] | None = None,
    metric: Callable[[nn.Module], float] | None = None,
    tolerance: float | None = None,
    objective: str | None = None,
    time_limit: float = math.inf,
    progress: bool = True,
) -> Report:
    """Compare `quantized` with the float `model` on test data. Returns a report with `outputs` and a `verdict`.

    Args:
        model: a module in eval mode or an exported program. For a language model it may also be a name or a folder.
        quantized: a converted module, a result, a program from `lower`, or the path of a saved result or of a `.pte`,
            `.tflite` or `.onnx` file that can run here. For a model or a program of `opquant.llm`, `batches` are
            samples as for `opquant.llm.quantize`.
        batches: data that calibration has not seen, with `inputs` as for `quantize`. A program of a fixed batch size
            takes batches of any size. A model that keeps state gets them in their order.
        metric: scores a model; higher is better. `report.score` holds what it gives for both.
        tolerance: the most of that score which may be lost. A greater loss makes the verdict "poor".
        objective: "kl", "cosine" or "mse", if the outputs were not recognised as logits, embeddings or plain values.
        time_limit: the seconds after which no more batches are run.
    """
    evaluating.require_settings(metric, tolerance, objective, time_limit)
    settings: dict[str, Any] = {
        "metric": metric,
        "tolerance": tolerance,
        "time_limit": time_limit,
        "progress": progress,
    }
    if isinstance(quantized, str | os.PathLike) and is_saved(quantized):
        quantized = llm.load(quantized)
    if isinstance(quantized, Generating):
        texts = batches if inputs is None else map(inputs, batches)
        return quantized.evaluate(model, texts, **settings)
    return evaluating.evaluate(model, quantized, batches, inputs=inputs, objective=objective, **settings)
