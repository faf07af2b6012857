"""What the steps that add ops cost on HTP, in the bytes that its compiler says one inference reads and writes."""

import argparse
from pathlib import Path

import opquant
from benchmarks.quantizers import TARGET
from benchmarks.tasks import TASKS

# The scheme, the steps that come first, and the one that adds ops.
RUNS = {
    "mobilenetv3": ("8a8w", [], "equalize"),
    "dinov2": ("8a8w", ["absorb"], "rotate_shortcuts"),
    "minilm": ("8a8w", [], "rotate_shortcuts"),
    "distilbert": ("8a8w", [], "rotate_shortcuts"),
    "smollm2": ("16a4w_block", [], "rotate_head"),
}
PARAMETERS = {"equalize": {"spare_activations": 1.0}}  # so that it puts convs before the gates
BATCHES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--layers", type=int, default=2, help="of SmolLM2, where only the head changes (default 2)")
    args = parser.parse_args()
    for name in args.models:
        task, (scheme, first, step) = TASKS[name](args.data), RUNS[name]
        if name == "smollm2":
            task.model.model.config.num_hidden_layers = args.layers
        for names in (first, [*first, step]):
            steps = [{"name": each, "parameters": PARAMETERS.get(each, {})} for each in names]
            recipe = opquant.Recipe(format_version=3, target=TARGET, scheme=scheme, steps=steps)
            result = opquant.quantize(task.model, task.calibration[:BATCHES], recipe=recipe, progress=False)
            costs = opquant.lower(result.module, task.calibration[0], target=TARGET, verify=False).costs
            print(name, "with" if step in names else "without", f"{step}:", costs, flush=True)


if __name__ == "__main__":
    main()
