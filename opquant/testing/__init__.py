"""Conformance of a target or a rule, a differential sweep, and flows for ExecuTorch's backend suite."""

from opquant.testing._check import check
from opquant.testing._sweep import Failure, Sweep, sweep

__all__ = ["Failure", "Sweep", "check", "sweep"]
