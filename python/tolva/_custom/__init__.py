"""Users' own operators, kernels and adapters, written in Python.

Start with `registry`, which has the public functions. The other modules are what the engine calls back.
"""
