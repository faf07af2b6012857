"""The tuning values that several steps share. A value that only one algorithm needs stands in that algorithm's file."""

# Shares of a pass over the samples, for `Context.fit_subset`. A backward pass costs about three forward ones.
SMALL_SHARE = 1 / 12  # enough for a mean, a ranking or an order of magnitude
MEDIUM_SHARE = 1 / 8  # enough for a figure per channel, or to tell which of two models is better
LARGE_SHARE = 1 / 3  # enough for a histogram's tails

# The share of the loss that an edit must leave at most to count as a gain.
GAIN = 0.99  # a smaller gain is chance
CLEAR_GAIN = 0.93  # 0.3 dB, for estimates, and for searches that try so much that they also fit the noise
GAIN_FOR_OPS = 0.7  # 1.5 dB, for an edit that adds ops, which cost time at every inference
GOOD_ENOUGH = 20.0  # decibels; above this, an edit that slows a CPU's program is not worth it, as GPTQ is still to come

# Widths in bits.
LOW_BITS = 4  # weights this narrow cause most of a model's error, and GPTQ removes much of it
USUAL_BITS = 8  # the widest weights that a step proposes, and the widest activations whose range is worth tuning
WIDE_BITS = 16  # the error of such activations vanishes beside that of any weight

ONE_CHECK_IN = 5  # of the samples that something is fitted on, one in this many is kept back to check the fit
SHORTLIST = 16  # how many of the candidates that an estimate ranks best get an exact trial, which is slow
SAMPLED_ROWS = 64  # of a weight, to estimate its rounding noise; each holds hundreds of values
SAMPLED_VALUES = 2**14  # of a tensor, to estimate a power to about a tenth of a decibel
# The weight of a safeguard: a plain term beside a weighted one, which protects what that one takes for irrelevant.
SAFEGUARD = 0.05
