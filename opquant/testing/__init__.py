"""Conformance of a target or a rule, and flows for ExecuTorch's backend suite."""

from opquant.testing._check import check

__all__ = ["check"]
