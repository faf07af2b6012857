"""Lowering and running, one package per backend. Toolchains are imported only when a program is lowered."""

from opquant.runtimes.program import Fallback, Lowering, Program

__all__ = ["Fallback", "Lowering", "Program"]
