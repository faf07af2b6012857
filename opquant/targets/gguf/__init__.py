"""GGUF files, as llama.cpp runs them. Only weights are quantized: llama.cpp rounds the activations by itself."""

from opquant.backend import Target
from opquant.rewrites import PLAIN_LAYERS
from opquant.rules import Registry, by_name, embedding, weighted
from opquant.runtimes import FLOAT32_CPU
from opquant.targets.gguf import blocks
from opquant.targets.gguf.language import GgufLanguage
from opquant.targets.gguf.lowering import GgufLowering
from opquant.validators import Table

_RULES = by_name(
    {
        "MUL_MAT": (weighted, "linear.default"),
        "GET_ROWS": (lambda node: embedding(node).with_table_as_weight(), "embedding.default"),
    }
)


def target() -> Target:
    """Return the target for GGUF."""
    return Target(
        name="gguf",
        schemes=blocks.SCHEMES,
        rules=Registry(_RULES),
        table=Table(blocks.rows()),
        runs_float=True,
        takes_only_codes=True,
        rewrites=PLAIN_LAYERS,
        lowering=GgufLowering(),
        tolerance=FLOAT32_CPU,
        language=GgufLanguage,
    )
