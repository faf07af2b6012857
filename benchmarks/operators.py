"""ExecuTorch's operator suite, or the sweep's models: is each quantized, lowered whole, and right on the simulator?"""

import argparse
import contextlib
import copy
import importlib
import itertools
import pkgutil
import re
import types
import unittest
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import opquant
from benchmarks.quantizers import QUANTIZERS, TARGET, convert, ethos_u_quantizer
from opquant.analysis.metrics import sqnr
from opquant.core.qdq import is_dequantize
from opquant.core.torch_private import pytree
from opquant.targets.htp import toolchain
from opquant.testing._generator import generate
from opquant.testing._isolation import Crash, isolated, warm_up

FLOORS = {"8a8w": 20, "16a8w": 30}
ARM_QUANTIZER = "EthosUQuantizer"
GENERATED = 1000
Case = tuple[nn.Module, tuple[Any, ...]]


def collect() -> Iterator[tuple[str, Case]]:
    """Call the suite's tests with a runner that only records their models."""
    with toolchain.activated():
        from executorch.backends.test.suite import operators

        names = sorted(module.name for module in pkgutil.iter_modules(operators.__path__))
        modules = [importlib.import_module(f"{operators.__name__}.{name}") for name in names]
    for name, test in ((name, test) for module in modules for name, test in sorted(vars(module).items())):
        if not name.startswith("test_") or not callable(test):
            continue
        found: list[Case] = []
        runner = types.SimpleNamespace(
            _flow=types.SimpleNamespace(quantize=True),
            lower_and_run_model=lambda model, inputs, found=found, **_: found.append((model, inputs)),
        )
        marks = [mark.args for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
        torch.manual_seed(zlib.crc32(name.encode()))
        for values in itertools.product(*(choices for _, choices in marks)):
            with contextlib.suppress(unittest.SkipTest):
                test(runner, **dict(zip((parameter for parameter, _ in marks), values, strict=True)))
        yield from ((f"{name}[{index}]", case) for index, case in enumerate(found))


def generated(seed: int) -> Case:
    model, batches = generate(seed, "").build()
    return model, batches[0]


def _worst(reference: Any, other: Any) -> float:
    return min(map(sqnr, pytree.tree_leaves(reference), pytree.tree_leaves(other)))


@torch.no_grad()
def judge(case: Case, quantizer_name: str, scheme: str, target: str = TARGET) -> tuple[str, str]:
    model, inputs = case

    def fresh() -> tuple[Any, ...]:
        return pytree.tree_map_only(torch.Tensor, torch.clone, inputs)

    try:
        reference = copy.deepcopy(model.eval())(*fresh())
        torch.export.export(model, fresh())
    except Exception as error:
        return "left out", f"fails in float: {type(error).__name__}"
    if not all(output.isfinite().all() for output in pytree.tree_leaves(reference)):
        return "left out", "not finite in float"
    makers = {"opquant": opquant.OpQuantizer, ARM_QUANTIZER: ethos_u_quantizer}
    quantizer = (
        makers[quantizer_name](target, scheme) if quantizer_name in makers else QUANTIZERS[quantizer_name](scheme)
    )
    converted = convert(copy.deepcopy(model), [fresh()], quantizer)
    told = getattr(quantizer, "diagnostics", None)
    program = opquant.lower(converted, fresh(), target=target, verify=False)
    graph = _worst(reference, copy.deepcopy(converted)(*fresh()))
    if not any(map(is_dequantize, converted.graph.nodes)) or program.fallbacks or program.delegates != 1:
        ops = sorted({fallback.op for fallback in program.fallbacks})
        return "not whole, named before" if told else "not whole, unannounced", f"{program.delegates} delegates, {ops}"
    simulated = _worst(reference, program.run(*fresh()))
    verdict = "good" if simulated >= FLOORS[scheme] else "silently wrong" if graph >= FLOORS[scheme] else "inaccurate"
    return verdict, f"graph {graph:.0f} dB, simulator {simulated:.0f} dB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=FLOORS, default=list(FLOORS))
    parser.add_argument("--quantizer", choices=[*QUANTIZERS, ARM_QUANTIZER], default="opquant")
    parser.add_argument("--target", default=TARGET, help="an HTP or an Ethos-U")
    parser.add_argument("--sweep", action="store_true", help=f"take the sweep's first {GENERATED} models as the cases")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth case")
    parser.add_argument("--first", type=int, default=0, metavar="K", help="starting from the Kth")
    parser.add_argument("--filter", default="", help="a regular expression on the cases' names")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    warm_up(args.target)
    if args.sweep:
        cases = {f"seed {seed}": generated(seed) for seed in range(args.first, GENERATED, args.every)}
    else:
        cases = dict([pair for pair in collect() if re.search(args.filter, pair[0])][args.first :: args.every])
    for scheme in args.schemes:
        counts: Counter[str] = Counter()
        results = isolated(
            lambda name, scheme=scheme: judge(cases[name], args.quantizer, scheme, args.target), list(cases), args.jobs
        )
        for name, result in results:
            verdict, detail = ("error", str(result)) if isinstance(result, Crash) else result
            counts[verdict] += 1
            if verdict not in ("good", "left out"):
                print(f"{scheme} {name}: {verdict}; {detail}", flush=True)
        judged = counts.total() - counts["left out"]
        print(f"{scheme}: {counts['good']} of {judged} good; {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
