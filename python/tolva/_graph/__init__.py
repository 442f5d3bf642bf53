"""Building, editing and drawing graphs.

Start with `node` and `tensor`; `graph` chooses the inputs and outputs among them.
"""
