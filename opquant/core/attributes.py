"""The dotted paths under which a graph holds its tensors.

FX writes each path into the graph's Python source without escaping it. A module named `class` or `6"` breaks that
source, and a path from a file could add code to it.
"""

import functools
import keyword
import re
import unicodedata
from collections.abc import Iterable

from torch import nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

_BREAKS_A_LITERAL = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')


def require_plain(paths: Iterable[str]) -> None:
    """Raise `ValueError` unless each path is safe in FX's source and names only its own tensor.

    A path may not shadow an attribute of the module, nor lie inside another path.
    """
    known = set(paths)
    for path in known:
        parts = path.split(".")
        is_inside_another = any(".".join(parts[:depth]) in known for depth in range(1, len(parts)))
        if is_inside_another or not all(_is_plain(part, depth) for depth, part in enumerate(parts)):
            raise ValueError(f"{path!r} is no name for a graph's tensor")


def make_plain(program: ExportedProgram) -> None:
    """Rename, in place, those tensors of `program` whose paths FX cannot write. Its nodes keep the modules' names."""
    specs = [*program.graph_signature.input_specs, *program.graph_signature.output_specs]
    paths = [*program.state_dict, *program.constants]
    taken = {part for path in paths for part in path.split(".")}

    @functools.cache
    def plain(part: str, depth: int) -> str:
        if _is_plain(part, depth):
            return part
        name = re.sub(r"\W", "_", part, flags=re.ASCII) + "_"
        while name in taken or not _is_plain(name, depth):
            name += "_"
        taken.add(name)
        return name

    renamed = {path: ".".join(plain(part, depth) for depth, part in enumerate(path.split("."))) for path in paths}
    for spec in specs:
        spec.target = renamed.get(spec.target or "", spec.target)
    for table in (program.state_dict, program.constants):
        for path in [path for path in table if renamed[path] != path]:
            table[renamed[path]] = table.pop(path)


def _is_plain(part: str, depth: int) -> bool:
    """Tell whether FX can write this component of a path as it is. `depth` is its position in the path."""
    if part in _reserved(is_root=depth == 0):
        return False
    if part.isidentifier():  # FX writes `self.part`, and Python normalizes that name
        return not keyword.iskeyword(part) and unicodedata.normalize("NFKC", part) == part
    return bool(part) and not _BREAKS_A_LITERAL.search(part)  # FX writes `getattr(self, "part")`


@functools.cache
def _reserved(is_root: bool) -> frozenset[str]:
    return frozenset(dir(GraphModule(nn.Module(), Graph()) if is_root else nn.Module()))
