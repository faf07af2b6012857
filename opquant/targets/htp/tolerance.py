"""How far HTP's arithmetic lies from a converted graph's, as measured on the simulator."""

from opquant.runtimes import Tolerance

TOLERANCE = Tolerance(
    wide_error=2**-7,  # its 16-bit ops, and the lookup tables above all, err by many step sizes
    dropped_from_sums=256,  # its 16-bit layers lose the lowest byte of each sum, which shows where weights are coarse
    negligible_in_bytes=0.03,  # its 8-bit softmax errs by 1.5%, which on a fine grid is several step sizes
    wide_steps=8,  # a 16-bit layer is that far off even where it reads only zeros
)
