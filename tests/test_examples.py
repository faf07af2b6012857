import os
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parent.parent


def run(*arguments, **settings):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
