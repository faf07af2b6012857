"""How far a backend's own arithmetic may lie from that of the converted graph."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """What a correct program of one target may do differently from its graph.

    The defaults fit an accelerator that rounds to the nearest code or the next, and holds floats in 16 bits.

    Attributes:
        steps: by how many step sizes an activation may move before it is rounded.
        float_error: by what share of itself a float may move.
        wide_error: by what share of its tensor's mean magnitude a 16-bit activation may move besides, as in a table.
        dropped_from_sums: how many units of its accumulator a layer with a 16-bit result may lose.
        negligible: the RMS error, as a share of an output's RMS value, that is always accepted.
        negligible_in_bytes: the same for an output of 8 bits.
        wide_steps: the RMS error of a 16-bit output, in step sizes, that is always accepted. For 8 bits it is one.
    """

    steps: float = 1.0
    float_error: float = 2**-9
    wide_error: float = 0.0
    dropped_from_sums: int = 0
    negligible: float = 0.01
    negligible_in_bytes: float = 0.01
    wide_steps: int = 1


# A CPU computes in float32 and rounds to the nearest code. Its sums run in another order, and its functions are
# polynomials that are good to about 16 bits.
FLOAT32_CPU = Tolerance(steps=0.5, float_error=2**-16, negligible=1e-3, negligible_in_bytes=1e-3)
