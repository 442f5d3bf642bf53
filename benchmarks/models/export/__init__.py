"""Exports models from PyTorch. Runs only in the environment that `sources.export_python` makes."""
