"""Opening a result imports nothing, runs none of its text and opens no file outside it."""

import collections
import enum
import json
import shutil
import sys
from importlib.metadata import EntryPoint

import pytest
import torch
from torch.utils import _pytree as pytree

import opquant
from opquant import QuantizationError, QuantizationWarning
from opquant.api.result import samples_of
from opquant.cli import main
from opquant.export import folder as folders
from opquant.export import nestings
from tests.export import stored

LEAF = {"type": None, "context": None, "children_spec": []}


class Side(enum.Enum):
    LEFT = 1


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Writes the stored result after an edit to its document. The module `bystander` must stay unimported."""
    (tmp_path / "bystander.py").write_text("import enum\nKind = enum.Enum('Kind', 'A')\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def write(edit):
        document, tensors = folders.read(stored.FOLDER)
        edit(document)
        folders.write("result", document, tensors)
        return "result"

    yield write
    assert sys.modules.pop("bystander", None) is None


def factory(module, name):
    context = {"default_factory_module": module, "default_factory_name": name, "dict_context": ["y"]}
    return {"type": "collections.defaultdict", "context": context, "children_spec": [LEAF]}


def keyed_by(name):
    context = json.dumps([{"__enum__": True, "fqn": name, "name": "A"}])
    return {"type": "builtins.dict", "context": context, "children_spec": [LEAF]}


@pytest.mark.parametrize(
    "tree",
    [
        factory("bystander", "Kind"),
        factory("builtins", "print"),
        keyed_by("bystander:Kind"),
        keyed_by("os:environ"),
        {"type": "builtins.list", "context": "null", "children_spec": [keyed_by("bystander:Kind")]},
        {"type": "collections.namedtuple", "context": "bystander.Kind", "children_spec": [LEAF]},
    ],
)
def test_a_nesting_that_names_a_module_becomes_plain(edited, tree):
    def naming(*forms):
        text = json.dumps([1, tree])
        return lambda document: document["converted"]["signature"]["outputs"].update(dict.fromkeys(forms, text))

    with pytest.warns(QuantizationWarning, match="plain dicts and tuples"):
        result = opquant.load(edited(naming("exact")))
    assert isinstance(result.module(*stored.batches()[0]), torch.Tensor)
    with pytest.raises(QuantizationError, match="no result that opquant wrote"):
        opquant.load(edited(naming("exact", "plain")))


def test_classes_that_are_here_already_are_kept():
    spec = pytree.tree_structure([collections.defaultdict(list, a=0), {Side.LEFT: 0}])
    assert nestings.from_json(nestings.to_json(spec), warns=False) == spec
    own = pytree.tree_structure(collections.defaultdict(lambda: 0, a=0))
    assert nestings.from_json(nestings.to_json(own), warns=False).unflatten([1]) == {"a": 1}


def first(document, op):
    return next(node for node in document["converted"]["nodes"] if node["op"] == op)


def held_as(path):
    def edit(document):
        node, attributes = first(document, "get_attr"), document["converted"]["attributes"]
        attributes[path], node["target"] = attributes.pop(node["target"]), path

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (held_as('a", __import__("bystander") and "b'), "no name for a graph's tensor"),
        (held_as("recompile.__func__.x"), "no name for a graph's tensor"),
        (lambda d: d["converted"]["signature"].update(positional="__import__('bystander')"), "no result"),
        (lambda d: d["converted"].update(conditions=["__import__('bystander')"]), "no condition"),
        (lambda d: first(d, "call_function").update(target="torch.ops.import_module", args=["bystander"]), "unknown"),
        (lambda d: first(d, "call_function").update(target="torch.ops.aten.from_file.default"), "no other file"),
        (lambda d: first(d, "call_function").update(args=[{"torch": "onnx"}]), "no argument"),
    ],
)
def test_names_in_a_file_are_only_names(edited, edit, message):
    with pytest.raises(QuantizationError, match=message):
        opquant.load(edited(edit))


def test_an_entry_point_is_not_loaded_unasked(edited, monkeypatch):
    point = EntryPoint("dsp", "bystander:TARGET", "opquant.targets")
    monkeypatch.setattr("opquant.targets.entry_points", lambda group: [point])
    with pytest.raises(QuantizationError, match="--import bystander"):
        opquant.load(edited(lambda document: document["recipe"].update(target="dsp")))


@pytest.mark.parametrize("line", ["lower result lines.txt -o m.pte", "diagnose result lines.txt"])
def test_the_model_that_a_report_names_is_not_loaded(edited, tmp_path, monkeypatch, capsys, line):
    monkeypatch.setattr("opquant.cli.sources.float_model", lambda *args, **kwargs: pytest.fail("It was loaded."))
    (tmp_path / "lines.txt").write_text("a line")
    edited(lambda document: document["report"]["run"].update(model=str(tmp_path / "model.pt2")))
    assert opquant.load("result").report.run.model == "model.pt2"
    assert main(line.split()) == 2 and "--model" in capsys.readouterr().err


def test_links_are_followed_only_if_all_lead_to_one_folder(tmp_path):
    for file in stored.FOLDER.iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert samples_of(opquant.load(tmp_path)).example_is_made_up
    (tmp_path / folders.MANIFEST).unlink()
    shutil.copy(stored.FOLDER / folders.MANIFEST, tmp_path)
    with pytest.raises(QuantizationError, match="leads out of the saved result"):
        opquant.load(tmp_path)
