"""Benchmarks of one thing each. Run one as `python -m benchmarks.suites.gemm`.

Start with `overhead`, the shortest. The sixteen models are timed by `python -m benchmarks` itself.
"""
