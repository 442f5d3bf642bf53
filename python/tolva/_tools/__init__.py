"""Whole jobs on a model: converting, making up inputs and measuring differences.

Start with `convert`. `tolva.testing` and the command line use the rest.
"""
