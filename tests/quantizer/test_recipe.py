from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver

import opquant
from opquant import QuantizationError, Recipe
from tests.helpers import TARGET, aten, batches, decibels, quantized, same_graph, seq

HEAD = f'format_version = 1\ntarget = "{TARGET}"\n'


def job():
    torch.manual_seed(0)
    layers = (nn.LayerNorm(16), nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 4), nn.Tanh())
    return seq(*layers), batches((32, 16), count=6)


@pytest.mark.parametrize("with_metric", [False, True])
def test_a_saved_recipe_makes_the_same_model(with_metric, tmp_path):
    model, data = job()
    settings = (
        {"metric": lambda module: min(decibels(model, module, data[0]), 99), "tolerance": 1} if with_metric else {}
    )
    overrides = {nn.LayerNorm: "16a8w", aten.tanh.default: None, "5": "8a8w"}
    result = quantized(
        model, data, "8a4w", promote=0.6, seed=3, overrides=overrides, observer=opquant.Percentile(99.9), **settings
    )
    promoting = "promote_until" if with_metric else "promote"
    assert [step.name for step in result.recipe.steps if step.nodes] == ["widen_weights", promoting]
    result.recipe.save(tmp_path / "recipe.toml")
    again = opquant.quantize(model, data, recipe=tmp_path / "recipe.toml", progress=False)
    assert same_graph(again.module, result.module)
    assert again.recipe == result.recipe


def test_a_recipe_of_format_version_1_opens_whole():
    path, (model, data) = Path(__file__).parent / "recipe_1.toml", job()
    assert str(Recipe.load(path)) == path.read_text()
    report = opquant.quantize(model, data, recipe=path, progress=False).report
    assert [op.formats.get("output") for op in report.ops][::6] == ["uint16", None]


@given(st.dictionaries(st.text(), st.text()), st.floats(0, 1))
def test_any_names_survive_the_file(tmp_path_factory, modules, promote):
    recipe, path = (
        Recipe(format_version=1, target=TARGET, modules=modules, promote=promote),
        tmp_path_factory.getbasetemp() / "r.toml",
    )
    recipe.save(path)
    assert Recipe.load(path) == recipe


def test_a_file_from_notepad_reads_the_same(tmp_path):
    (tmp_path / "r.toml").write_bytes(
        f'{HEAD}promote = 1\n[modules]\n"é.*" = "float"\n'.replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert Recipe.load(tmp_path / "r.toml") == Recipe(
        format_version=1, target=TARGET, promote=1.0, modules={"é.*": "float"}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + 'shceme = "8a8w"', "'shceme' is unknown. Did you mean 'scheme'"),
        (HEAD + 'promote = "0.1"', "'promote' has '0.1'.*number"),
        (HEAD + 'effort = "hgih"', "'effort' cannot be 'hgih'. Did you mean 'high'"),
        (HEAD + '[modules]\nhead.fc = "16a8w"', "'modules.head'.*in quotes"),
        (HEAD + '[[steps]]\nname = "equalise"', "Did you mean 'equalize'"),
        (HEAD + '[[steps]]\nname = "promote"\nnode = {}', "Did you mean 'nodes'"),
        (HEAD + '[[steps]]\nname = "promote"\nnodes = {linaer = "16a8w"}', "'linaer'.*Did you mean 'linear'"),
        (HEAD + '[ops]\n"aten.gleu" = "float"', "no operator. Did you mean 'aten.g"),
        (HEAD + 'scheme = "8a8"', "Did you mean '8a8w'"),
        (HEAD + "scheme = 8a8w", "not TOML.*line 3"),
        (HEAD.replace("1", "3", 1) + "novel = 1", "format_version 3.*Upgrade"),
        (HEAD.replace("1", '"1"', 1), "'format_version' has '1': input should be 1"),
        ("", "'format_version' is missing"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(QuantizationError, match=message):
        opquant.quantize(*job(), recipe=tmp_path / "r.toml", progress=False)


def test_what_a_recipe_cannot_hold_or_already_says():
    model, data = job()
    recipe = quantized(model, data, observer=MinMaxObserver, effort="low").recipe
    with pytest.raises(QuantizationError, match="Pass it as observer="):
        opquant.quantize(model, data, recipe=recipe)
    with pytest.raises(QuantizationError, match="differ in scheme"):
        opquant.check(model, data[0], recipe=Recipe(format_version=1, target=TARGET, scheme="16a8w"), scheme="8a8w")
    with pytest.raises(QuantizationError, match="differ in scheme"):
        opquant.quantize(model, data, recipe=recipe, scheme="16a8w", observer=MinMaxObserver)


def test_a_recipe_of_format_version_2_opens_whole():
    path = Path(__file__).parent / "recipe_2.toml"
    recipe = Recipe.load(path)
    assert str(recipe) == path.read_text()
    assert [step.parameters for step in recipe.steps] == [{"spare_bits": 2.0}, {"least_share": 0.1}, {}]


@pytest.mark.parametrize(
    ("settings", "step", "least"),
    [
        ("", 'name = "promote"\nparameters = {share = 1.0}', 42),
        ("promote = 1.0", 'name = "promote"', 42),
        ('scheme = "8a4w"', 'name = "widen_weights"\nparameters = {spare_bits = 4}', 28),
        ('scheme = "8a4w"\nspare_bits = 4', 'name = "widen_weights"', 28),
        ('scheme = "8a4w"\nmax_bytes = 2000', 'name = "fit_bytes"', 28),
    ],
)
def test_a_step_without_nodes_chooses_its_own(settings, step, least, tmp_path):
    model, data = seq(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)), batches((32, 16), count=5)
    (path := tmp_path / "r.toml").write_text(f'format_version = 2\ntarget = "{TARGET}"\n{settings}\n[[steps]]\n{step}')
    result = opquant.quantize(model, data, recipe=path, progress=False)
    assert result.recipe.steps[0].nodes and decibels(model, result.module, data[0]) > least


def test_a_step_that_needs_a_metric_asks_for_it():
    recipe = Recipe(format_version=2, target=TARGET, steps=[{"name": "promote_until"}])
    with pytest.raises(QuantizationError, match="pass metric="):
        opquant.quantize(*job(), recipe=recipe, progress=False)
