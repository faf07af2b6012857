"""Lowering and running, one package per backend. Toolchains are imported only when a program is lowered."""

from opquant.core.errors import SimulatorError
from opquant.runtimes.program import Fallback, Lowering, Program
from opquant.runtimes.tolerance import FLOAT32_CPU, Tolerance

__all__ = ["FLOAT32_CPU", "Fallback", "Lowering", "Program", "SimulatorError", "Tolerance"]
