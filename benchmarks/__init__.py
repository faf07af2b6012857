"""Benchmarks of opquant beside ExecuTorch's QnnQuantizer. docs/benchmarks.md gives the method."""
