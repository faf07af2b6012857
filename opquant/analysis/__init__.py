"""Comparing one model's outputs with another's: for the steps' objective, for the verdict, and for a program."""
