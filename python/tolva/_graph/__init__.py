"""Building, editing and drawing graphs: a thin layer over csrc/builder, where nodes, edges and facts live.

Start with `node`, whose Node and Tensor are handles to those, and then `graph`, which chooses inputs and
outputs among them. `prototype`, `setters`, `attributes`, `literals` and `operand` turn Python's arguments and
operators into edits. `views`, `copying`, `parts` and `drawing` read a graph.
"""
