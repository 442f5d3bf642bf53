"""ONNX's operators on `Bounds`, as far as the recipes use them.

A rule takes a node's inputs by position and its attributes by name. A compound operator is written as the
formula that defines it, and so gets the allowance of that formula's steps.
"""

from tests.random_graphs.reference import elementwise, layers, movement, quantized, reductions
from tests.random_graphs.reference.rules import RULES

__all__ = ["RULES", "elementwise", "layers", "movement", "quantized", "reductions"]
