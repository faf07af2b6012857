"""Arithmetic on lengths and labels stays exact on HTP and Arm, and splits no graph."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opquant
from opquant.targets.arm.integers import _divided
from opquant.targets.htp.division import divided
from tests.helpers import TARGET, fn, quantized

U55, U85 = "ethos-u:u55-128", "ethos-u:u85-256"


def after_convs(length):
    for kernel, stride in ((10, 5), (3, 2), (2, 2)):
        length = torch.div(length - kernel, stride, rounding_mode="floor") + 1
    return length


def after_convs_in_float(length):
    for _ in range(3):
        length = (torch.div(length.float() - 1, 2) + 1.0).floor()
    return length.int()


def without_labels(wide, length, ids, labels, x):
    return (
        *(wide // 7, wide % 7, torch.div(wide, 1000, rounding_mode="trunc")),
        *(after_convs(length), after_convs_in_float(length), (ids.sum(1) * 0.75).long(), (length / 4).ceil().long()),
        torch.arange(24) < after_convs(length.long())[:, None],
        *(ids.argmax(-1), (ids == 2).int().argmax(-1), ids.argmin(0)),
        *((ids == 2).any(-1), (ids > 0).all(0)),
        x.relu(),
    )


def arithmetic(wide, length, ids, labels, x):
    return torch.cat([labels, -torch.ones(1, 1)], 1)[..., None] == -1, *without_labels(wide, length, ids, labels, x)


def draw():
    wide = torch.cat([torch.randint(-(2**31), 2**31, (14,)), torch.tensor([-(2**31), 2**31 - 1])]).int()
    small = (torch.randint(-40, 400, (16,)).int(), torch.randint(5, (3, 8)), torch.randint(-1, 3, (1, 4)))
    return wide, *small, torch.randn(1, 4)


def assert_exact(run, model):
    for inputs in (draw() for _ in range(3)):
        for wanted, got in list(zip(model(*inputs), run(*inputs), strict=True))[:-1]:
            assert wanted.dtype == got.dtype and torch.equal(wanted, got)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=6), st.integers(1, 300) | st.integers(1, 2**31 - 1)
)
def test_long_division_is_exact(dividends, divisor):
    quotients, rests = divided(torch.tensor(dividends), divisor)
    assert list(zip(quotients.tolist(), rests.tolist(), strict=True)) == [divmod(x, divisor) for x in dividends]


def test_the_graph_is_exact_and_whole():
    result = quantized(model := fn(arithmetic), [draw()], "16a8w", effort="low")
    assert not result.report.fallbacks
    assert_exact(result.module, model)


@pytest.mark.long
def test_the_program_is_exact_and_whole():
    program = quantized(model := fn(arithmetic), [draw()], "16a8w", effort="low").lower()
    assert (program.delegates, program.fallbacks) == (1, [])
    assert_exact(program.run, model)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(-(2**31), 2**31 - 1), st.integers(2, 300) | st.integers(2, 2**31 - 1))
def test_arms_division_rounds_down(dividend, divisor):
    assert tuple(map(int, _divided(torch.tensor([dividend]), divisor))) == divmod(dividend, divisor)


@pytest.mark.long
def test_the_program_is_exact_and_whole_on_u85():
    program = quantized(model := fn(without_labels), [draw()], "8a8w", U85, effort="low").lower()
    assert program.fallbacks == []
    assert_exact(program.run, model)


@pytest.mark.parametrize(("target", "on_cpu"), [("tosa", False), (U85, False), (U55, True)])
def test_arm_divides_and_searches_integers_except_on_u55(target, on_cpu):
    for body in (lambda n: n // 7, lambda n: n.argmax(-1)):
        assert bool(opquant.check(fn(body), torch.ones(2, 4, dtype=torch.int32), target=target).fallbacks) == on_cpu


def test_arm_leaves_what_exceeds_32_bits_on_the_cpu():
    def body(t, n, x):
        return t // 1000, torch.div(t, 1000, rounding_mode="trunc"), n // 2**16 // 2**16, x.relu()

    assert_graph_is_exact(body, torch.tensor([1_798_724_813_482]), torch.tensor([-5, 5]).int(), target=U85)


def test_a_chain_of_divisions_costs_one():
    def ops(function):
        return len(opquant.check(fn(function), torch.ones(1, dtype=torch.int32), target=TARGET).ops)

    assert ops(after_convs) <= ops(lambda length: (length - 1) // 20 + 1) + 1


def test_a_time_or_a_hash_is_not_narrowed():
    def body(t, n, x):
        return t // 1000, t % 1000, t // 3_600_000 >= 480_000, (n.long() * 1_000_003 + 7) % 50_021, x.relu()

    assert_graph_is_exact(body, torch.tensor([1_798_724_813_482]), torch.tensor([5, 29_999], dtype=torch.int32))


def test_a_float_that_rounds_is_not_made_exact():
    assert_graph_is_exact(lambda n, x: ((n.float() / 100 * 100).long(), x.relu()), torch.tensor([53, 59, 105]).int())


def test_flags_and_scalars_pass_the_rewrites():
    def body(n, x):
        flags = torch.tensor([True, False])
        return torch.cat([flags, n > 0]), n.float() == flags, n.sum().argmax(0), x.relu()

    assert_graph_is_exact(body, torch.tensor([1, 3]))


def assert_graph_is_exact(body, *integers, target=TARGET):
    inputs = (*integers, torch.randn(1, 4))
    got = quantized(fn(body), [inputs], "16a8w", target, effort="low").module(*inputs)
    assert all(map(torch.equal, body(*inputs)[:-1], got))
