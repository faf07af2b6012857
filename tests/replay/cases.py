"""Small models that between them take every step, in each of the engine's modes."""

import contextlib
import functools
from unittest import mock

import torch
import transformers
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant.engine.budget import Budget
from opquant.engine.context import Setup
from tests.helpers import TARGET, Net, batches, decibels, quantized, randomized, seq, stock
from tests.llm import models as language_models

# Under these budgets a small model counts as large: it is packed and tuned on a subset, and its weights are streamed.
PACKED = Budget(free_work=2e3, rows=96)
STREAMED = Budget(free_work=2e3, weights=2**13, backward=1, samples=2**13)


def under(budget):
    return mock.patch("opquant.api.quantizing.Setup", functools.partial(Setup, budget=budget))


def uneven(layer, factor=30):
    layer.weight.data[0] *= factor
    return layer


def residual_net():
    block = Net(
        lambda s, x: (x + s.b(s.a(x).relu())).relu(),
        a=uneven(nn.Conv2d(8, 8, 3, padding=1), 5),
        b=nn.Conv2d(8, 8, 3, padding=1),
    )
    tail = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 64)
    return randomized(seq(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), block, *tail)), batches(
        (1, 3, 12, 12), count=40
    )


def mobile_net():
    first, depthwise, sizes = nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 3, groups=8), torch.tensor([20, 0.2] * 4)
    first.weight.data *= sizes.view(-1, 1, 1, 1)
    depthwise.weight.data /= sizes.view(-1, 1, 1, 1)
    return seq(first, nn.Hardswish(), depthwise, nn.SiLU(), nn.Conv2d(8, 8, 1)), batches((1, 4, 8, 8), count=40)


def transformer(family, kind=transformers.AutoModel, vocabulary=64, **sizes):
    sizes |= {"vocab_size": vocabulary, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = randomized(kind.from_config(transformers.AutoConfig.for_model(family, intermediate_size=256, **sizes)))
    for layer in (part for part in model.modules() if isinstance(part, nn.Linear) and part.out_features == 32):
        uneven(layer, 60)
    ids = [(torch.randint(3, vocabulary, (1, 12)),) for _ in range(40)]
    return Net(lambda s, ids: s.model(ids, use_cache=False)[0], model=model), ids


def decoder():
    model, ids = transformer("llama", transformers.AutoModelForCausalLM, 1024, num_key_value_heads=2)
    model.model.get_input_embeddings().weight.data[:, 3] *= 30
    return model, ids


def encoder():
    """BERT's kind of blocks, with loud channels on the shortcuts and a large offset in the keys."""

    def attend(s, x):
        return s.norm(x + s.out((s.query(x) @ s.key(x).mT).softmax(-1) @ s.value(x)))

    def feed(s, x):
        return s.norm(x + s.out(functional.gelu(s.up(x))))

    def block(body, inner, **layers):
        net = randomized(Net(body, out=uneven(nn.Linear(inner, 64), 100), norm=nn.LayerNorm(64), **layers))
        net.norm.weight.data[0] /= 100
        return net

    attention = block(attend, 64, **{name: nn.Linear(64, 64) for name in ("query", "key", "value")})
    attention.key.bias.data += 20
    blocks = attention, block(feed, 512, up=nn.Linear(64, 512))
    return seq(nn.Linear(64, 64), nn.LayerNorm(64), *blocks), batches((1, 12, 64), count=30)


def scaled_stream():
    def body(s, x):
        h = s.first(x)
        return s.head(s.norm(h + s.inner(s.early(h)) * s.scale))

    layers = {"first": uneven(nn.Linear(32, 32)), "inner": nn.Linear(32, 32), "head": nn.Linear(32, 2)}
    model = Net(body, scale=torch.rand(32), early=nn.LayerNorm(32), norm=nn.LayerNorm(32), **layers)
    return randomized(model), batches((4, 32), count=12)


def tall_head():
    head = nn.Linear(16, 512)
    head.weight.data *= torch.logspace(-1, 1, 16)
    return seq(nn.Linear(16, 16), nn.Tanh(), head), batches((16, 16), count=12)


def perceptron():
    layers = uneven(nn.Linear(64, 64)), nn.GELU(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)
    return seq(*layers), batches((16, 64), count=12)


def with_outliers():
    def body(s, x, rare):
        return s.c(s.b(s.a(x).tanh() + rare * s.spike).tanh().relu())

    model = Net(body, spike=torch.eye(16)[0] * 300, **{name: nn.Linear(16, 16) for name in "abc"})
    model.b.weight.data[:, 0] = 0
    return model, [(x, (torch.randn(64, 1) > 2).float()) for (x,) in batches((64, 16), count=40)]


def ignored_channel():
    model = seq(uneven(nn.Linear(16, 32)), nn.GELU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
    model[2].weight.data[:, 0] /= 1000
    return model, batches((64, 16), count=15)


def detector():
    def body(s, x):
        h = s.trunk(x).relu()
        return torch.cat([s.boxes(h) * 640, s.scores(h).sigmoid()], -1)

    return Net(body, trunk=nn.Linear(8, 16), boxes=nn.Linear(16, 4), scores=nn.Linear(16, 3)), batches((8, 8), count=8)


def looped():
    model = Net(lambda s, x: s.b(s.a(s.b(s.a(x).relu())).relu()), a=uneven(nn.Linear(16, 16)), b=nn.Linear(16, 16))
    return model, batches((16, 16), count=8)


def stateful():
    def body(s, x):
        return s.out(s.state.mul_(0.5).add_(s.fc(x)))

    return Net(body, state=torch.zeros(4, 16), fc=nn.Linear(16, 16), out=nn.Linear(16, 8)), batches((4, 16), count=12)


def tuned(build, scheme="8a8w", budget=None, **settings):
    def run():
        with under(budget) if budget else contextlib.nullcontext():
            return quantized(*build(), scheme, **settings)

    return run


def until_a_metric():
    model, data = perceptron()
    return quantized(
        model, data, "8a4w", metric=lambda module: min(decibels(model, module, data[0]), 100), tolerance=62
    )


def distilled():
    model, data = perceptron()
    return opquant.distill(quantized(model, data, "8a4w", effort="low"), data, updates=30, progress=False)


def trained():
    model, data = residual_net()
    prepared = opquant.prepare(model.train(), data[0], target=TARGET, scheme="8a4w", qat=True, learn_scales=True)
    optimizer = torch.optim.SGD(prepared.parameters(), 1e-3)
    for (x,) in data[:8]:
        optimizer.zero_grad()
        functional.mse_loss(output := prepared(x), torch.zeros_like(output)).backward()
        optimizer.step()
    return convert_pt2e(prepared.eval())


def language_model(target):
    return lambda: (
        language_models.quantized(language_models.tiny("llama", 1), target, scheme=None, effort="default")._result
    )


CASES = {
    "residual net": tuned(residual_net, "8a4w"),
    "residual net, packed": tuned(residual_net, budget=PACKED),
    "high effort": tuned(perceptron, "8a4w", effort="high"),
    "mobile net": tuned(mobile_net, promote=0.2),
    "mobile net, streamed": tuned(mobile_net, budget=STREAMED),
    "encoder": tuned(encoder, spare_bits=2),
    "encoder, packed": tuned(encoder, budget=PACKED, spare_bits=2),
    "decoder": tuned(decoder, "16a4w"),
    "decoder, streamed": tuned(decoder, "16a4w_block", STREAMED),
    "scaled stream": tuned(scaled_stream),
    "tall head": tuned(tall_head, "8a4w_dynamic", target="xnnpack", spare_bits=1),
    "outliers": tuned(with_outliers),
    "outliers, packed": tuned(with_outliers, budget=PACKED),
    "detector": tuned(detector, target="ethos-u:u85-256"),
    "learned ranges": tuned(ignored_channel),
    "looped layers": tuned(looped, "8a4w", spare_bits=3),
    "state": tuned(stateful),
    "size in bytes": tuned(perceptron, max_bytes=19_000),
    "metric": until_a_metric,
    "flatquant": tuned(perceptron, "4a4w", target="ascend:910B"),
    "distilled": distilled,
    "trained": trained,
    "stock": lambda: stock(*transformer("bert")),
    "language model for XNNPACK": language_model("xnnpack"),
    "language model for HTP": language_model(TARGET),
}
