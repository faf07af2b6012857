"""`lower` against stand-ins for another team's backend, which are right or wrong in known ways."""

import dataclasses
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import opquant
from opquant.analysis.departures import Expectation
from opquant.core.inputs import Inputs
from opquant.core.qdq import QUANTIZE
from opquant.runtimes import SimulatorError, Tolerance
from opquant.targets import get_target
from tests.helpers import TARGET, Net, StandIn, aten, backend, batches, export, fn, only, quantized, seq, stock


def converted(model, data, scheme="8a8w"):
    return quantized(model, data, scheme, "xnnpack", effort="low").module


def reasons(module, example, target):
    return [found.reason for found in opquant.lower(module, example, target=target).diagnostics]


@pytest.fixture(scope="module")
def head():
    """Boxes in pixels beside scores, and each row's class."""

    def body(s, x):
        scores = s.score(x).sigmoid()
        return torch.cat([s.box(x).sigmoid() * 640, scores], 1), scores.argmax(1)

    torch.manual_seed(0)
    data = batches((32, 16))
    return converted(Net(body, box=nn.Linear(16, 30), score=nn.Linear(16, 4)), data, "8a8w_dynamic"), data[0]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (
            lambda y: (y[0].index_fill(1, torch.tensor(32), 0), y[1]),
            "[0] departs from the graph's at index 32 of axis 1",
        ),
        (lambda y: (y[0] * 1.05, y[1]), "[0] departs from the graph's: 26 dB"),
        (lambda y: (y[0], (y[1] + 1) % 4), "[1] departs from the graph's: 32 of 32 values differ"),
        (lambda y: (y[0].where(y[0] < y[0].max(), torch.nan), y[1]), "NaN or infinite"),
        (lambda y: (y[0][None], y[1]), "has the shape [1, 32, 34]"),
        (lambda y: y[0], "returns 1 value(s), and the graph 2"),
    ],
)
def test_each_kind_of_wrong_output_is_a_warning(head, spoil, reason):
    with pytest.warns(opquant.QuantizationWarning, match=r"opquant\.diagnose\(.*program=program"):
        (found,) = opquant.lower(*head, target=backend(spoil)).diagnostics
    assert found.kind == "departure" and reason in found.reason


def test_a_lowering_that_edits_the_graph_is_judged_by_what_it_was_given():
    class Careless:
        def compile(self, module, example, options):
            only(module, aten.tanh.default).target = aten.cos.default
            module.recompile()
            return StandIn(module, lambda outputs: outputs)

    data = batches((4, 8))
    module = converted(seq(nn.Linear(8, 8), nn.Tanh()), data)
    (reason,) = reasons(module, data[0], dataclasses.replace(backend(), lowering=Careless()))
    assert "departs" in reason


def test_strict_raises_and_verify_false_runs_nothing(head):
    runs = []
    target = backend(lambda y: runs.append(1) or (-y[0], y[1]))
    assert opquant.lower(*head, target=target, verify=False, strict=True).diagnostics == runs == []
    with pytest.raises(opquant.QuantizationError, match=r"(?s)strict=True.*departs"):
        opquant.lower(*head, target=target, strict=True)


def test_a_program_with_no_room_for_diagnostics_keeps_its_type_and_attributes(head):
    program = opquant.lower(*head, target=backend(lambda y: [each.numpy() for each in y]), strict=True)
    assert isinstance(program, StandIn) and program.module is head[0]
    assert (program.diagnostics, program.delegates) == ([], 1)


@pytest.mark.parametrize("error", [SimulatorError, NotImplementedError, ImportError, OSError])
def test_no_runtime_is_a_note_and_any_other_failure_an_error(head, error):
    def fail(_):
        raise error("no such chip")

    if error is OSError:
        with pytest.raises(opquant.QuantizationError, match=r"no such chip.*verify=False"):
            opquant.lower(*head, target=backend(fail))
    else:
        (note,) = opquant.lower(*head, target=backend(fail), strict=True).diagnostics
        assert note.kind == "note" and "unverified" in note.reason and "no such chip" in note.reason


def test_other_roundings_in_a_deep_model_are_no_departure():
    def shift(node):
        if node.target is QUANTIZE:
            with node.graph.inserting_before(node):
                noise = node.graph.call_function(aten.rand_like.default, (node.args[0],))
                noise = node.graph.call_function(aten.sub.Tensor, (noise, 0.5))
                moved = node.graph.call_function(aten.add.Tensor, (node.args[0], noise), {"alpha": node.args[1]})
            node.update_arg(0, moved)

    layers = [part for _ in range(8) for part in (nn.Linear(32, 32), nn.LayerNorm(32), fn(lambda x: (2 * x).sin()))]
    model, data = Net(lambda s, x: (y := s.deep(x), y.topk(3)[1], y > 0), deep=seq(*layers)), batches((64, 32))
    module, target = converted(model, data), backend(edit=shift)
    program = opquant.lower(module, data[0], target=target)
    (values, best, _), (wanted, wanted_best, _) = program.run(*data[0]), module(*data[0])
    assert (values - wanted).norm() > 0.1 * wanted.norm() and not torch.equal(best, wanted_best)
    assert program.diagnostics == []


def test_state_inputs_and_the_generator_stay_as_they_were():
    def body(s, x):
        s.total.add_(x.mul_(2))
        return s.fc(s.total) + torch.rand(4, 8) / 100

    data = batches((4, 8))
    module = converted(Net(body, total=torch.ones(4, 8), fc=nn.Linear(8, 8)), data)
    before = [each.clone() for each in (module.total, *data[0], torch.get_rng_state())]
    assert reasons(module, data[0], backend()) == []
    assert all(map(torch.equal, before, (module.total, *data[0], torch.get_rng_state())))

    def forget(node):
        if node.target is aten.copy_.default and node.args[0].op == "get_attr":
            node.update_arg(1, node.args[0])

    (reason,) = reasons(module, data[0], backend(edit=forget))
    assert "in call 2" in reason


@pytest.mark.parametrize(("right", "wrong", "name"), [("tanh", "sin", "tanh"), ("argmax", "argmin", "argmax")])
def test_diagnose_names_the_op_behind_a_warning(right, wrong, name):
    def swap(node):
        if node.target is getattr(aten, right).default:
            node.target = getattr(aten, wrong).default

    def body(s, x):
        s.last.copy_(s.last / 2 + (s.a(x) * 4).tanh())
        return s.b(s.last), s.last.argmax(1) + 1

    model, data = Net(body, a=nn.Linear(8, 8), b=nn.Linear(8, 8), last=torch.zeros(16, 8)), batches((16, 8))
    module, target = converted(model, data), backend(edit=swap)
    program = opquant.lower(module, data[0], target=target)
    assert program.diagnostics
    program.run(*data[1])  # its state is no longer the first
    assert opquant.diagnose(model, module, data[:1], target=target, program=program).departure == (name, "")


@pytest.mark.parametrize(
    ("gain", "warns_at"),
    [(lambda x: 1, []), (lambda x: 2 if x.shape[0] > 1 else 1, [1]), (lambda x: 1 if x.shape[0] == 1 else 3, [1])],
)
def test_a_branch_that_export_dropped_is_a_warning_at_its_size(gain, warns_at):
    module = converted(Net(lambda s, x: s.fc(x) * gain(x), fc=nn.Linear(8, 8)), batches((8, 8)))
    assert [size for size in (1, 2, 8) if reasons(module, torch.randn(size, 8), backend())] == warns_at


def test_a_graph_for_another_backend_is_refused():
    model, data = seq(nn.Linear(8, 8)), batches((4, 8))
    for_htp = quantized(model, data, "16a8w", effort="low").module
    for target in ("xnnpack", "ascend:910B", backend()):
        with pytest.raises(opquant.QuantizationError, match="uint16, as HTP's are"):
            opquant.lower(for_htp, data[0], target=target)
    with pytest.raises(opquant.QuantizationError, match="dynamic int8"):
        opquant.lower(converted(model, data, "8a8w_dynamic"), data[0], target="htp:SM8650")


def test_diagnose_measures_where_an_op_has_no_gradient():
    model, data = (
        Net(lambda s, x: torch.igamma(s.b(s.a(x)).abs() + 1, x.abs()), a=nn.Linear(8, 8), b=nn.Linear(8, 8)),
        batches((16, 8)),
    )
    with warnings.catch_warnings(action="ignore"):
        module = quantized(model, data, "16a8w", overrides={"a": "16a2w"}, effort="low").module
    worst = opquant.diagnose(model, module, data).layers[0]
    assert worst.module == "a" and worst.share > 0.9


DOUBLED = export(fn(lambda x: x * 2), (torch.ones(3, 4),))


@settings(max_examples=20)
@given(st.lists(st.floats(width=32), min_size=12, max_size=12), st.integers(0, 11))
def test_any_values_agree_with_themselves_and_not_with_a_changed_one(values, place):
    example = torch.tensor(values).reshape(3, 4)
    expectation, result = Expectation(DOUBLED, Inputs.of(example), Tolerance()), example * 2
    assert expectation.departures([result]) == []
    if example.view(-1)[place].abs() < 1e37:
        result.view(-1)[place] = torch.nan
        assert len(expectation.departures([result])) == 1


def off_by(share):
    return lambda y: y * (1 + share)


def test_each_target_is_held_to_its_own_arithmetic():
    model, data = seq(nn.Linear(32, 64)), batches((16, 32))
    module = quantized(model, data, None, "xnnpack", effort="low").module
    assert "departs" in reasons(module, data[0], backend(off_by(0.005)))[0]
    lenient = dataclasses.replace(backend(off_by(0.005)), tolerance=get_target(TARGET).tolerance)
    assert reasons(module, data[0], lenient) == []


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_sensitive_graph_does_not_excuse_a_program_that_is_far_noisier(is_stock):
    """The target's slack explains the whole error here, since a cosine magnifies it."""

    def coarse(node):
        if node.target is aten.cos.default:
            with node.graph.inserting_before(node):
                node.update_arg(0, node.graph.call_function(aten.mul.Tensor, (node.args[0], 1.005)))

    model, data = Net(lambda s, x: s.fc((x * 30).cos()), fc=nn.Linear(32, 32)), batches((16, 32))
    module = stock(model, data, "16a8w") if is_stock else quantized(model, data, "16a8w", effort="low").module
    htp = get_target(TARGET)
    assert reasons(module, data[0], dataclasses.replace(htp, lowering=backend().lowering)) == []
    (reason,) = reasons(module, data[0], dataclasses.replace(htp, lowering=backend(edit=coarse).lowering))
    assert "against the float model" in reason and ("estimate" in reason) == is_stock


def test_what_lower_cannot_know_is_in_the_report_and_not_in_the_diagnostics(head):
    program = opquant.lower(*head, target=backend())
    assert program.diagnostics == [] and program.report.verdict.standing == "unmeasured"
    assert "not compared with the float model" in str(program.report)
    assert opquant.lower(*head, target=backend(lambda y: (-y[0], y[1]))).report.verdict.standing == "wrong"
