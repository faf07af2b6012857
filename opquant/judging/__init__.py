"""Judging a result: its verdict, the rounding that causes its error, and the settings that would help."""
