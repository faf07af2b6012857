"""Calibration: collecting statistics of a graph's values, and computing encodings from them.

Everything here is keyed by names, and nothing holds a node.
"""
