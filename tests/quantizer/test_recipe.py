import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver

import opquant
from opquant import QuantizationError, Recipe, steps
from opquant.api.recipe import recorded_steps
from opquant.targets.ascend.flatquant import FlatQuant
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
    assert [step.name for step in result.recipe.steps if step.nodes] == ["allocate_bits", "promote"]
    result.recipe.save(tmp_path / "recipe.toml")
    again = opquant.quantize(model, data, recipe=tmp_path / "recipe.toml", progress=False)
    assert same_graph(again.module, result.module)
    assert again.recipe == result.recipe


def test_a_recipe_of_format_version_1_opens_whole():
    path, (model, data) = Path(__file__).parent / "recipe_1.toml", job()
    recipe, stored = Recipe.load(path), tomllib.loads(path.read_text())
    assert all(getattr(recipe, key) == stored[key] for key in stored.keys() - {"format_version", "steps"})
    assert not recipe.table_scales and recipe.steps[1].nodes == {"linear": "8a8w"}
    report = opquant.quantize(model, data, recipe=path, progress=False).report
    assert [step.name for step in report.steps] == ["equalize", "allocate_bits", "gptq"]
    assert [
        "'gptq' does its work" in note.reason for note in report.diagnostics if "correct_biases" in note.reason
    ] == [True]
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
        (HEAD.replace("1", "4", 1) + "novel = 1", "format_version 4.*Upgrade"),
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
    assert (recipe.format_version, recipe.scheme, recipe.spare_bits, recipe.table_scales) == (3, "16a4w", 2.0, True)
    assert [(step.name, step.parameters, step.nodes) for step in recipe.steps] == [
        ("allocate_bits", {"spare_bits": 2.0}, {"linear_1": "16a8w"}),
        ("gptq", {}, {}),
        ("correct_biases", {}, {}),
    ]


def test_a_recipe_of_format_version_3_opens_whole():
    path = Path(__file__).parent / "recipe_3.toml"
    assert str(Recipe.load(path)) == path.read_text()
    report = opquant.quantize(*job(), recipe=path, progress=False).report
    assert [step.name for step in report.steps] == [step.name for step in Recipe.load(path).steps]


@pytest.mark.parametrize(
    ("name", "parameters", "successor"),
    [
        ("center_keys", {}, steps.Absorb()),
        ("fold_scales", {}, steps.Absorb()),
        ("rotate", {}, steps.QuaRot()),
        ("equalize_gates", {}, steps.Equalize(1.0)),
        ("equalize_gates", {"share": 0.1}, steps.Equalize(0.1)),
        ("flatten", {"updates": 9, "spare_bits": 0.5}, FlatQuant(9, 0.5)),
        ("widen_weights", {}, steps.AllocateBits(0.25)),
        ("fit_bytes", {"max_bytes": 900}, steps.AllocateBits(None, 900)),
        ("weigh_ranges", {}, steps.FisherClipping()),
        ("search_ranges", {}, steps.Lapq()),
        ("correct_biases", {}, steps.Gptq()),
        ("round_weights", {"least_share": 0.1}, steps.Gptq()),
        ("refit_weights", {}, steps.Gptq(asymmetric=True)),
        ("learn_ranges", {"updates": 20}, steps.Brecq(20, 0)),
        ("refine_ranges", {"updates": 70}, steps.Brecq(0, 70)),
        ("learn_rounding", {}, steps.Brecq(200, 0, weights=True)),
    ],
)
def test_each_step_of_format_version_2_has_a_successor(name, parameters, successor):
    recipe = Recipe(format_version=2, target=TARGET, steps=[{"name": name, "parameters": parameters}])
    assert recorded_steps(recipe) == [(successor, {})]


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


def test_a_step_that_needed_a_metric_keeps_its_nodes_or_asks_for_the_metric():
    step = {"name": "promote_until", "parameters": {"share": 1.0}, "nodes": {"linear": "16a8w"}}
    assert recorded_steps(Recipe(format_version=2, target=TARGET, steps=[step])) == [
        (steps.Promote(1.0), step["nodes"])
    ]
    with pytest.raises(QuantizationError, match="pass metric="):
        recorded_steps(Recipe(format_version=2, target=TARGET, steps=[{"name": "promote_until"}]))


def test_two_old_steps_that_were_merged_run_once():
    recipe = Recipe(format_version=2, target=TARGET, steps=[{"name": "fold_scales"}, {"name": "center_keys"}])
    assert [step.name for step in recipe.steps] == ["absorb"]
