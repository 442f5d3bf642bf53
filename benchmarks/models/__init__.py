"""The models that are timed and tested, their inputs, and where both come from.

Start with `cases`.
"""
