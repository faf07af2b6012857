"""LiteRT, formerly TensorFlow Lite: a `.tflite` file for Android, for NPUs and for microcontrollers."""

from opquant.backend import Target
from opquant.rules import Registry
from opquant.runtimes import Tolerance
from opquant.targets.litert import divisors, rewrites, rules, schemes, table
from opquant.targets.litert.lowering import LitertLowering
from opquant.targets.litert.plain import lacking

# The integer kernels rescale in fixed point, and round twice as they do. The 16-bit functions interpolate in tables
# of 513 points, and that of a softmax gives two steps where zero is right. Floats have 32 bits.
_TOLERANCE = Tolerance(float_error=2**-16, wide_error=2**-10, negligible=0.003, negligible_in_bytes=0.003, wide_steps=2)
# Each added tensor is one more pass through memory. With a quarter, the gates of a mobile net gain nearly all they can.
_SPARE_ACTIVATIONS = 0.25


def target() -> Target:
    """Return the target for LiteRT."""
    return Target(
        name="litert",
        schemes=schemes.SCHEMES,
        rules=Registry(rules.RULES),
        table=table.TABLE,
        custom_rows=table.custom_rows,
        fusions=frozenset((op, "Clamp") for op in table.WITH_ACTIVATION),
        rewrites=rewrites.REWRITES,
        lacking=lacking,
        choose_schemes=schemes.choose,
        tied_bits=(4, 8),
        spare_activations=_SPARE_ACTIVATIONS,
        amend=divisors.in_float,
        finish=divisors.raise_epsilons,
        lowering=LitertLowering(),
        tolerance=_TOLERANCE,
    )
