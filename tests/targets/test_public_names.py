"""A built-in backend uses only what an outside backend can."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
KIT = ("backend", "language", "rewrites", "rules", "runtimes", "steps", "validators")
REWRITES = ("cleanup", "elementwise", "indexing", "layers", "movement", "pooling", "reductions")
PUBLIC = {"opquant", "opquant.targets.htp", *(f"opquant.{name}" for name in KIT)}
PUBLIC |= {f"opquant.rewrites.{name}" for name in REWRITES}
FILES = [*sorted(ROOT.glob("opquant/targets/*/**/*.py")), ROOT / "examples/toy_backend/toy_backend.py"]


def private_names(source, own):
    """Return the private names of opquant that `source` imports, or reads from a module, outside the package `own`."""
    nodes, modules, private = list(ast.walk(ast.parse(source))), {}, []

    def is_foreign(name):
        return name.split(".")[0] == "opquant" and not f"{name}.".startswith(f"{own}.")

    for node in nodes:
        if isinstance(node, ast.Import):
            private += [alias.name for alias in node.names if is_foreign(alias.name)]
        elif isinstance(node, ast.ImportFrom) and node.level:
            private.append("." * node.level + (node.module or ""))
        elif isinstance(node, ast.ImportFrom) and is_foreign(node.module):
            module = importlib.import_module(node.module)
            for alias in node.names:
                path = f"{node.module}.{alias.name}"
                member = importlib.import_module(path) if path in PUBLIC else getattr(module, alias.name)
                if path not in PUBLIC and not (node.module in PUBLIC and alias.name in module.__all__):
                    private.append(path)
                elif isinstance(member, ModuleType) and is_foreign(member.__name__):
                    modules[alias.asname or alias.name] = member
    for node in nodes:
        module = isinstance(node, ast.Attribute) and modules.get(getattr(node.value, "id", None))
        if module and node.attr not in module.__all__:
            private.append(f"{module.__name__}.{node.attr}")
    return private


def test_backends_use_only_public_names():
    paths = [file.relative_to(ROOT) for file in FILES]
    found = {str(path): private_names((ROOT / path).read_text("utf-8"), ".".join(path.parts[:3])) for path in paths}
    assert len(found) > 50 and {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from opquant.core.graph import value",
        "import opquant.engine",
        "from opquant.targets.htp import toolchain",
        "from opquant.runtimes import shapes",
        "from opquant.rewrites import layers; layers.aten",
        "from ...core import graph",
    ],
)
def test_a_private_name_is_found(source):
    assert len(private_names(source, "opquant.targets.arm")) == 1


@pytest.mark.parametrize("module", ["backend", "language", "runtimes"])
def test_the_page_on_backends_lists_each_name_of_the_kit(module):
    page = (ROOT / "docs/backends.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(?:[\w.]+\.)?(\w+)`", page))
    assert set(importlib.import_module(f"opquant.{module}").__all__) - listed == set()


def test_finding_a_target_imports_no_toolchain_and_no_transformers():
    script = (
        "import sys, opquant.targets as targets\n"
        "assert targets.get_target('xnnpack').language and targets.get_target('htp:SM8650').language\n"
        "assert not {'transformers', 'executorch', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
