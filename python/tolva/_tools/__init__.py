"""Whole jobs on a model: converting, tuning, making up inputs and measuring differences.

Start with `convert` or `tune`. `tolva.testing` and the command line use the rest.
"""
