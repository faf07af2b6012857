import errno
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import opquant
from opquant import QuantizationError, Recipe, steps
from opquant.analysis import metrics
from opquant.core.progress import Progress
from opquant.engine.budget import Budget
from opquant.engine.runner import Runner
from tests.helpers import TARGET, Net, batches, decibels, export, quantized, same_graph, seq, simulation_for


@steps.register
@dataclass(frozen=True)
class ClipInput(steps.Step):
    name = "clip_input"
    limit: float = 4.0

    def apply(self, bench):
        bench.choose({"input_1": (-self.limit, self.limit)})
        return "clipped"


@dataclass(frozen=True)
class ZeroALayer(steps.Step):
    name, invalidates = "zero", steps.Invalidates.STATISTICS

    def apply(self, bench):
        layer = next(iter(bench.layers.values()))
        bench.replace_constant(layer.node, "weight", torch.zeros(layer.shape))
        return "zeroed"


def tuner_for(model, data, target=TARGET, scheme="8a8w"):
    return opquant.Tuner(export(model, data[0]), opquant.OpQuantizer(target, scheme), data, progress=False)


def test_a_step_from_outside_runs_from_a_recipe_with_its_parameters(tmp_path):
    model, data = seq(nn.Linear(8, 8)), batches((64, 8), count=5)
    model[0].weight.data[:, 0] = 0
    for (x,) in data:
        x[:, 0] *= 100
    text = f'format_version = 2\ntarget = "{TARGET}"\n[[steps]]\nname = "clip_input"\nparameters = {{limit = 3.5}}\n'
    (file := tmp_path / "recipe.toml").write_text(text)
    result = opquant.quantize(model, data, recipe=file, progress=False)
    assert result.encodings["input_1"].bounds == pytest.approx((-3.5, 3.5), abs=0.03)
    result.recipe.save(file)
    assert Recipe.load(file).steps[0].parameters == {"limit": 3.5}
    for old, new, message in [("limit", "limt", "Did you mean 'limit'"), ("clip_input", "clip", "import that first")]:
        file.write_text(text.replace(old, new))
        with pytest.raises(QuantizationError, match=message):
            Recipe.load(file)


@pytest.mark.parametrize("outputs", [1, 64])
def test_a_step_that_changes_the_function_is_dropped(outputs):
    model, data = (
        seq(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, outputs)),
        batches((8, 16), count=10),
    )
    result = tuner_for(model, data).run(ZeroALayer())
    assert not result.kept and result.gain < -10


def test_running_out_of_memory_is_not_swallowed(monkeypatch):
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("no room for the backward pass")

    tuner = tuner_for(seq(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 8)), batches((64, 8), count=5))
    monkeypatch.setattr(torch.autograd, "backward", full)
    with pytest.raises(torch.OutOfMemoryError):
        tuner.run(steps.FisherClipping())


@pytest.mark.parametrize("target", [TARGET, "xnnpack", "ascend:910B"])
@pytest.mark.parametrize("additive", [False, True])
def test_padding_is_found_behind_fused_attention(target, additive):
    keep = (torch.arange(6) < torch.tensor([[4], [6]]))[:, None, None]
    mask = torch.where(keep, 0, -1e9) if additive else keep
    model = Net(
        lambda s, x, m: functional.scaled_dot_product_attention(*s.qkv(x).chunk(3, -1), m), qkv=nn.Linear(16, 48)
    )
    data = [(x, mask) for (x,) in batches((2, 2, 6, 16), count=5)]
    assert torch.equal(tuner_for(model, data, target)._runner.simulation.context.fit[0].padding, ~keep[:, 0, 0])


def test_a_returned_cache_does_not_outvote_the_logits():
    def body(s, x, old):
        keys = torch.cat([old, s.key(x)], 1)
        return s.head(functional.scaled_dot_product_attention(x, keys, keys)), keys, keys[:, -1:]

    model = Net(body, key=nn.Linear(8, 8), head=nn.Linear(8, 8))
    sim = simulation_for(model, batches((2, 3, 8), (2, 5, 8)))
    logits, *state = (term.weight for term in sim.objective.terms if term.output < len(sim.outputs))
    assert sum(state) < logits / 5


def deep():
    layers = [layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    return seq(*layers), batches((1, 24, 32), count=40)


@pytest.mark.parametrize("budget", [Budget(weights=2**13, backward=1), Budget(free_work=2e4, rows=96)])
@torch.no_grad()
def test_loading_block_by_block_and_packing_samples_change_little(budget):
    def gain(**setup):
        runner = Runner(simulation_for(model, data, "8a4w", **setup))
        runner.run(steps.FisherClipping()), runner.run(steps.Gptq())
        return metrics.decibels(runner.loss), runner.simulation

    model, data = deep()
    (usual, _), (limited, sim) = gain(), gain(budget=budget)
    assert len(sim.executor.cuts) > 2 or sim.context.fit[0].count == 4
    assert limited == pytest.approx(usual, abs=0.5)


class Killed(BaseException):
    pass


def test_a_killed_run_goes_on_from_its_last_block_and_gives_the_same_model(tmp_path, monkeypatch):
    from opquant.algorithms.gptq import _Rounding

    (model, data), calls, rounded = deep(), [], _Rounding.rounded
    settings = {"scheme": "8a4w", "spare_bits": 1.5, "promote": 0.2}
    data = data[:10]
    whole = quantized(model, data, **settings)

    def counted(self, job):
        calls.append(job)
        if len(calls) == 3:
            raise Killed
        return rounded(self, job)

    monkeypatch.setattr(_Rounding, "rounded", counted)
    with pytest.raises(Killed):
        quantized(model, data, work_dir=tmp_path, **settings)
    resumed = quantized(model, data[::-1], work_dir=tmp_path, **settings)
    assert len(calls) == 3 + 2
    assert same_graph(whole.module, resumed.module) and whole.recipe == resumed.recipe
    assert list(whole.module.state_dict()) == list(resumed.module.state_dict())
    assert same_graph(whole.module, quantized(model, data, work_dir=tmp_path, **settings).module)
    assert len(calls) == 5


def test_a_folder_from_another_run_is_noticed(tmp_path):
    model, data = seq(nn.Linear(8, 8)), batches((8, 8), count=5)
    quantized(model, data, work_dir=tmp_path)
    others = {"model": (seq(nn.Linear(8, 8)), data), "data": (model, data[1:]), "settings": (model, data, "16a8w")}
    for what, arguments in others.items():
        with pytest.raises(QuantizationError, match=f"differs in its {what}\\."):
            quantized(*arguments, work_dir=tmp_path)
    (file := next(tmp_path.glob("00-*.safetensors"))).write_bytes(file.read_bytes()[:-9])
    with pytest.raises(QuantizationError, match=f"{file.name} is damaged"):
        quantized(model, data, work_dir=tmp_path)


def test_a_folder_from_other_code_is_noticed(tmp_path, monkeypatch):
    model, data = seq(nn.Linear(8, 8), nn.ReLU()), batches((8, 8), count=2)

    def run(source):
        exec(source, own := {"__name__": "script", "unary": opquant.rules.unary})
        rule = opquant.rules.OpQuantRule([torch.ops.aten.relu.default], "Relu", own["annotate"])
        quantized(model, data, work_dir=tmp_path, effort="low", rules=[rule])

    script = "LIMIT = 1\ndef helper(): return LIMIT\ndef annotate(node): return helper() and unary(node)"
    run(script)
    run(f"# Only a comment and another function are new.\ndef other(): pass\n{script}")
    with pytest.raises(QuantizationError, match="differs in its code of your own"):
        run(script.replace("= 1", "= 2"))
    version = importlib.metadata.version
    with monkeypatch.context() as patch, pytest.raises(QuantizationError, match="differs in its version of torchao"):
        patch.setattr(importlib.metadata, "version", lambda name: "0" if name == "torchao" else version(name))
        run(script)
    monkeypatch.setattr("opquant.api.identity.__file__", str(tmp_path / "edited" / "api" / "identity.py"))
    with pytest.raises(QuantizationError, match="differs in its source of opquant"):
        run(script)


def test_a_full_disk_under_a_work_folder_is_explained_and_loses_no_work(tmp_path, monkeypatch):
    model, data, write = seq(nn.Linear(8, 8)), batches((8, 8), count=5), Path.write_bytes

    def full(self, contents):
        if self.name.startswith("01-"):
            raise OSError(errno.ENOSPC, "full")
        return write(self, contents)

    with monkeypatch.context() as patch, pytest.raises(QuantizationError, match=r"work_dir=.*No space left.*goes on"):
        patch.setattr(Path, "write_bytes", full)
        quantized(model, data, work_dir=tmp_path)
    assert list(tmp_path.glob("00-*")) and not list(tmp_path.glob(".*"))
    assert same_graph(quantized(model, data, work_dir=tmp_path).module, quantized(model, data).module)


def test_a_log_gets_few_plain_lines_with_the_step_and_the_time_left(capsys, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr("opquant.core.progress.time.monotonic", lambda: next(clock))
    with Progress(True) as progress:
        progress.expect(2)
        for name in ("first", "second"):
            progress.stage(name, 1)
            list(progress.track(range(50)))
    lines = capsys.readouterr().err.splitlines()
    assert 4 <= len(lines) <= 6 and all(line.isprintable() for line in lines)
    assert "second" in lines[-1] and "left" in lines[-1]


def test_a_norm_over_two_axes_is_left_out_of_the_folding():
    model, data = seq(nn.Linear(8, 8), nn.LayerNorm((4, 8)), nn.Linear(8, 8)), batches((16, 4, 8), count=5)
    assert decibels(model, quantized(model, data, target="xnnpack").module, data[0]) > 25


def test_a_work_folder_tells_two_objectives_of_one_source_apart(tmp_path):
    def on(columns):
        return lambda wanted, got: (wanted[:, columns] - got[:, columns]).square().mean()

    model, data = seq(nn.Linear(16, 8)), batches((16, 16), count=5)
    for _ in range(2):
        quantized(model, data, objective=on(slice(1)), work_dir=tmp_path, effort="low")
    with pytest.raises(QuantizationError, match="settings"):
        quantized(model, data, objective=on(slice(1, None)), work_dir=tmp_path, effort="low")
