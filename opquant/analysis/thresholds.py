"""Where each figure stops being sound, and where it is poor. docs/benchmarks.md has the measurements for these."""

import enum
import math
from dataclasses import dataclass

from opquant.analysis.intervals import Estimate
from opquant.report.data import Figure, Standing


class Role(enum.Enum):
    """Which points of a figure's confidence interval decide."""

    # An error of continuous values, which few samples measure well. It is poor by its value, and sound only if its
    # whole interval is.
    MEASURED = enum.auto()
    # A share of answers, which is coarse on few samples. It is poor only if its whole interval is, and sound by its
    # value.
    COUNTED = enum.auto()
    # A noisy figure beside a better one. It lowers the standing only as far as its whole interval lies.
    SUPPORTING = enum.auto()


@dataclass(frozen=True)
class Scale:
    """One kind of figure. Unless `sound` is below `poor`, higher is better."""

    name: str
    unit: str
    sound: float
    poor: float
    role: Role
    sound_interval: float | None = None  # how far the interval of a sound value may reach, if further than `sound`

    def figure(self, estimate: Estimate, part: str = "") -> Figure:
        """Return the figure for an estimate, with its standing. `part` names the column or class that it is of."""
        return Figure(self.name, *estimate, self.unit, self._standing(estimate), part)

    def _standing(self, estimate: Estimate) -> Standing:
        sign = math.copysign(1, self.sound - self.poor)
        value, (worst, best) = sign * estimate.value, sorted((sign * estimate.low, sign * estimate.high))
        proves_poor, proves_sound = {
            Role.MEASURED: (value, worst),
            Role.COUNTED: (best, value),
            Role.SUPPORTING: (best, best),
        }[self.role]
        if proves_poor < sign * self.poor:
            return Standing.POOR
        if proves_sound < sign * self.poor:
            return Standing.UNVERIFIED
        if self.sound_interval is not None and proves_sound >= sign * self.sound_interval:
            proves_sound = value
        return Standing.FAIR if proves_sound < sign * self.sound else Standing.SOUND


# Classifiers and language models.
# A few doubtful samples give most of a classifier's KL, so on 16 photos its interval reaches three times its value.
KL = Scale("KL", "", 0.02, 0.3, Role.MEASURED, sound_interval=0.05)
WINNERS = Scale("agreement", "%", 0.95, 0.7, Role.SUPPORTING)
WINNERS_OVERLAP = Scale("overlap", "%", 0.8, 0.5, Role.SUPPORTING)
PERPLEXITY = Scale("perplexity ratio", "", 1.02, 1.35, Role.SUPPORTING)

# Embeddings. Vectors that share a large offset have a high cosine whatever else is lost, hence the variance.
COSINE = Scale("cosine", "", 0.99, 0.93, Role.MEASURED)
NEIGHBOURS = Scale("neighbours kept", "%", 0.8, 0.5, Role.SUPPORTING)
VECTOR_VARIANCE = Scale("explained variance", "%", 0.97, 0.8, Role.MEASURED)

# Indices, masks, flags and boxes.
AGREEMENT = Scale("agreement", "%", 0.95, 0.7, Role.COUNTED)
OVERLAP = Scale("overlap", "%", 0.8, 0.5, Role.COUNTED)
FOUND_AGAIN = Scale("detections found again", "%", 0.95, 0.7, Role.COUNTED)
CONFIRMED = Scale("detections that float confirms", "%", 0.95, 0.7, Role.SUPPORTING)
BOX_OVERLAP = Scale("overlap of their boxes", "%", 0.85, 0.65, Role.SUPPORTING)
SELECTED = Scale("selection kept", "%", 0.9, 0.5, Role.COUNTED)

# Other values. An explained variance of 99% is an SQNR of 20 dB about the mean, and 90% one of 10 dB.
SQNR = Scale("SQNR", "dB", 20.0, 10.0, Role.MEASURED)
VARIANCE = Scale("explained variance", "%", 0.99, 0.9, Role.MEASURED)
COLUMN_VARIANCE = Scale("explained variance", "%", 0.97, 0.8, Role.SUPPORTING)
# A cache's errors show in the other outputs, so only its ruin counts.
STATE_SQNR = Scale("SQNR", "dB", 10.0, 10.0, Role.SUPPORTING)
