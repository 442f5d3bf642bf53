"""How engines are set up, checked, timed in turn and reported.

Start with `measure`, which runs a `worker` for each of the `engines`.
"""
