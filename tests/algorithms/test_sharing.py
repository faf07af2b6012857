"""A weight that several ops read is stored once, whatever the steps do."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import opquant
from opquant import steps
from opquant.core.graph import stored
from tests.helpers import TARGET, Net, batches, decibels, export, lowered_whole, quantized, randomized, seq, stock


def uneven_pair(width=32):
    """Two layers that gain much from equalization."""
    up, down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
    up.weight.data[:4] *= 50
    down.weight.data[:, :4] /= 50
    return seq(up, nn.ReLU(), down)


def loud_table():
    """Its outliers make a rotation pay."""
    table = nn.Embedding(48, 32)
    table.weight.data[:, 3] *= 30
    return table


def tokens(inputs=1):
    return [tuple(torch.randint(48, (4, 6)) for _ in range(inputs)) for _ in range(5)]


def tower(s, ids, norms):
    x = s.table(ids)
    for norm in norms:
        x = x + s.block(norm(x))
    return s.head(s.last(x))


def towers(body, **parts):
    norms = {name: randomized(nn.RMSNorm(32)) for name in ("norm", "other", "last")}
    block = seq(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    return Net(body, **{"table": loud_table(), "block": block, "head": nn.Linear(32, 8), **norms, **parts})


def matrices(module):
    """The shapes of the weights and tables that a converted graph holds."""
    held = (stored(node) for node in module.graph.find_nodes(op="get_attr"))
    return sorted(tuple(each.shape[:2]) for each in held if each.dim() > 1 and each.numel() >= 256)


def kept(result):
    return {step.name for step in result.report.steps if step.kept}


def only_steps(*names, target=TARGET, **fields):
    return opquant.Recipe(format_version=3, target=target, steps=[{"name": name} for name in names], **fields)


def by_recipe(model, data, recipe):
    return opquant.quantize(model, data, recipe=recipe, progress=False)


def test_a_looped_block_is_equalized_and_stored_once():
    model, data = Net(lambda s, x: (y := x + s.block(x)) + s.block(y), block=uneven_pair()), batches((16, 32), count=5)
    result = quantized(model, data, target="xnnpack")
    assert "equalize" in kept(result)
    assert matrices(result.module) == [(32, 64), (64, 32)]
    assert result.report.float_bytes == sum(each.nbytes for each in model.parameters())
    assert decibels(model, result.module, data[0]) > 30


def test_equalizing_spares_a_weight_that_only_one_call_could_change():
    def body(s, x):
        return s.shared(x), s.shared[0](x * 2).tanh(), s.own(x)

    model, data = Net(body, shared=uneven_pair(), own=uneven_pair()), batches((16, 32), count=5)
    result = by_recipe(model, data, only_steps("equalize"))
    assert [(step.kept, step.detail) for step in result.report.steps] == [(True, "1 of 2 sites")]
    assert matrices(result.module) == [(32, 64)] * 2 + [(64, 32)] * 2


def test_siamese_towers_get_one_rotation():
    model = towers(lambda s, a, b: (tower(s, a, [s.norm] * 2), tower(s, b, [s.norm])))
    result = by_recipe(model, data := tokens(2), only_steps("quarot"))
    plain = quantized(model, data, effort="low")
    assert "quarot" in kept(result)
    assert matrices(result.module) == [(8, 32), (32, 64), (48, 32), (64, 32)]
    assert decibels(model, result.module, data[0]) > decibels(model, plain.module, data[0]) + 3


def test_a_block_behind_different_norms_is_not_rotated():
    result = by_recipe(towers(lambda s, ids: tower(s, ids, [s.norm, s.other])), tokens(), only_steps("quarot"))
    assert matrices(result.module) == [(8, 32), (32, 64), (48, 32), (64, 32)]


def test_a_table_that_is_tied_to_the_head_is_still_rotated():
    model = towers(lambda s, ids: tower(s, ids, [s.norm]), head=nn.Linear(32, 48, bias=False))
    model.head.weight = model.table.weight
    result = by_recipe(model, tokens(), only_steps("quarot"))
    assert "quarot" in kept(result)
    assert result.report.float_bytes == sum(each.nbytes for each in model.parameters()) - model.other.weight.nbytes


@pytest.mark.parametrize(
    ("target", "scheme", "settings"),
    [(TARGET, "8a8w", {"promote": 0.7}), ("xnnpack", "8a8w_dynamic", {"max_bytes": 3000})],
)
def test_a_table_has_one_format_for_all_its_lookups(target, scheme, settings):
    def body(s, a, b):
        return s.fc(s.table(a)) + 0.01 * s.table(b).mean(-1, keepdim=True)

    model = Net(body, table=nn.Embedding(48, 64), fc=nn.Linear(64, 4))
    result = quantized(model, tokens(2), scheme, target, effort="low", **settings)
    assert kept(result)
    assert [each.shape for each in result.report.constants].count((48, 64)) == 1
    assert sum(each.numel() >= 48 * 64 for each in result.module.state_dict().values()) == 1


def test_two_lookups_of_one_stored_table_run_on_the_chip():
    model, data = Net(lambda s, a, b: s.table(a) - s.table(b), table=nn.Embedding(48, 32)), tokens(2)
    converted = stock(model, data)
    assert matrices(converted) == [(48, 32)]
    assert decibels(model, lowered_whole(converted, data[0]).run, data[0]) > 30


@dataclass(frozen=True)
class WidenFirst(steps.Step):
    name, invalidates, judged = "widen_first", steps.Invalidates.PLAN, False

    def apply(self, bench):
        bench.widen({next(iter(bench.layers)): bench.simulation.state.target.scheme("8a8w")})
        return "1 call"


@dataclass(frozen=True)
class Clamp(steps.Step):
    name, invalidates, judged = "clamp", steps.Invalidates.STATISTICS, False
    calls: int

    def apply(self, bench):
        for layer in list(bench.layers.values())[: self.calls]:
            bench.replace_constant(layer.node, "weight", layer.values().clamp(-0.1, 0.1))
        return f"{self.calls} calls"


def test_any_step_is_dropped_if_it_splits_a_weight():
    model, data = Net(lambda s, x: s.fc(s.fc(x).tanh()), fc=nn.Linear(16, 16)), batches((8, 16))
    graph = export(model, data[0])
    tuner = opquant.Tuner(graph, opquant.OpQuantizer(TARGET, "8a4w"), data, progress=False)
    for step in (WidenFirst(), Clamp(1)):
        outcome = tuner.run(step)
        assert not outcome.kept and "shared weight" in outcome.detail
    assert tuner.run(Clamp(2)).kept
    (weight,) = (stored(node) for node in graph.graph.find_nodes(op="get_attr") if stored(node).dim() > 1)
    assert torch.equal(weight, model.fc.weight.clamp(-0.1, 0.1))


def test_the_float_size_is_the_models_own_before_any_rewrite():
    parts = {"conv": nn.Conv2d(4, 4, 3, padding=1), "a": nn.BatchNorm2d(4), "b": nn.BatchNorm2d(4)}
    model, data = Net(lambda s, x: s.a(s.conv(x)) + s.b(s.conv(x.flip(1))), **parts), batches((2, 4, 5, 5))
    size = sum(each.nbytes for each in model.state_dict().values() if each.is_floating_point())
    assert opquant.check(model, data[0], target=TARGET).float_bytes == size
    assert quantized(model, data, effort="low").report.float_bytes == size
