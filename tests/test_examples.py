import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

ROOT = Path(__file__).parent.parent


def run(*arguments, **settings):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.long
def test_export_script_from_an_installed_wheel(tmp_path):
    run("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    assert (site / "opquant/py.typed").exists()
    script = (
        f"import opquant, runpy; print(opquant.__file__); runpy.run_path({str(ROOT / 'examples/export_script.py')!r})"
    )
    output = run("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert output.startswith(str(site))
    assert float(re.search(r"CPU ops: 0; .*: (.*)", output)[1]) < 0.02
    assert (tmp_path / "out/model.pte").stat().st_size > 1000


def test_custom_rule():
    output = run(ROOT / "examples/custom_rule.py")
    assert "Swish takes 8-bit activations only" in output
    assert float(output.split()[-1]) < 0.05


@pytest.mark.long
def test_demo_on_a_folder_of_photos(tmp_path):
    from skimage import data

    photos = tmp_path / "my photos"
    photos.mkdir()
    Image.fromarray(data.chelsea()).save(photos / "a cat.JPG")
    Image.fromarray(data.coffee()).convert("RGBA").save(photos / "coffee.png")
    Image.fromarray(data.camera()).save(photos / "grey.png")
    (photos / "broken.jpg").write_text("no photo")
    output = run(ROOT / "examples/demo.py", photos, "--output", tmp_path / "model.pte")
    assert "Skipping" in output
    assert "1 delegate, 0 CPU ops" in output
    assert len(re.findall(r"(?:tabby|cat) \d+%", output.splitlines()[-1])) == 3


@pytest.mark.long
def test_detector_takes_bytes_and_keeps_its_scores(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 4, "num_labels": 3}
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    detr = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **sizes, **layers))
    example = runpy.run_path(str(ROOT / "examples/detector.py"))
    model, frames = example["Detector"](detr), example["frames"](32)[:5]
    rows = example["ship"](model, frames, tmp_path / "detector.pte")
    torch.testing.assert_close(rows[:, 4:], model(frames[0])[0, :, 4:], rtol=0, atol=0.01)
