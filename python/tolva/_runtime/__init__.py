"""Running models: contexts, devices, feeds, states, plans and profiles.

Start with `model`.
"""
