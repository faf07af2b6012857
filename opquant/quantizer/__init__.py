"""`OpQuantizer`, the adapter to torchao, and the capture of the user's model."""

from opquant.quantizer.quantizer import OpQuantizer

__all__ = ["OpQuantizer"]
