"""What each step of the default preset gains on pretrained models, and its CPU seconds.

    python -m benchmarks.ablation DATA --declined

The steps run on one half of a model's samples. After each, the simulated model is scored on the other half, by the
task's own error against the float model, in decibels. So a gain here is independent of the loss that kept the step.
"""

import argparse
import itertools
import math
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import opquant
from benchmarks.ablation_cases import CASES, Case
from benchmarks.tasks import Batch
from opquant.algorithms import presets
from opquant.algorithms.gptq import Gptq
from opquant.algorithms.weight_options import SPARE_BITS
from opquant.api.tuning import rewritten
from opquant.calibration.batches import Batches
from opquant.core.inputs import Inputs
from opquant.engine import samples
from opquant.engine.context import Setup
from opquant.engine.isolation import isolated
from opquant.engine.runner import Runner
from opquant.engine.simulation import Simulation
from opquant.engine.starting import start
from opquant.engine.steps import Step
from opquant.quantizer import capture
from opquant.quantizer.quantizer import planner_of

Score = Callable[[Simulation], float]


def scorer(model: torch.nn.Module, case: Case, batches: Sequence[Batch]) -> Score:
    """Return a function that gives a simulation's mean error on `batches`, in decibels, higher being better."""
    references = [model(*batch) for batch in batches]

    def score(sim: Simulation) -> float:
        inputs = [samples.Sample(samples.arguments(sim.state.graph, Inputs.of(batch))) for batch in batches]
        outputs = (sim.executor.outputs(end)[0] for end in sim.executor.run_all(inputs, lambda _: sim.quantized))
        errors = [float(case.error(*each).mean()) for each in zip(outputs, references, batches, strict=True)]
        return -10 * math.log10(sum(errors) / len(errors))

    return score


def ablate(name: str, args: argparse.Namespace) -> None:
    """Print a line for each step that does something on one model."""
    case = CASES[name]
    model, batches = case.load(args.data)
    half = len(batches) // 2
    score, data = scorer(model, case, batches[half:][: case.scored]), Batches(batches[:half], None, model, False)
    with torch.enable_grad():
        exported = capture.export_open(model, data.first, None, borrows=True)
    planner = planner_of(opquant.OpQuantizer(case.target, case.scheme))
    runner = Runner(start(rewritten(exported, planner), planner, data, Setup(args.seed)))
    level = score(runner.simulation)
    print(f"{name} {case.scheme} on {case.target}: calibration alone gives {level:.2f} dB", flush=True)

    def attempt(runner: Runner, step: Step, label: str) -> float:
        """Run and print a step, and return the score that it leaves."""
        _, started = runner.loss, time.process_time()  # the loss before a step is not part of its time
        outcome = runner.run(step)
        seconds, new = time.process_time() - started, score(runner.simulation) if outcome.kept else level
        if outcome.detail != "nothing to do":
            verdict = label + ("kept" if outcome.kept else "dropped")
            print(f"  {step.name:<17}{verdict:<18}{new - level:+6.2f} dB{seconds:6.1f} s  {outcome.detail}", flush=True)
        return new

    for step, *_ in presets.default(planner.target, presets.Allowance(case.promote, SPARE_BITS, None, None)):
        if step.name in args.without:
            continue
        if not step.rough and runner.simulation.context.policy.is_quick:
            runner.use_all_samples()
            level = score(runner.simulation)
        if args.rounding and step == Gptq(asymmetric=True):
            for asymmetric, two_sided in itertools.product((False, True), repeat=2):
                attempt(Runner(runner.simulation), Gptq(asymmetric, two_sided), f"{asymmetric=}, {two_sided=}: ")
            return
        if step.why_not(runner.simulation, runner.loss) is None:
            level = attempt(runner, step, "")
        elif args.declined and step.name not in runner.simulation.state.steps:
            attempt(Runner(runner.simulation), step, "declined, ")
    print(f"  all steps give {level:.2f} dB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--declined", action="store_true", help="also try, on the side, each step that declines")
    parser.add_argument("--rounding", action="store_true", help="end by trying each form of GPTQ on the side")
    parser.add_argument("--without", nargs="+", default=[], metavar="STEP", help="leave these steps out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.models:
        with isolated(args.seed), warnings.catch_warnings(action="ignore"):
            ablate(name, args)


if __name__ == "__main__":
    main()
