"""The algorithms that keep a quantized model close to the float one. Only `Tuner` is public."""

from opquant.accuracy.tuner import Tuner

__all__ = ["Tuner"]
