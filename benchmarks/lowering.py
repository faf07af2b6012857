"""CPU seconds from a converted graph to a file, beside ExecuTorch's own quantizer and lowering for the same model.

The models are shrunk families, since the time follows the number of nodes and not the size of the weights.
"""

import argparse
import contextlib
import functools
import gc
import logging
import time
import warnings
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn
from torch.fx import GraphModule

import opquant
from benchmarks import quantizers
from benchmarks.accuracy import show
from benchmarks.families.__main__ import FAMILIES, TARGETS
from benchmarks.families.family import built
from benchmarks.latency import stock_file
from benchmarks.tasks import Batch
from opquant.rewrites import specialize
from opquant.runtimes.output import captured_output


def _stock_htp(graph: GraphModule, example: Batch) -> bytes:
    with quantizers.activated():
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils

        backend = utils.generate_htp_compiler_spec(use_fp16=False)
        specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset[quantizers.SOC], backend)
        return utils.to_edge_transform_and_lower_to_qnn(graph, example, specs).to_executorch().buffer


def _stock_ethos_u(npu: str, graph: GraphModule, example: Batch) -> bytes:
    import executorch.kernels.quantized  # noqa: F401
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    partitioners, config = [EthosUPartitioner(EthosUCompileSpec(npu))], EdgeCompileConfig(_check_ir_validity=False)
    exported = torch.export.export(graph, example)
    return to_edge_transform_and_lower(exported, None, partitioners, None, config).to_executorch().buffer


def _peer(kind: str, model: nn.Module, batches: list[Batch]) -> tuple[GraphModule, Callable[..., bytes]]:
    """Return the graph from ExecuTorch's quantizer for the target, and the function that lowers it."""
    target, scheme = TARGETS[kind]
    if kind == "htp":
        quantizer, lower = quantizers.QUANTIZERS["QnnQuantizer"](scheme), _stock_htp
    elif kind == "xnnpack":
        quantizer, lower = quantizers.xnnpack_quantizer(dynamic=False), stock_file
    else:
        quantizer = quantizers.ethos_u_quantizer(target, scheme)
        lower = functools.partial(_stock_ethos_u, target.replace("u:", ""))
    return quantizers.convert(model, batches, quantizer), lower


def _seconds(work: Callable[[], object]) -> float:
    gc.collect()
    started = time.process_time()
    with captured_output():
        work()
    return time.process_time() - started


def compare(name: str, kind: str, rounds: int) -> None:
    (target, scheme), family = TARGETS[kind], FAMILIES[name]
    model, batches = built(family), [family.inputs() for _ in range(4)]
    graph = opquant.quantize(model, batches, target=target, scheme=scheme, effort="low", progress=False).module
    theirs, stock = _peer(kind, model, batches)

    def ours(cached: bool) -> bytes:
        with contextlib.nullcontext() if cached else mock.patch.object(specialize, "cache_shapes"):
            return opquant.lower(graph, batches[0], target=target, verify=False).buffer

    works = {
        "opquant": lambda: ours(cached=True),
        "without the cache": lambda: ours(cached=False),
        "ExecuTorch": lambda: stock(theirs, batches[0]),
    }
    turns = [{label: _seconds(work) for label, work in works.items()} for _ in range(rounds)]
    nodes = {"nodes": len(graph.graph.nodes), "ExecuTorch's nodes": len(theirs.graph.nodes)}
    show(f"{name} {target}", {label: min(turn[label] for turn in turns) for label in works} | nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=["resnet", "vit"], metavar="FAMILY")
    parser.add_argument("--rounds", type=int, default=3, help="the least time of so many counts")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for kind in args.targets:
        for name in args.only:
            compare(name, kind, args.rounds)


if __name__ == "__main__":
    main()
