"""What export has assumed of the inputs' sizes holds after saving too."""

import copy
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import opquant
from opquant import QuantizationError
from opquant.api.result import state_of
from opquant.api.resuming import float_model
from opquant.cli import outputs
from opquant.core.inputs import Inputs
from opquant.export.guards import Guard
from opquant.quantizer.capture import READ_BUFFERS
from opquant.quantizer.open_sizes import broken_assumptions
from tests.export import stored
from tests.helpers import Net, quantized


def accepts(module, *args, **kwargs):
    try:
        module(*args, **kwargs)
    except AssertionError:
        return False
    return True


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.offset = nn.Linear(4, 4), nn.Buffer(torch.ones(4))

    def forward(self, input, more, gain):
        if input.shape[1] > 20 or input.shape[1] % 2 or max(input.shape[0], input.shape[1]) == 10:
            return input
        if math.ceil(input.shape[1] / 3) < 2:
            return -input
        return (self.fc(input) + self.offset) * more["a b"][0].unsqueeze(-1) * gain


def branching(rows, length, other=None):
    return {"input": torch.randn(rows, length, 4), "more": {"a b": [torch.rand(rows, other or length)]}, "gain": 2.5}


def test_each_saved_form_takes_the_sizes_that_the_result_takes(tmp_path):
    data = [branching(3, length) for length in (6, 8, 12)]
    result = quantized(Branching().eval(), data, target="xnnpack", effort="low")
    result.save(tmp_path / "first")
    opquant.load(tmp_path / "first").save(tmp_path / "second")
    loaded, batches = opquant.load(tmp_path / "second"), list(map(Inputs.of, data))
    outputs.write(loaded, [tmp_path / "q.pt2"], False, batches)
    forms = [loaded.module, copy.deepcopy(loaded.module), float_model(loaded)]
    forms.append(torch.export.load(tmp_path / "q.pt2").module())
    calls = [branching(*sizes) for sizes in itertools.product((2, 10), range(2, 24))] + [branching(2, 8, 1)]
    expected = [accepts(result.module, **call) for call in calls]
    assert 10 < sum(expected) < 20
    for form in forms:
        assert [accepts(form, **call) for call in calls] == expected
    assert loaded.module.meta[READ_BUFFERS] == result.module.meta[READ_BUFFERS] == {"offset"}


def test_derived_sizes_and_named_bounds_survive(tmp_path):
    rows = Dim("rows", min=3, max=9)
    model = Net(lambda m, x, y: m.fc(x) + y.view(-1, 2, 4).sum(1), fc=nn.Linear(4, 4))
    data, shapes = [(torch.randn(4, 4), torch.randn(8, 4))] * 2, {"inputs": ({0: rows}, {0: 2 * rows})}
    quantized(model, data, target="xnnpack", effort="low", dynamic_shapes=shapes).save(tmp_path)
    module = opquant.load(tmp_path).module
    sizes = [(3, 6), (9, 18), (2, 4), (10, 20), (4, 2)]
    assert [accepts(module, torch.ones(a, 4), torch.ones(b, 4)) for a, b in sizes] == [True, True, False, False, False]


def test_a_branch_at_size_one_is_still_known(tmp_path):
    model = Net(lambda m, x: m.fc(x - x.mean(0) if x.shape[0] > 1 else x), fc=nn.Linear(4, 4))
    batch, single = Inputs.of(torch.randn(4, 4)), Inputs.of(torch.randn(1, 4))
    outputs.write(quantized(model, [batch], effort="low"), [tmp_path / "result", tmp_path / "q.pt2"], False, [batch])
    loaded = opquant.load(tmp_path / "result")
    for module in (loaded.module, state_of(loaded).graph, torch.export.load(tmp_path / "q.pt2").module()):
        assert broken_assumptions(module, single) and not broken_assumptions(module, batch)


def test_a_loaded_result_is_not_lowered_for_sizes_beyond_its_guards():
    length, example = Dim("length", max=64), stored.batches()[0]
    with pytest.raises(QuantizationError, match="cannot be exported"):
        shapes = ({1: length}, {1: length}, None)
        opquant.lower(opquant.load(stored.FOLDER).module, example, target="xnnpack", dynamic_shapes=shapes)


def test_guards_do_not_depend_on_where_the_script_lies(tmp_path):
    script = compile("stored.write(tmp_path)", "executorch_demo/script.py", "exec")
    exec(script, {"stored": stored, "tmp_path": tmp_path})
    module, (ids, mask, gain) = opquant.load(tmp_path).module, stored.batches()[0]
    assert accepts(module, ids, mask, gain) and not accepts(module, ids.repeat(1, 9), mask.repeat(1, 9), gain)


SIZES = st.recursive(
    st.sampled_from(["x.size()[0]", "x.size()[1]", "x.stride()[0]", "2", "-3", "0.5"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["({} + {})", "({} * {})", "({} // 2 - {} % 3)", "max({}, {})", "math.ceil({} / 3 + {})"]),
        inner,
        inner,
    ),
    max_leaves=4,
)
CONDITIONS = st.recursive(
    st.builds("{} {} {}".format, SIZES, st.sampled_from(["<", "<=", "==", "!=", ">=", ">"]), SIZES),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["({} and {})", "({} or not {})", "({0} if {1} else not {0})"]),
        inner,
        inner,
    ),
    max_leaves=3,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(CONDITIONS, st.integers(1, 9), st.integers(1, 9))
def test_a_condition_means_what_it_does_in_python(condition, rows, columns):
    x = torch.empty(rows, columns)
    assert accepts(Guard({"x": None}, [condition]), x) == eval(condition, {"x": x, "math": math})
