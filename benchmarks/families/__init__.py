"""Shrunk models of many families, with random weights, from `check` to a running program."""
