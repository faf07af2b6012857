"""The arithmetic of the caches: any way to cut a text into calls gives what the whole text does."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opquant.language import Attention, Heads, Mixer, Shape, State, mixing
from opquant.targets.xnnpack.language import cache

CONTEXT = 16
calls = st.lists(st.integers(1, 7), min_size=1, max_size=6).filter(lambda lengths: sum(lengths) <= CONTEXT)


def in_calls(shape, lengths, axis, compute, *operands):
    """Run a text on buffers that an earlier one has left full, and join the results."""
    rows = [[part.normal_() for part in cache.empty_rows(layer, CONTEXT, 32)] for layer in shape.cached.values()]
    states, results, start = [torch.randn(state.sizes) for state in shape.states], [], 0
    for length in lengths:
        call = cache.Call(shape, 32, torch.zeros(1, length), torch.tensor([start]), rows, states)
        pieces = (None if part is None else part.narrow(axis, start, length).contiguous() for part in operands)
        results.append(compute(call, *pieces))
        start += length
    return torch.cat(results, axis)


@settings(deadline=None)
@given(
    calls,
    st.none() | st.integers(1, 6),
    st.none() | st.just(1.5),
    st.booleans(),
    st.booleans(),
    st.sampled_from([4, 6]),
)
def test_a_ring_of_rows_attends_as_the_whole_text(lengths, window, cap, has_sinks, has_bias, value_width):
    layer = Attention(2, 4, value_width, 0, window, False, cap, has_sinks, 0 if has_bias else None)
    shape = Shape(CONTEXT, 1, original_length=CONTEXT, attentions=(layer,))
    operands = [torch.randn(1, sum(lengths), heads, width) for heads, width in ((4, 4), (2, 4), (2, value_width))]
    sinks, biases = torch.randn(4) if has_sinks else None, torch.randn(CONTEXT, 4) if has_bias else None
    got = in_calls(shape, lengths, 1, lambda call, *parts: call.attend(0, *parts, 0.7, sinks, biases), *operands)
    wanted = Mixer([layer], [biases]).attend(0, Heads(*(part.transpose(1, 2) for part in operands), 0.7, cap, sinks))
    torch.testing.assert_close(got, wanted.transpose(1, 2), atol=1e-5, rtol=1e-4)
    assert cache.empty_rows(layer, CONTEXT, 32)[0].shape[1] == (window or CONTEXT)


def recurrence_operands(length, decay_width, has_beta):
    query, key = torch.nn.functional.normalize(torch.randn(2, 1, 2, length, 3), dim=-1)
    beta = torch.rand(1, 2, length, 1) if has_beta else None
    return query, key, torch.randn(1, 2, length, 5), torch.rand(1, 2, length, decay_width), beta


@given(calls, st.sampled_from([1, 3]), st.booleans())
def test_states_carry_a_text_on_and_forget_the_last_one(lengths, decay_width, has_beta):
    states = State("recurrence", (1, 2, 3, 5)), State("conv", (1, 3, 2))
    shape = Shape(CONTEXT, 1, original_length=CONTEXT, attentions=(), states=states)
    operands = recurrence_operands(sum(lengths), decay_width, has_beta)
    got = in_calls(shape, lengths, 2, lambda call, *parts: call.recur(0, *parts), *operands)
    torch.testing.assert_close(got, mixing.recurrence(*operands))
    rows = torch.randn(1, sum(lengths), 2)
    delayed = in_calls(shape, lengths, 1, lambda call, part: call.precede(1, part, 3)[:, :-3], rows)
    torch.testing.assert_close(delayed, mixing.preceded(rows, 3)[:, :-3])


def test_an_operator_has_the_gradient_of_its_function():
    query, key, value, decay, beta = recurrence_operands(5, 1, True)
    leaves = [key.requires_grad_(), decay.requires_grad_()]
    plain = mixing.scan(query, key, value, decay, beta, mixing.empty_state(key, value))[0]
    results = mixing.recurrence(query, key, value, decay, beta), plain
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), leaves) for result in results))
