"""Lowering without a partitioner's filter gives the file that lowering with it does."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from opquant.runtimes import edge
from tests.helpers import aten, fn


def taking_nothing(keeps):
    from executorch.exir.backend.partitioner import Partitioner, PartitionResult

    class Idle(Partitioner):
        def ops_to_not_decompose(self, program):
            return [aten.hardswish.default], keeps

        def partition(self, program):
            return PartitionResult(program, {})

    return Idle()


def exported(model):
    return torch.export.export(model.eval(), (torch.ones(2, 8),))


@pytest.mark.long
def test_the_file_is_that_of_executorchs_own_call():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model = nn.Sequential(nn.Linear(8, 8), nn.Hardswish(), nn.SiLU())
    stock = to_edge_transform_and_lower(exported(model), partitioner=[XnnpackPartitioner()])
    own = edge.delegated({"forward": exported(model)}, {"forward": XnnpackPartitioner()})
    assert own.to_executorch().buffer == stock.to_executorch().buffer


@pytest.mark.parametrize("in_place", [False, True])
def test_a_node_that_the_filter_refuses_is_decomposed_even_if_it_only_appears_later(in_place):
    program = exported(fn(lambda x: functional.hardswish(x + 1, in_place)))
    lowered = edge.delegated({"forward": program}, {"forward": taking_nothing(lambda node: False)})
    assert "hardswish" not in str([node.target for node in lowered.exported_program().graph.nodes])
