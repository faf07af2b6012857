"""Exact graph rewrites that run before annotation. Targets pick the ones that they need. Private."""
