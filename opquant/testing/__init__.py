"""Checking tables against the real compiler, and flows for ExecuTorch's backend test suite."""
