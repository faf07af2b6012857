"""The limits on time and memory that all algorithms keep to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """Work is counted in the elements of the activations that it computes, and memory in bytes."""

    # An algorithm asks for a share of one pass. That covers all samples or, past some hundred photos or a few
    # thousand tokens of a language model, this much: more data then gains little.
    longest_pass: float = 2e9
    # About a second, which is not worth saving. A model whose whole pass is this small uses all its samples.
    free_work: float = 5e7
    # Of the calibration data, drawn at random. The rest counts in the plain ranges only.
    samples: int = 2**30
    # The inputs of one block, for all samples.
    activations: int = 2**31
    # Rounded or converted weights in float32. A model with more holds one block's at a time.
    weights: int = 2**28
    # What a backward pass may keep of the forward one, before it recomputes block by block.
    backward: int = 2**28
    # Samples are packed until a weight meets about so many rows; with fewer, reading the weights dominates.
    rows: int = 256
