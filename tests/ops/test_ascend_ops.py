"""The reference operators against Python's own integers and fractions, and against values worked by hand."""

import itertools
import math
import struct
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import opquant.ops  # noqa: F401

ops = torch.ops.opquant
F16, BF16, I8, I32, I4 = torch.float16, torch.bfloat16, torch.int8, torch.int32, torch.quint4x2


def codes(*shape, top=128):
    return torch.randint(-top, top, shape, dtype=I8)


def packed(values):
    return ops.npu_convert_weight_to_int4pack(values.int())


def masked(scale):
    mantissa, exponent = math.frexp(scale)
    return Fraction(int(mantissa * 2**11), 2**11) * Fraction(2) ** exponent


def float32(number):
    return struct.unpack("f", struct.pack("f", float(number)))[0]


@given(st.lists(st.integers(-8, 7), min_size=8, max_size=8))
def test_int4_value_i_sits_in_bits_4i(values):
    word = packed(torch.tensor([values]))
    assert int(word) % 2**32 == sum(value % 16 << 4 * index for index, value in enumerate(values))
    assert ops.unpack_int4(word).tolist() == [values]


@given(st.floats(2**-60, 2**60, width=32), st.floats(-400, 400, width=32))
def test_scale_words(scale, offset):
    cut, nearest = (
        int(ops.npu_trans_quant_param(torch.tensor([scale]), torch.tensor([offset]), mode)) for mode in (0, 1)
    )
    mantissa, exponent = math.frexp(scale)
    held = [struct.unpack("f", struct.pack("I", word % 2**32))[0] for word in (cut, nearest)]
    assert held == [masked(scale), math.ldexp(round(mantissa * 2**11), exponent - 11)]
    assert cut >> 32 == 1 << 14 | min(max(round(offset), -256), 255) % 512 << 5


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 70), st.integers(1, 5), st.booleans())
def test_static_int8_products(seed, m, k, n, as_words):
    torch.manual_seed(seed)
    a, b, bias = codes(m, k), codes(n, k).T, torch.randint(-999, 999, (n,), dtype=I32)
    scale, offset = torch.rand(n) / 100, torch.randint(-200, 200, (n,)).float()
    given = {"scale": ops.npu_trans_quant_param(scale, offset)} if as_words else {"scale": scale, "offset": offset}
    result = ops.npu_quant_matmul(a, b, bias=bias, **given)
    for i, j in itertools.product(range(m), range(n)):
        total = sum(x * y for x, y in zip(a[i].tolist(), b[:, j].tolist(), strict=True)) + int(bias[j])
        steps = min(max(round(float32(total * masked(float(scale[j])))), -256), 255)
        assert result[i, j] == min(max(steps + int(offset[j]), -128), 127)


def test_which_modes_mask_the_scale_and_where_each_bias_goes():
    a, b, scale = (
        torch.tensor([[100, 100]], dtype=I8),
        torch.tensor([[10], [10]], dtype=I8),
        torch.tensor([1 + 2**-10 - 2**-20]),
    )
    three, half = torch.tensor([3], dtype=I32), torch.tensor([0.5])
    assert ops.npu_quant_matmul(a, b, scale, bias=three, output_dtype=I32) == 2003
    assert ops.npu_quant_matmul(a, b, scale, bias=three, output_dtype=F16) == 2003
    assert ops.npu_quant_matmul(a, b, scale, pertoken_scale=half * 2, bias=three, output_dtype=F16) == 2005
    assert ops.npu_quant_matmul(a, b, half, pertoken_scale=half, bias=half * 8, output_dtype=F16) == 504
    assert ops.npu_quant_matmul(a, b, half.to(BF16) / 100, bias=half * 8, output_dtype=BF16) == 14


def test_batches_broadcast_and_both_int4_layouts_agree():
    a, b = codes(2, 1, 3, 8), codes(4, 8, 5)
    assert torch.equal(ops.npu_quant_matmul(a, b, torch.ones(1), output_dtype=I32), a.int() @ b.int())
    a, b, tokens = codes(3, 16, top=8), codes(16, 8, top=8), torch.tensor([1.0, 2.0, 4.0])
    for x2 in (packed(b), packed(b.T).T):
        assert torch.equal(
            ops.npu_quant_matmul(packed(a), x2, torch.ones(1), output_dtype=F16), (a.int() @ b.int()).half()
        )
        per_token = ops.npu_quant_matmul(packed(a), x2, torch.ones(8), pertoken_scale=tokens, output_dtype=F16)
        assert torch.equal(per_token, (a.int() @ b.int() * tokens[:, None]).half())


@pytest.mark.parametrize("dtype", [I8, F16, BF16, torch.float32])
def test_pypto_takes_bias_then_relu_then_scale_then_offset(dtype):
    a, b = torch.tensor([[1], [2]], dtype=dtype), torch.tensor([[3, 4], [-3, -4]], dtype=dtype)
    bias, words = torch.tensor([[2, 2]]), ops.npu_trans_quant_param(torch.tensor([0.5, 0.5]), torch.tensor([-7.0]))
    settings = {"a_trans": True, "b_trans": True, "bias_tensor": bias.int() if dtype is I8 else bias.float()}
    assert ops.pypto_matmul(a, b, I8, scale_tensor=words, relu=True, **settings).tolist() == [[-1, -7]]
    assert ops.pypto_matmul(a, b, I8, scale=0.5, **settings).tolist() == [[6, -4]]


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_kronecker(dtype):
    x = torch.tensor([[[1, -2, 3, 7, 0, 0, 0, 0], [0.5, 1.5, -7, 0, 0, 0, 0, 0]], [[0] * 8] * 2], dtype=dtype)
    left, right = torch.tensor([[0, 2], [1, 0]], dtype=dtype), torch.eye(8, dtype=dtype).roll(1, 1)
    words, scale = ops.npu_kronecker_quant(x, left, right)
    assert (ops.unpack_int4(words)[0, :, :5].tolist(), scale.tolist()) == ([[0, 0, 2, -7, 0], [0, 0, -1, 2, 4]], [2, 0])
    assert not words[1].any()
    words, scale = ops.npu_kronecker_quant(x, left, right, 0.5)
    assert (ops.unpack_int4(words)[0, :, :5].tolist(), scale.tolist()) == ([[0, 1, 3, -8, 0], [0, 1, -2, 3, 7]], [1, 0])


def test_dequant_bias():
    x, weight, token = torch.tensor([[10, 20]], dtype=I32), torch.tensor([0.5, 2]), torch.tensor([3.0])
    assert ops.npu_dequant_bias(x, weight, None, None).tolist() == [[5, 40]]
    assert ops.npu_dequant_bias(x, weight, token, x[0]).tolist() == [[30, 240]]
    assert ops.npu_dequant_bias(x, weight.to(BF16), token, x[0].float(), output_dtype=BF16).tolist() == [[25, 140]]


@given(st.integers(-600, 600), st.integers(-20, 20))
def test_quantize_adds_the_zero_point_before_it_rounds(halves, zero):
    result = ops.npu_quantize(
        torch.tensor([[halves / 8]]), torch.tensor([0.25]), torch.tensor([zero], dtype=I32), torch.qint8
    )
    assert int(result) == min(max(round(Fraction(halves, 2) + zero), -128), 127)


def test_dynamic_quant():
    x = torch.tensor([[254, -3, 1, 0, 0, 0, 0, 0], [0] * 8], dtype=F16)
    result, scale = ops.npu_dynamic_quant(x)
    assert (result[0, :3].tolist(), scale.tolist(), bool(result[1].any())) == ([127, -2, 0], [2, 0], False)
    words, _ = ops.npu_dynamic_quant(x, smooth_scales=torch.tensor([1, 64] + [1] * 6, dtype=F16), dst_type=I4)
    assert ops.unpack_int4(words)[0, :3].tolist() == [7, -5, 0]
    result, scale, offset = ops.npu_dynamic_quant_asymmetric(torch.tensor([[-10, 500]], dtype=F16))
    assert (result.tolist(), scale.tolist(), offset.tolist()) == ([[-128, 127]], [2], [-123])


def test_conv_pads_with_the_offset():
    x, weight, bias = codes(2, 3, 9, 8), codes(4, 3, 3, 2), torch.arange(4, dtype=I32)
    words = ops.npu_trans_quant_param(torch.full((4,), 2.0**-6))
    result = ops.npu_quant_conv2d(x, weight, words, [2, 1], [1, 2], [1, 2], 1, -5, "rint", F16, bias)
    exact = functional.conv2d(
        functional.pad(x.double(), (2, 2, 1, 1), value=-5), weight.double(), bias.double(), (2, 1), 0, (1, 2)
    )
    assert torch.equal(result, (exact / 64).half())


def half(*shape):
    return torch.ones(shape, dtype=F16)


ONE, WORD = torch.ones(1), torch.ones(1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("op", "args", "kwargs"),
    [
        (
            ops.npu_quant_matmul,
            (codes(2, 3, 8), codes(8, 4), torch.ones(4)),
            {"pertoken_scale": torch.ones(3), "output_dtype": F16},
        ),
        (ops.npu_quant_matmul, (packed(codes(2, 8, top=8)), packed(codes(8, 8, top=8)), ONE), {"output_dtype": F16}),
        (ops.pypto_matmul, (half(2, 3), half(4, 3), I8), {"b_trans": True, "scale": 0.5}),
        (ops.npu_trans_quant_param, (ONE, torch.ones(3)), {}),
        (ops.npu_kronecker_quant, (half(3, 2, 8), half(2, 2), half(8, 8), 0.9), {}),
        (ops.kronecker_transform, (torch.ones(3, 16, requires_grad=True), torch.ones(2, 2), torch.ones(8, 8)), {}),
        (ops.npu_dequant_bias, (codes(2, 1).int(), ONE, None, None), {}),
        (ops.npu_quantize, (half(2, 8), half(8), None, I4, -1, False), {}),
        (ops.npu_dynamic_quant, (half(2, 3, 8),), {"dst_type": I4}),
        (ops.npu_dynamic_quant_asymmetric, (half(2, 8),), {}),
        (ops.npu_quant_conv2d, (codes(1, 2, 4, 4), codes(1, 2, 3, 3), WORD), {}),
        (ops.npu_convert_weight_to_int4pack, (codes(2, 8, top=8).int(),), {}),
        (ops.unpack_int4, (codes(2, 2).int(),), {}),
    ],
)
def test_opcheck(op, args, kwargs):
    assert set(torch.library.opcheck(op.default, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("op", "args", "kwargs", "message"),
    [
        (ops.npu_quant_matmul, (codes(1, 70000), codes(70000, 1), ONE), {}, "65535"),
        (ops.npu_quant_matmul, (codes(2, 3), codes(4, 2), ONE), {}, "as many columns"),
        (ops.npu_quant_matmul, (codes(0, 3), codes(3, 2), ONE), {}, "not empty"),
        (ops.npu_quant_matmul, (codes(1, 3), codes(3, 2), ONE), {"pertoken_scale": ONE}, "output_dtype"),
        (ops.npu_quant_matmul, (codes(1, 3), codes(3, 1), ONE), {"bias": ONE, "output_dtype": F16}, "bias"),
        (ops.npu_quant_matmul, (codes(1, 3), codes(3, 1), ONE), {"offset": ONE, "output_dtype": F16}, "offset"),
        (ops.pypto_matmul, (half(1, 1), half(1, 1), F16), {"scale": 1.0}, "out_dtype"),
        (ops.npu_kronecker_quant, (half(1, 2, 8), half(2, 2), half(8, 8), 2.0), {}, "clip_ratio"),
        (ops.npu_kronecker_quant, (half(1, 2, 8), half(8, 8), half(2, 2)), {}, "factors"),
        (ops.npu_kronecker_quant, (half(1, 1, 264), half(1, 1), half(264, 264)), {}, "256"),
        (ops.npu_dequant_bias, (codes(25001, 1).int(), ONE, None, None), {}, "25000"),
        (ops.npu_dequant_bias, (codes(1, 1).int(), ONE, None, None), {"output_dtype": BF16}, "weight_scale"),
        (ops.npu_dynamic_quant, (torch.ones(2, 8),), {}, "float16 or bfloat16"),
        (ops.npu_quantize, (half(2, 8), ONE, None, I4), {}, "with div_mode"),
        (ops.npu_quant_conv2d, (codes(1, 1, 99, 99), codes(1, 1, 1, 1), WORD, [64, 64]), {}, "stride"),
        (ops.npu_quant_conv2d, (codes(1, 2, 3, 3), codes(2, 1, 1, 1), WORD), {"groups": 2}, "groups=1"),
    ],
)
def test_limits(op, args, kwargs, message, device):
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    with pytest.raises(ValueError, match=f"{op.__name__} needs.*{message}"):
        op(*args, **kwargs)
