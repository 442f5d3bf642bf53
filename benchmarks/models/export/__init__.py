"""Exports models from PyTorch. Runs only in the environment that `sources.export_python` makes.

Start with `recipes`, which loads and calls each family of models.
"""
