import codecs
import json
import re

import numpy
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

import opquant
from opquant.cli import main, pretrained, samples
from opquant.targets.xnnpack.lowering import XnnpackProgram
from tests.helpers import decibels

WORDS = ["a", "good", "bad", "film", "größer"]
LINES = ["a good film", "a bad film", "größer", "bad bad good", "film", "good a"]
ALL = samples.Sampling(128, 1, None, 0)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    small = {"input_size": (3, 32, 32), "mean": (0.2, 0.4, 0.6), "std": (0.5, 0.5, 0.25), "crop_pct": 1.0}
    save_for_hf(timm.create_model("test_resnet", pretrained_cfg_overlay=small), home / "timm", safe_serialization=True)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=10, max_position_embeddings=16, initializer_range=0.3, **sizes)
    transformers.BertForTokenClassification(config).save_pretrained(home / "bert")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, strip_accents=False).save_pretrained(home / "bert")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=10)
    transformers.ResNetForImageClassification(config).save_pretrained(home / "resnet")
    keeping_proportions = transformers.BitImageProcessor(size={"shortest_edge": 24}, do_center_crop=False)
    keeping_proportions.save_pretrained(home / "resnet")
    (home / "photos/cats").mkdir(parents=True)
    for index in range(6):
        photo(index, (40 + 8 * index, 40)).save(home / "photos/cats" / f"{index}.png")
    (home / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    return home


@pytest.fixture
def run(home, capsys, monkeypatch):
    monkeypatch.chdir(home)
    return lambda line: (main(line.split()), *capsys.readouterr())


def photo(seed, size=(40, 32)):
    return Image.fromarray(numpy.random.default_rng(seed).integers(0, 256, (4, 4, 3), "uint8")).resize(size)


@pytest.mark.long
def test_from_a_timm_folder_and_photos_to_a_saved_result_and_a_program(home, run):
    status, out, _ = run("quantize timm photos --target xnnpack --effort low --batch-size 2 -o saved --json")
    assert (
        status == 0 and json.loads(out)["run"] | {"model": "timm", "samples": 6, "batches": 3} == json.loads(out)["run"]
    )
    status, out, _ = run("lower saved -o timm.pte --report timm.json")
    assert status == 0 and "Wrote timm.pte" in out and (home / "timm.pte").read_bytes()[4:6] == b"ET"
    assert opquant.Report.load("timm.json").program.verified
    status, _, err = run("lower saved -o timm.onnx photos")
    assert status == 2 and "--model" in err and "'timm'" in err
    assert run("lower saved -o timm.onnx photos --model timm")[0] == 0
    written = [*(home / "saved").iterdir(), *home.glob("timm.*")]
    assert not any(str(home).encode() in file.read_bytes() for file in written)
    assert onnxruntime.InferenceSession("timm.onnx").get_inputs()[0].shape[1:] == [3, 32, 32]
    alone, by_name, given = (
        json.loads(run(f"diagnose {each} --json")[1])
        for each in ("saved", "saved photos --model timm", "./timm saved photos")
    )
    assert alone["input_is_made_up"] and "input_is_made_up" not in by_name
    assert alone["layers"] and [each["node"] for each in by_name["layers"]] == [
        each["node"] for each in given["layers"]
    ]


def test_a_transformer_takes_lines_and_its_graph_opens_with_no_import(home, run):
    assert run("quantize bert lines.txt --target xnnpack --scheme 8a8w_dynamic --length 8 -o bert.pt2")[0] == 0
    tokens = transformers.AutoTokenizer.from_pretrained("bert")(
        "good film", padding="max_length", max_length=8, return_tensors="pt"
    )
    model, graph = (
        transformers.AutoModelForTokenClassification.from_pretrained("bert"),
        torch.export.load("bert.pt2").module(),
    )
    assert type(graph(**tokens)) is dict
    assert decibels(lambda: model(**tokens).logits, lambda: graph(**tokens)["logits"], ()) > 25


def test_photos_of_different_proportions_make_one_shape(home, run):
    status, out, _ = run("quantize resnet photos --target xnnpack --effort low -o resnet.pte")
    assert (
        status == 0
        and "6 samples" in out
        and re.search(r"takes pixel_values float32\[1, 3, 24, \d+\], and returns logits", out)
    )
    assert run("check resnet --target htp:SM8650")[0] == 0


def test_the_preprocessing_is_the_model_s_own(home, tmp_path):
    Image.new("RGB", (50, 40), (51, 102, 255)).save(tmp_path / "plain.png")
    (batch,) = samples.batches_of(tmp_path, pretrained.load(str(home / "timm")), ALL)
    expected = torch.tensor([0.0, 0.0, 1.6]).view(1, 3, 1, 1).expand(1, 3, 32, 32)
    torch.testing.assert_close(batch.tensors(), [expected])


def turned(image, path):
    (exif := Image.Exif())[0x0112] = 6
    image.rotate(90, expand=True).save(path / "a.png", exif=exif)


def beside_litter(image, path):
    image.save(path / "a.PNG")
    (path / ".ipynb_checkpoints").mkdir()
    photo(9).save(path / ".ipynb_checkpoints/b.png")
    for name in ("._a.png", "notes.txt", "cut.jpg"):
        (path / name).write_bytes(b"\xff\xd8\xff")


@pytest.mark.parametrize(
    "save",
    [
        turned,
        beside_litter,
        lambda image, path: image.convert("RGBA").save(path / "a.png"),
        lambda image, path: image.convert("L").save(path / "a.bmp"),
        lambda image, path: Image.fromarray(numpy.array(image.convert("L"), "uint16") * 257).save(path / "a.png"),
    ],
)
def test_an_image_reads_the_same_however_it_was_saved(home, tmp_path, save):
    image, model = photo(0).convert("L").convert("RGB"), pretrained.load(str(home / "timm"))
    save(image, tmp_path)
    (batch,) = samples.batches_of(tmp_path, model, ALL)
    torch.testing.assert_close(batch.kwargs, model.from_image(image), rtol=0, atol=0)


def test_text_reads_the_same_from_windows_and_a_long_line_is_cut_up(home, tmp_path):
    model, path = pretrained.load(str(home / "bert")), tmp_path / "text.txt"
    path.write_bytes(codecs.BOM_UTF8 + " \r\n\r\n".join(LINES).encode())
    torch.testing.assert_close(*(samples.batches_of(each, model, ALL) for each in (path, home / "lines.txt")))
    path.write_text("good " * 14 * 3)
    assert [int(each.kwargs["attention_mask"].sum()) for each in samples.batches_of(path, model, ALL)] == [16] * 3


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_text_in_another_encoding_is_refused(run, tmp_path, encoding):
    (tmp_path / "text.txt").write_bytes("größer".encode(encoding) if "le" not in encoding else "film".encode(encoding))
    status, _, err = run(f"quantize bert {tmp_path}/text.txt --target xnnpack -o q.pte")
    assert status == 2 and "Save it as UTF-8" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("timm lines.txt", "takes a folder of images"),
        ("bert photos", "takes a text file"),
        ("timm bert", "no readable image"),
        ("timm absent", "no file or folder"),
        ("photos photos", "no config.json"),
        ("timm photos --batch-size 7", "holds 6 samples"),
        ("timm photos --samples 0", "--samples"),
        ("bert lines.txt --length 17", "3 to 16 tokens"),
        ("timm photos -o q.onnx", "one program"),
    ],
)
def test_mistakes(run, line, message):
    status, _, err = run(f"quantize {line} --target xnnpack -o q.pte")
    assert status == 2 and message in err


def test_missing_weights_and_a_missing_tokenizer_are_refused(home, run, tmp_path):
    transformers.AutoModel.from_pretrained(home / "bert").save_pretrained(tmp_path)
    assert "okenizer" in run(f"quantize {tmp_path} lines.txt --target xnnpack -o q.pte")[2]
    (tmp_path / "config.json").write_text((home / "bert/config.json").read_text())
    assert "would be random" in run(f"quantize {tmp_path} lines.txt --target xnnpack -o q.pte")[2]


def test_strict_tells_the_outcomes_apart_and_still_writes_the_file(tmp_path, run, monkeypatch):
    torch.manual_seed(0)
    torch.export.save(torch.export.export(torch.nn.Linear(8, 8).eval(), (torch.ones(4, 8),)), tmp_path / "m.pt2")
    data = torch.randn(40, 8)
    for name, tensor in {"good": data, "few": data[:4]}.items():
        torch.save(tensor, tmp_path / f"{name}.pt")
    loud = torch.nn.Linear(8, 8).eval()
    loud.weight.data[:, 0] = 0
    torch.export.save(torch.export.export(loud, (data[:4],)), tmp_path / "loud.pt2")
    torch.save(data * torch.tensor([1e4, *[1] * 7]), tmp_path / "loud.pt")

    def status(model, data, *more):
        (tmp_path / "q.pte").unlink(missing_ok=True)
        line = f"quantize {tmp_path}/{model}.pt2 {tmp_path}/{data}.pt --target xnnpack --effort low -o {tmp_path}/q.pte"
        outcome = run(" ".join([line, *more]))[0]
        assert (tmp_path / "q.pte").exists()
        return outcome

    assert (status("m", "good", "--strict"), status("loud", "loud")) == (0, 0)
    assert (status("loud", "loud", "--strict"), status("m", "few", "--strict")) == (3, 5)
    monkeypatch.setattr(XnnpackProgram, "trial", lambda self, calls: [torch.full((4, 8), 99.0)] * len(calls))
    assert status("m", "good", "--strict") == 4


def test_pairs_are_never_taken_for_one_text(home, run, tmp_path):
    (path := tmp_path / "pairs.txt").write_text("a film\tgood\n")
    assert "--pairs" in run(f"quantize bert {path} --target xnnpack -o q.pte")[2]
    (batch,) = samples.batches_of(path, pretrained.load(str(home / "bert")), ALL._replace(length=7, pairs=True))
    assert batch.kwargs["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 0]]


def test_a_table_gives_the_batches_of_its_text_column(home, run, tmp_path):
    model, path = pretrained.load(str(home / "bert")), tmp_path / "table.csv"
    path.write_text(
        "title,text,label\n" + "".join(f'bad film {n},"{line}",1\n' for n, line in enumerate(LINES)), "utf-8"
    )
    found = samples.batches_of(path, model, ALL._replace(columns=("text",)))
    torch.testing.assert_close(found, samples.batches_of(home / "lines.txt", model, ALL))
    status, _, err = run(f"quantize bert {path} --target xnnpack -o q.pte")
    assert status == 2 and "1 'title'" in err and "--column" in err
    for command in (f"quantize bert {path}", f"llm bert {path}"):
        assert "no column 'txt'" in run(f"{command} --column txt --target xnnpack -o q.pte")[2]
    assert "--column is for a table" in run("quantize timm photos --column 1 --target xnnpack -o q.pte")[2]


def test_arrays_get_the_types_that_a_named_model_takes(home, run, tmp_path):
    numpy.save(tmp_path / "ids.npy", numpy.full((1, 4), 7, "uint16"))
    (batch,) = samples.batches_of(tmp_path / "ids.npy", pretrained.load(str(home / "bert")), ALL)
    torch.testing.assert_close(batch.kwargs, {"input_ids": torch.full((1, 4), 7)})
    numpy.save(tmp_path / "pixels.npy", numpy.full((1, 3, 32, 32), 200, "uint8"))
    assert "still need scaling" in run(f"quantize timm {tmp_path}/pixels.npy --target xnnpack -o q.pte")[2]


def test_a_misnamed_tensor_is_not_dropped(run, tmp_path):
    numpy.savez(tmp_path / "data.npz", input_ids=numpy.ones((4, 8), int), mask=numpy.ones((4, 8), int))
    assert "no input 'mask'" in run(f"quantize bert {tmp_path}/data.npz --target xnnpack -o q.pte")[2]


@pytest.mark.parametrize(("model", "message"), [("timm", "no causal language model"), ("bert", "would be random")])
def test_llm_refuses_another_kind_of_model(run, tmp_path, model, message):
    (tmp_path / "text.txt").write_text("good film " * 100)
    status, _, err = run(f"llm {model} {tmp_path}/text.txt --target xnnpack -o q.pte")
    assert status == 2 and message in err
