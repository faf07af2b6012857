"""The limits on time and memory that all algorithms keep to."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Budget:
    """The limits of a run. Work is counted in the activation elements that it computes, and memory in bytes."""

    # An algorithm asks for a share of one pass. A pass covers all samples, but at most this much work: some hundred
    # photos, or a few thousand tokens of a language model. More data gains little.
    longest_pass: float = 2e9
    # Work of about a second, which is not worth saving. A model whose whole pass is this small uses all its samples.
    free_work: float = 5e7
    # Multiplications for training a whole model: about half a minute on one core, or some hundred updates of MiniLM.
    training: float = 5e11
    # Bytes of calibration data that are held, drawn at random. The rest only adds to the calibration statistics.
    samples: int = 2**30
    # Bytes for the inputs of one block, over all samples.
    activations: int = 2**31
    # Bytes for rounded or converted weights in float32. A model with more holds one block's at a time.
    weights: int = 2**28
    # Bytes that a backward pass may keep from the forward pass. If it needs more, it recomputes block by block.
    backward: int = 2**28
    # Bytes for the outputs of the samples that a verdict falls back on, if none could be set aside for it.
    outputs: int = 2**26
    # Samples are packed until a weight multiplies about this many rows; with fewer, reading the weights dominates.
    rows: int = 256

    def for_high_effort(self) -> "Budget":
        """Return the budget with four times the data in a pass, from which low-bit weights still gain."""
        return replace(self, longest_pass=4 * self.longest_pass)
