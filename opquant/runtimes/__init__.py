"""Lowering and running, one package per backend. Toolchains are imported only when a program is lowered."""

from opquant.core.errors import SimulatorError
from opquant.runtimes.program import Fallback, Lowering, Program

__all__ = ["Fallback", "Lowering", "Program", "SimulatorError"]
